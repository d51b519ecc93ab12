"""Runs the micro-batches that reach a stage, hands each on, and answers the first stage's calls."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from rorqual.backends.pipeline import messages as m
from rorqual.backends.pipeline.histories import HistoryMirror
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import Backend, Launched, LogitsRequest
from rorqual.core.errors import EngineError
from rorqual.core.request import Sampling

_CALLS = 4  # At once, so that a draft need not wait for the store's transfers.
_UNUSED = Sampling()


class Relay:
    """A stage at work. One thread launches micro-batches in order, and another waits for them.

    Whatever fails breaks the whole pipeline, since the other stages would wait for it in vain.
    """

    def __init__(
        self, stage: Stage, backend: Backend, on_result: Callable[[m.Message], None] | None = None
    ) -> None:
        """Take the back end of this stage's layers, and wait until all stages are ready."""
        self.stage, self._backend, self._on_result = stage, backend, on_result
        self._launcher, self._finisher, self._callers = (
            ThreadPoolExecutor(count, "rorqual-stage") for count in (1, 1, _CALLS)
        )
        self._masks: SimpleQueue[list[bytes]] = SimpleQueue()
        self._histories = HistoryMirror()
        stage.broken.add_done_callback(lambda _: self._masks.put([]))
        stage.peers.on_message = self._hear
        stage.agree(" ".join([backend.numerics_id, *(part.id for part in backend.parts.values())]))

    def run(self, ready: Callable[[], m.MicroBatch]) -> None:
        """Queue a micro-batch. `ready` gives it once its turn has come, and may wait."""
        self._queue(self._launcher, lambda: self._launch(ready()))

    def forget(self, message: m.Forget) -> None:
        """Drop a history or hand that on, behind the micro-batches that are queued."""
        if self.stage.is_last:
            self._queue(self._launcher, partial(self._histories.forget, message.history))
        else:
            hand_on = partial(self.send, self.stage.rank.index + 1, message)
            self._queue(self._launcher, partial(self._queue, self._finisher, hand_on))

    def perform(self, call: m.Call) -> m.Answer:
        backend, answer = self._backend, m.Answer(call.number)
        match call.task:
            case m.Export(pages, part):
                answer.sections = backend.export_pages(pages, part)
            case m.Import(pages, sections, part):
                backend.import_pages(pages, sections, part)
            case m.LackDrafts(pages):
                backend.lack_drafts(pages)
            case m.Prepare(first, end):
                backend.prepare_pages(first, end)
            case m.Draft(anchors):
                answer.blocks = backend.draft(anchors)
        return answer

    def send(self, stage: int, message: m.Message) -> None:
        self.stage.peers.send(stage, m.encode(message))

    def close(self) -> None:
        self.stage.peers.close()
        for threads in (self._launcher, self._finisher, self._callers):
            threads.shutdown()
        self._backend.close()
        self.stage.close()

    def _hear(self, data: memoryview) -> None:
        with self.stage.peers.failing_together():
            match message := m.decode(data):
                case m.MicroBatch():
                    self.run(lambda: message)
                case m.Forget():
                    self.forget(message)
                case m.Masks(masks):
                    self._masks.put(masks)
                case m.Call():
                    self._queue(self._callers, lambda: self.send(0, self.perform(message)))
                case _ if self._on_result:
                    self._on_result(message)

    def _launch(self, batch: m.MicroBatch) -> None:
        step = batch.step
        if self.stage.is_last:
            launched = self._backend.launch(self._histories.unpack(batch))
            if any(each.masked for each in step.logits_requests):
                launched.allow(self._masks.get())
        else:  # The rows that are read still decide the order of all rows.
            reads = [LogitsRequest(each.row, _UNUSED) for each in step.logits_requests]
            launched = self._backend.launch(replace(step, logits_requests=reads))
        self._queue(self._finisher, lambda: self._hand_on(batch, launched))

    def _hand_on(self, batch: m.MicroBatch, launched: Launched) -> None:
        output = launched.wait()
        if self.stage.is_last:
            self.send(0, m.Sampled(output.tokens))
        else:
            batch.step = replace(batch.step, received=output.sent)
            self.send(self.stage.rank.index + 1, batch)

    def _queue(self, threads: ThreadPoolExecutor, work: Callable[[], None]) -> None:
        def unless_broken() -> None:
            if not self.stage.broken.done():
                with contextlib.suppress(EngineError), self.stage.peers.failing_together():
                    work()

        threads.submit(unless_broken)
