"""A step on the device: its copies, the forward pass and, once any masks are there, sampling."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from torch import Tensor

from rorqual.backends.step import Outcome, Step
from rorqual.backends.torch.batch import Batch
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device, Mark
from rorqual.backends.torch.parcels import upload
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.sampling import Report, choose
from rorqual.backends.torch.traffic import Arrivals

Watch = Callable[[], AbstractContextManager[None]]


class Launched:
    def __init__(
        self,
        step: Step,
        device: Device,
        runner: Runner,
        cache: Cache,
        arrivals: Arrivals,
        previous: "Launched | None",
        watch: Watch,
    ) -> None:
        if runner.needs_ids and previous:
            step = _with_ids(step, previous)
        self._step, self._device, self._runner, self._watch = step, device, runner, watch
        self._report: Report | None = None
        self._end: Mark | None = None
        self._start = device.mark()
        for pages, copies in ((cache.pages, step.copies), (cache.window_pages, step.window_copies)):
            for source, target in copies:
                pages[target] = pages[source]
        batch = Batch(step.chunks, [read.row for read in step.reads])
        self._outputs = runner.forward(batch, arrivals)
        if not any(read.masked for read in step.reads):
            self._sample(())

    def allow(self, masks: list[bytes]) -> None:
        if not self._end:
            with self._device.active():
                self._sample(masks)

    def wait(self) -> Outcome:
        if not self._end:
            raise ValueError("the step lacks a mask for each read")
        with self._watch():
            self._end.synchronize()
        tokens = self._report.tokens() if self._report else []
        return Outcome(tokens, self._start.elapsed_time(self._end) / 1000)

    def _sample(self, masks: Sequence[bytes]) -> None:
        device, reads = self._device, self._step.reads
        if reads:
            rows = [(c.start + i, t) for c in self._step.chunks for i, t in enumerate(c.tokens)]
            positions, ids = zip(*(rows[read.row] for read in reads), strict=True)

            def own() -> Tensor:
                return self._runner.resolved(upload(device, {"": np.array(ids, np.int32)})[""])

            logits = self._outputs.pop()
            tokens = choose(device, logits, reads, [each + 1 for each in positions], own, masks)
            self._runner.carried[: len(reads)] = tokens
            self._report = Report(device, logits, tokens, reads)
        self._end = device.mark()


def _with_ids(step: Step, previous: Launched) -> Step:
    """Waits for the step before, if this one has placeholders."""
    if all(token >= 0 for chunk in step.chunks for token in chunk.tokens):
        return step
    drawn = previous.wait().tokens
    chunks = [
        replace(chunk, tokens=[each if each >= 0 else drawn[~each].id for each in chunk.tokens])
        for chunk in step.chunks
    ]
    return replace(step, chunks=chunks)
