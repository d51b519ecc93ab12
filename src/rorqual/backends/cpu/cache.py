"""The memory of the KV cache, and where each layer lies in a page."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import PAGE_TOKENS, KvFormat
from rorqual.backends.cpu.calls import State
from rorqual.backends.ops import Attention
from rorqual.backends.sparse import Entries, Pairs, SparseAttention
from rorqual.backends.step import Part
from rorqual.errors import StartupError
from rorqual.sizes import format_size

_MOST_PAGES = 1 << 24
_MOST_WINDOWS = 512  # Those of running sequences, and snapshots.


def slice_bytes(state: State, kv: KvFormat) -> int:
    match state:
        case Attention():
            both = _native.slice_bytes(state.kv_heads, state.head_dim, kv)
            return both // 2 if state.latent else both  # Its keys are its values.
        case SparseAttention():
            return _native.window_bytes(state.dim)
        case Entries():
            return _native.entries_bytes(state.ratio, state.dim, state.index_dim)
        case Pairs():
            return _native.pending_bytes(state.dim)


class Layout:
    def __init__(
        self, target: Sequence[State], drafter: Sequence[State], kv: KvFormat, replays: bool
    ) -> None:
        def is_shared(state: State) -> bool:
            """Under replay, a decoder's windows depend on where the prompt ended."""
            late = isinstance(state, SparseAttention) and state.in_decoder
            return not isinstance(state, Pairs) and not (late and replays)

        windows = [each for each in (*target, *drafter) if each.window]
        self.parts: dict[Part, list[State]] = {
            "kv": [each for each in target if not each.window],
            "window": [each for each in windows if is_shared(each)],
            "draft": [each for each in drafter if not each.window],
        }
        self.places: dict[State, slice] = {}
        ends = {False: 0, True: 0}
        for each in (*self.parts["kv"], *self.parts["draft"], *windows):
            start = -(-ends[bool(each.window)] // 64) * 64
            end = ends[bool(each.window)] = start + slice_bytes(each, kv)
            self.places[each] = slice(start, end)
        self.page_bytes = _spread(ends[False])
        self.window_page_bytes = _spread(ends[True]) if windows else 0
        self.part_bytes: dict[Part, int] = {
            part: _spread(sum(slice_bytes(each, kv) for each in states))
            for part, states in self.parts.items()
            if states or part == "kv"
        }
        # A drafter's block sees a whole window before it.
        backs: dict[State, int] = {
            each: (each.window or 0) - (each not in drafter) for each in windows
        }
        self.window_back = max(backs.values(), default=0)
        self.window_reach = sum([backs[e] for e in self.parts["window"] if e in target][:-1])


class Cache:
    def __init__(self, layout: Layout, size: int) -> None:
        page_bytes, window_bytes = layout.page_bytes, layout.window_page_bytes
        self.window_count = 0
        if window_bytes:
            share = (0.5 if layout.parts["kv"] else 0.9) * size
            enough = _MOST_WINDOWS * (layout.window_back // PAGE_TOKENS + 5)
            self.window_count = min(int(share // window_bytes), enough, _MOST_PAGES)
        self.count = min((size - self.window_count * window_bytes) // page_bytes, _MOST_PAGES)
        if not self.count or (window_bytes and not self.window_count):
            raise StartupError(
                f"too little memory: the KV cache has {format_size(size)}, "
                f"but one page of it takes {format_size(page_bytes + window_bytes)}"
            )
        self.size = self.count * page_bytes + self.window_count * window_bytes
        self.pages = _native.Pages(self.count, page_bytes)
        self.window_pages = _native.Pages(self.window_count or 1, window_bytes or 64)
        self.slices = {
            each: _native.Slice(each.window or 0, place.start)
            for each, place in layout.places.items()
        }
        self._layers: dict[Part, list[NDArray[np.uint8]]] = {}
        for part, states in layout.parts.items():
            memory = (self.window_pages if part == "window" else self.pages).bytes
            self._layers[part] = [memory[:, layout.places[each]] for each in states]

    def read(self, pages: list[int], part: Part) -> list[memoryview]:
        return [layer[pages].reshape(-1).data for layer in self._layers[part]]

    def write(self, pages: list[int], sections: Sequence[memoryview], part: Part) -> None:
        for layer, section in zip(self._layers[part], sections, strict=True):
            layer[pages] = np.frombuffer(section, np.uint8).reshape(len(pages), layer.shape[1])

    def touch(self, count: int) -> None:
        for layer in self._layers["kv"] + self._layers["draft"]:
            layer[:count, ::4096] = 0

    def clear_drafts(self, pages: list[int]) -> None:
        """Zeros are the mark, so it follows the page through copies and through the store."""
        for layer in self._layers["draft"]:
            layer[pages] = 0

    def drafts_from(self, pages: list[int]) -> int:
        """The position after the last of these pages that lacks the drafter's context."""
        for layer in self._layers["draft"][:1]:
            for cleared in np.flatnonzero(layer[:, :8].view(np.uint64)[pages, 0] == 0)[-1:]:
                return (int(cleared) + 1) * PAGE_TOKENS
        return 0


def _spread(size: int) -> int:
    """An odd multiple of 8 KiB, or one layer's keys would all meet in a few cache sets."""
    return (-(-size // 8192) | 1) * 8192
