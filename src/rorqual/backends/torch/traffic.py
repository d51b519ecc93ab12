"""Pages to and from the store: through pinned buffers, a layer at a time, on a lane of their own.

A load returns once it is queued. A step that uses its pages waits for each layer only when it gets
there, so the later layers arrive under the forward pass. Other steps do not wait at all.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS, Layout, State
from rorqual.backends.step import Part, Step
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device, Mark

Arrivals = dict[State, list[Mark]]


class _Load(NamedTuple):
    pages: set[int]
    of_windows: bool
    marks: dict[State, Mark]  # In the order of their arrival.


class Traffic:
    def __init__(self, device: Device, cache: Cache, layout: Layout) -> None:
        self._device, self._slices, self._parts = device, cache.slices, layout.parts
        self._lane = device.lane()
        self._lock = threading.Lock()
        self._loads: list[_Load] = []

    def read(self, pages: list[int], part: Part) -> list[memoryview]:
        layers, index = [self._slices[state] for state in self._parts[part]], self._index(pages)
        sections = [self._device.staging(len(pages) * layer.shape[1]) for layer in layers]

        def gather() -> None:
            for layer, section in zip(layers, sections, strict=True):
                self._device.copy(layer[index()].view(-1), section)

        self._lane(gather).synchronize()
        return [section.numpy().data for section in sections]

    def write(self, pages: list[int], sections: Sequence[memoryview], part: Part) -> None:
        index, marks = self._index(pages), {}

        def scatter(layer: Tensor, staged: Tensor) -> None:
            layer[index()] = self._on_device(staged).view(len(pages), layer.shape[1])

        for state, section in zip(self._parts[part], sections, strict=True):
            staged = self._staged(np.frombuffer(section, np.uint8))
            marks[state] = self._lane(partial(scatter, self._slices[state], staged))
        self._expect(_Load(set(pages), part == "window", marks))

    def clear_drafts(self, pages: list[int]) -> None:
        """Zeros are the mark, so it follows the page through copies and through the store."""
        index = self._index(pages)

        def clear(layer: Tensor) -> None:
            layer.index_fill_(0, index(), 0)

        if pages:
            layers = {state: self._slices[state] for state in self._parts["draft"]}
            marks = {state: self._lane(partial(clear, layer)) for state, layer in layers.items()}
            self._expect(_Load(set(pages), False, marks))

    def drafts_from(self, pages: list[int]) -> int:
        """The position after the last of these pages that lacks the drafter's context."""
        for state in self._parts["draft"][:1] if pages else ():
            for mark in self._awaited(pages, ()).get(state, ()):
                mark.wait()
            written = self._slices[state][:, :8][self._index(pages)()].any(1).cpu().numpy()
            for cleared in np.flatnonzero(written == 0)[-1:]:
                return (int(cleared) + 1) * PAGE_TOKENS
        return 0

    def arrivals(self, step: Step) -> Arrivals:
        """What each layer must wait for. What the step's copies need is waited for here."""
        if not self._loads:
            return {}
        copied = ([page for pair in c for page in pair] for c in (step.copies, step.window_copies))
        await_all(self._awaited(*copied))
        return self._awaited(
            [page for chunk in step.chunks for page in chunk.pages],
            [page for chunk in step.chunks for page in chunk.window_pages],
        )

    def finish(self) -> None:
        self._lane(lambda: None).synchronize()

    def _awaited(self, pages: Sequence[int], window_pages: Sequence[int]) -> Arrivals:
        self._expect()
        arrivals = defaultdict(list)
        for load in self._loads:
            if not load.pages.isdisjoint(window_pages if load.of_windows else pages):
                for state, mark in load.marks.items():
                    arrivals[state].append(mark)
        return dict(arrivals)

    def _expect(self, *loads: _Load) -> None:
        """Also forget those that have arrived."""
        with self._lock:
            self._loads = [
                load
                for load in (*self._loads, *loads)
                if load.marks and not next(reversed(load.marks.values())).query()
            ]

    def _index(self, pages: list[int]) -> Callable[[], Tensor]:
        """Gives the pages' numbers on the device, in the lane of whoever calls it."""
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


def await_all(arrivals: Arrivals) -> None:
    while arrivals:
        for mark in arrivals.popitem()[1]:
            mark.wait()
