"""A pipeline as one back end. It runs in the first stage's process, with the engine."""

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from queue import SimpleQueue
from typing import Any, TypeVar

from rorqual.backends.pipeline import messages as m
from rorqual.backends.pipeline.histories import HistorySender
from rorqual.backends.pipeline.micro_batches import micro_batches
from rorqual.backends.pipeline.relay import Relay
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import Anchor, Backend, DraftBlock, Part, Step, StepOutput
from rorqual.core.events import Token
from rorqual.util.units import format_size

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Result:
    """What became of a micro-batch."""

    tokens: list[Token]
    ended: float
    previous_ended: float


class PipelineBackend:
    """Sends each step through the stages in micro-batches.

    A micro-batch waits only for those that sample its own placeholders. So the first stage begins
    the next step while later stages finish this one. All stages keep the order of launches.
    """

    def __init__(self, stage: Stage, own: Backend) -> None:
        """`own` runs the first stage's layers, and describes the whole model's cache."""
        self.limits, self.parts, self.block_bytes = own.limits, own.parts, own.block_bytes
        self.numerics_id, self.load_encoder = own.numerics_id, own.load_encoder
        held = " + ".join(map(format_size, stage.held_bytes))
        self.summary = f"{stage.rank.world_size} stages ({held}) of {own.summary}"
        self._stage, self._last = stage, stage.rank.world_size - 1
        self._lock = threading.Lock()  # Guards the next two.
        self._running: deque[Future[_Result]] = deque()
        self._calls: dict[int, Future[m.Answer]] = {}
        self._numbers, self._ended = count(), 0.0
        self._previous: _Launched | None = None
        self._relay = Relay(stage, own, self._hear)
        stage.broken.add_done_callback(lambda _: self._fail_all())
        # A history may go in any thread, whatever locks that holds, so another tells the stages.
        self._gone: SimpleQueue[int | None] = SimpleQueue()
        self._histories = HistorySender(self._gone.put)
        self._teller = threading.Thread(target=self._tell_gone, name="rorqual-stage", daemon=True)
        self._teller.start()

    def launch(self, step: Step) -> "_Launched":
        batches = micro_batches(step, self._stage.rank.world_size)
        launched, sources = _Launched(self._relay, self._last, batches), []
        if self._previous:
            self._previous.give_up_masks()
            sources = self._previous.sources
        for batch, result in zip(batches, launched.results, strict=True):
            with self._lock:
                self._running.append(self._expected(result))
            self._relay.run(partial(_with_ids, self._histories.pack(batch), sources))
        self._previous = launched
        return launched

    def draft(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        if self._previous:
            self._previous.results[-1].result()
        return self._ask({self._last: m.Draft([*anchors])})[0].blocks

    def export_pages(self, pages: list[int], part: Part = "kv") -> list[memoryview]:
        answers = self._ask(dict.fromkeys(self._holders(part), m.Export(pages, part)))
        return [section for answer in answers for section in answer.sections]

    def import_pages(
        self, pages: list[int], sections: Sequence[memoryview], part: Part = "kv"
    ) -> None:
        holders, left = self._holders(part), iter(sections)
        if len(sections) != sum(holders.values()):
            raise ValueError("the sections do not fit the layers")
        self._ask({at: m.Import(pages, [*islice(left, n)], part) for at, n in holders.items()})

    def lack_drafts(self, pages: list[int]) -> None:
        self._ask(dict.fromkeys(self._holders("draft") if pages else (), m.LackDrafts(pages)))

    def prepare_pages(self, first: int, end: int) -> None:
        self._ask(dict.fromkeys(self._holders("kv"), m.Prepare(first, end)))

    def close(self) -> None:
        self._gone.put(None)
        self._teller.join()
        self._relay.close()

    def _tell_gone(self) -> None:
        for number in iter(self._gone.get, None):
            self._relay.forget(m.Forget(number))

    def _holders(self, part: Part) -> dict[int, int]:
        """Give the stages that hold layers of a part, with the number of those."""
        return {at: own[part] for at, own in enumerate(self._stage.sections) if own[part]}

    def _ask(self, tasks: Mapping[int, m.Task]) -> list[m.Answer]:
        """Have stages do their tasks side by side, and give the answers in the stages' order."""
        answers = []
        for stage, task in tasks.items():
            if stage:
                with self._lock:
                    call = m.Call(next(self._numbers), task)
                    answers.append(self._expected(Future[m.Answer]()))
                    self._calls[call.number] = answers[-1]
                self._relay.send(stage, call)
        own = [self._relay.perform(m.Call(0, tasks[0]))] if 0 in tasks else []
        return own + [each.result() for each in answers]

    def _expected(self, future: Future[T]) -> Future[T]:
        """Refuse to wait for a pipeline that has broken. The lock must be held."""
        if self._stage.broken.done():
            raise self._stage.peers.error()
        return future

    def _hear(self, message: m.Message) -> None:
        with self._lock:
            if self._stage.broken.done():
                return
            if isinstance(message, m.Sampled):
                previous, self._ended = self._ended, time.perf_counter()
                self._running.popleft().set_result(_Result(message.tokens, self._ended, previous))
            elif isinstance(message, m.Answer):
                self._calls.pop(message.number).set_result(message)

    def _fail_all(self) -> None:
        with self._lock:
            waiting: list[Future[Any]] = [*self._running, *self._calls.values()]
            for each in waiting:
                each.set_exception(self._stage.peers.error())


class _Launched:
    """A step on its way. It outlasts the step, so it keeps none of its chunks or requests."""

    def __init__(self, relay: Relay, last_stage: int, batches: list[Step]) -> None:
        self._relay, self._last_stage, self._began = relay, last_stage, time.perf_counter()
        self.results = [Future[_Result]() for _ in batches]
        self.sources = [  # Where each request's token will be.
            (result, index)
            for batch, result in zip(batches, self.results, strict=True)
            for index in range(len(batch.logits_requests))
        ]
        self._masked = [[request.masked for request in each.logits_requests] for each in batches]
        self._awaits_masks, self._lacks_masks = any(map(any, self._masked)), False

    def allow(self, masks: list[bytes]) -> None:
        awaited, self._awaits_masks, left = self._awaits_masks, False, iter(masks)
        for masked in self._masked if awaited else ():
            own = [*islice(left, len(masked))]
            if any(masked):
                self._relay.send(self._last_stage, m.Masks(own))

    def give_up_masks(self) -> None:
        """Fail this step if its masks have not come, but let the last stage go on."""
        if self._awaits_masks:
            self._lacks_masks = True
            self.allow([b""] * len(self.sources))

    def wait(self) -> StepOutput:
        self.give_up_masks()
        results = [each.result() for each in self.results]
        if self._lacks_masks:
            raise ValueError("the step lacks a mask for each read")
        seconds = results[-1].ended - max(self._began, results[0].previous_ended)
        return StepOutput([token for each in results for token in each.tokens], seconds)


def _with_ids(batch: m.MicroBatch, sources: Sequence[tuple[Future[_Result], int]]) -> m.MicroBatch:
    """Replace a micro-batch's placeholders, which waits until their tokens have been sampled."""

    def sampled(placeholder: int) -> int:
        result, index = sources[~placeholder]
        return result.result().tokens[index].id

    for chunk in batch.step.chunks:
        chunk.tokens = [each if each >= 0 else sampled(each) for each in chunk.tokens]
    return batch
