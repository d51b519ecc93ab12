"""A step on the device: its copies, the forward pass and, once any masks are there, sampling."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from rorqual.backends.step import Step, StepOutput
from rorqual.backends.torch.batch import Batch
from rorqual.backends.torch.buffers import download
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device, Event
from rorqual.backends.torch.kv_copier import PendingLoads, copies_of
from rorqual.backends.torch.penalties import Penalties
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.sampling import SampledTokens, choose

Guard = Callable[[], AbstractContextManager[None]]


class Launched:
    def __init__(
        self,
        step: Step,
        device: Device,
        runner: Runner,
        cache: Cache,
        penalties: Penalties,
        pending: PendingLoads,
        previous: "Launched | None",
        guard: Guard,
    ) -> None:
        if runner.needs_ids and previous:
            step = _with_ids(step, previous)
        self._device, self._runner, self._guard = device, runner, guard
        self._penalties = penalties
        self._sampled: Sequence[SampledTokens] = ()
        self._end: Event | None = None
        self._start = device.record_event()
        for pool, copies in copies_of(step).items():
            for source, target in copies:
                cache.pools[pool][target] = cache.pools[pool][source]
        penalties.count(step.logits_requests)
        batch = Batch(step.chunks, [request.row for request in step.logits_requests], step.received)
        self._batch, self._requests = batch, step.logits_requests
        self._outputs = runner.forward(batch, pending)
        self._sent = [download(device, each[: batch.rows]) for each in runner.outbox]
        if not any(request.masked for request in step.logits_requests):
            self._sample(())

    def allow(self, masks: list[bytes]) -> None:
        if not self._end:
            with self._device.active():
                self._sample(masks)

    def wait(self) -> StepOutput:
        if not self._end:
            raise ValueError("the step lacks a mask for each read")
        with self._guard():
            self._end.synchronize()
        tokens = [token for part in self._sampled for token in part.tokens()]
        sent = [each.numpy().reshape(-1) for each in self._sent]
        return StepOutput(tokens, self._start.elapsed_time(self._end) / 1000, sent)

    def _sample(self, masks: Sequence[bytes]) -> None:
        if not self._sent and (count := len(self._requests)):
            tokens, self._sampled = zip(*self._choose(self._outputs.pop(), masks, 0), strict=True)
            torch.cat(tokens, out=self._runner.carried[:count])
        self._end = self._device.record_event()
        del self._batch, self._requests  # This outlasts the step, whose tokens may be purged.

    def _choose(
        self, logits: Tensor, masks: Sequence[bytes], first: int
    ) -> list[tuple[Tensor, SampledTokens]]:
        """Sample for the requests from `first` on: at once, or in halves if memory is short."""
        device, requests = self._device, self._requests[first : first + len(logits)]
        ids, following = self._batch.tokens, (self._batch.positions + 1).tolist()
        positions = [following[request.row] for request in requests]
        try:
            penalised = self._penalties.apply(logits, requests, ids, self._runner.resolved)
            tokens = choose(device, penalised, requests, positions, masks[first:][: len(logits)])
            return [(tokens, SampledTokens(device, logits, tokens, requests))]
        except torch.OutOfMemoryError:
            if len(requests) == 1:
                raise
        middle = len(requests) // 2
        early, late = logits[:middle], logits[middle:]
        return self._choose(early, masks, first) + self._choose(late, masks, first + middle)


def _with_ids(step: Step, previous: Launched) -> Step:
    """Replace any placeholders by their tokens, which waits for the step before."""
    if all(token >= 0 for chunk in step.chunks for token in chunk.tokens):
        return step
    sampled = previous.wait().tokens
    chunks = [
        replace(chunk, tokens=[each if each >= 0 else sampled[~each].id for each in chunk.tokens])
        for chunk in step.chunks
    ]
    return replace(step, chunks=chunks)
