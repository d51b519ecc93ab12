"""Copies KV pages to and from the host, a layer at a time, on a CUDA stream of its own.

A load returns once it is queued. A step that uses its pages waits for each layer only when it gets
there, so the later layers arrive under the forward pass. Other steps do not wait at all.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS, Layout, State, pool_of
from rorqual.backends.step import Part, Step
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device, Event

PendingLoads = dict[State, list[Event]]


class _Load(NamedTuple):
    pages: set[int]
    pool: Part
    events: dict[State, Event]  # In the order of their arrival.


class KvCopier:
    def __init__(self, device: Device, cache: Cache, layout: Layout) -> None:
        self._device, self._parts = device, layout.parts
        self._slices = {
            state: cache.pools[pool_of(state)][:, place] for state, place in layout.exported.items()
        }
        self._stream = device.new_stream()
        self._lock = threading.Lock()
        self._loads: list[_Load] = []

    def read(self, pages: list[int], part: Part) -> list[memoryview]:
        layers, index = [self._slices[state] for state in self._parts[part]], self._index(pages)
        sections = [self._device.staging(len(pages) * layer.shape[1]) for layer in layers]

        def gather() -> None:
            for layer, section in zip(layers, sections, strict=True):
                self._device.copy(layer[index()].view(-1), section)

        self._stream(gather).synchronize()
        return [section.numpy().data for section in sections]

    def write(self, pages: list[int], sections: Sequence[memoryview], part: Part) -> None:
        index, events = self._index(pages), {}

        def scatter(layer: Tensor, staged: Tensor) -> None:
            layer[index()] = self._on_device(staged).view(len(pages), layer.shape[1])

        for state, section in zip(self._parts[part], sections, strict=True):
            staged = self._staged(np.frombuffer(section, np.uint8))
            events[state] = self._stream(partial(scatter, self._slices[state], staged))
        self._expect(_Load(set(pages), "kv" if part == "draft" else part, events))

    def clear_drafts(self, pages: list[int]) -> None:
        """Zero the drafter's context, which marks it as missing even in copies and in the store."""
        index = self._index(pages)

        def clear(layer: Tensor) -> None:
            layer.index_fill_(0, index(), 0)

        if pages:
            layers = {state: self._slices[state] for state in self._parts["draft"]}
            events = {state: self._stream(partial(clear, layer)) for state, layer in layers.items()}
            self._expect(_Load(set(pages), "kv", events))

    def drafts_from(self, pages: list[int]) -> int:
        """Give the position after the last of these pages that lacks the drafter's context."""
        for state in self._parts["draft"][:1] if pages else ():
            for event in self._awaited({"kv": pages}).get(state, ()):
                event.wait()
            written = self._slices[state][:, :8][self._index(pages)()].any(1).cpu().numpy()
            for cleared in np.flatnonzero(written == 0)[-1:]:
                return (int(cleared) + 1) * PAGE_TOKENS
        return 0

    def pending_loads(self, step: Step) -> PendingLoads:
        """Give the events that each layer must wait for. Wait here for the step's page copies."""
        if not self._loads:
            return {}
        copies = copies_of(step).items()
        await_all(self._awaited({pool: [*chain(*pairs)] for pool, pairs in copies}))
        chunks = step.chunks
        used: dict[Part, list[int]] = {
            "kv": [page for chunk in chunks for page in chunk.pages],
            "window": [page for chunk in chunks for page in chunk.window_pages],
            "recurrent": [b for c in chunks for b in (c.recurrent_block, *c.snapshots.values())],
        }
        return self._awaited(used)

    def finish(self) -> None:
        self._stream(lambda: None).synchronize()

    def _awaited(self, blocks: Mapping[Part, Sequence[int]]) -> PendingLoads:
        self._expect()
        pending = defaultdict(list)
        for load in self._loads:
            if not load.pages.isdisjoint(blocks.get(load.pool, ())):
                for state, event in load.events.items():
                    pending[state].append(event)
        return dict(pending)

    def _expect(self, *loads: _Load) -> None:
        """Track these loads, and forget those that have arrived."""
        with self._lock:
            self._loads = [
                load
                for load in (*self._loads, *loads)
                if load.events and not next(reversed(load.events.values())).query()
            ]

    def _index(self, pages: list[int]) -> Callable[[], Tensor]:
        """Give a function that uploads the pages' numbers, on the stream of whoever calls it."""
        staged = self._staged(np.array(pages, np.int64).view(np.uint8))
        return lambda: self._on_device(staged).view(torch.int64)

    def _staged(self, content: np.typing.NDArray[np.uint8]) -> Tensor:
        staged = self._device.staging(len(content))
        staged.numpy()[:] = content
        return staged

    def _on_device(self, staged: Tensor) -> Tensor:
        target = torch.empty_like(staged, device=self._device.where, pin_memory=False)
        self._device.copy(staged, target)
        return target


def copies_of(step: Step) -> dict[Part, list[tuple[int, int]]]:
    return {"kv": step.copies, "window": step.window_copies, "recurrent": step.recurrent_copies}


def await_all(pending: PendingLoads) -> None:
    while pending:
        for event in pending.popitem()[1]:
            event.wait()
