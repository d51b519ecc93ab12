"""The memory of the KV cache, and where each layer lies in a page."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import PAGE_TOKENS, KvFormat
from rorqual.backends.layout import Layout, State, pool_of
from rorqual.backends.ops import Attention, LastRows, Mla
from rorqual.backends.recurrent import Convolution, Recurrent
from rorqual.backends.sparse import BlockIndex, CompressedKv, CompressorState, SparseAttention
from rorqual.backends.step import Part

_SHARE_BYTES = 8 << 20  # Of memory to prepare, that are worth another thread.


def slice_bytes(state: State, kv: KvFormat) -> int:
    match state:
        case Attention(mla=Mla()):  # Its keys are its values.
            return _native.latent_bytes(state.head_dim, kv)
        case Attention():
            return _native.slice_bytes(state.kv_heads, state.head_dim, kv)
        case SparseAttention():
            return _native.window_bytes(state.dim)
        case CompressedKv():
            return _native.entries_bytes(state.ratio, state.dim, state.index_dim)
        case CompressorState():
            return _native.pending_bytes(state.dim)
        case BlockIndex():
            return _native.block_index_bytes(state.size, state.dim)
        case LastRows():
            return _native.last_rows_bytes(state.width)
        case _:
            return _recurrent_bytes(state).state + log_bytes(state)


def log_bytes(state: State) -> int:
    return _recurrent_bytes(state).log if isinstance(state, Recurrent) else 0


def _recurrent_bytes(state: Recurrent) -> _native.RecurrentBytes:
    if isinstance(state, Convolution):
        return _native.convolution_bytes(*state.weight.shape)
    return _native.recurrence_bytes(state.heads, state.key_dim, state.value_dim)


class Cache:
    def __init__(self, layout: Layout, counts: Mapping[Part, int]) -> None:
        pools = {
            pool: _native.Pages(count, _pitch(layout.block_bytes[pool]))
            for pool, count in counts.items()
        }
        self.pages, self.recurrent = pools["kv"], pools.get("recurrent")
        self.window_pages = pools.get("window") or _native.Pages(1, 64)
        self.slices = {
            each: _native.Slice(each.window or 0, place.start)
            for each, place in layout.places.items()
        }
        self._layers: dict[Part, list[NDArray[np.uint8]]] = {
            part: [pools[pool_of(each)].bytes[:, layout.exported[each]] for each in states]
            for part, states in layout.parts.items()
        }

    def prepare(self, first: int, end: int, threads: int) -> None:
        """Make pages that have never been used quick to write."""
        count = min(threads, self.pages.bytes[first:end].size // _SHARE_BYTES) or 1
        cuts = [first + (end - first) * share // count for share in range(count + 1)]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(self.pages.prepare, cuts, cuts[1:]))

    def read(self, pages: list[int], part: Part) -> list[memoryview]:
        return [layer[pages].reshape(-1).data for layer in self._layers[part]]

    def write(self, pages: list[int], sections: Sequence[memoryview], part: Part) -> None:
        _scatter(sections, self._layers[part], pages)

    def write_layers(self, pages: list[int], first: int, sections: Sequence[memoryview]) -> None:
        _scatter(sections, self._layers["kv"][first : first + len(sections)], pages)

    def clear_drafts(self, pages: list[int]) -> None:
        """Zero the drafter's context, which marks it as missing even in copies and in the store."""
        for layer in self._layers["draft"]:
            layer[pages] = 0

    def drafts_from(self, pages: list[int]) -> int:
        """Give the position after the last of these pages that lacks the drafter's context."""
        for layer in self._layers["draft"][:1]:
            for cleared in np.flatnonzero(layer[:, :8].view(np.uint64)[pages, 0] == 0)[-1:]:
                return (int(cleared) + 1) * PAGE_TOKENS
        return 0


def _pitch(size: int) -> int:
    """Space large pages so that neighbours, which are read side by side, share no cache set."""
    return size + (576 - size) % 1024 if size >= 1 << 17 else size


def _scatter(
    sections: Sequence[memoryview], layers: Sequence[NDArray[np.uint8]], pages: list[int]
) -> None:
    index = np.array(pages, np.intp)
    for layer, section in zip(layers, sections, strict=True):
        layer[index] = np.frombuffer(section, np.uint8).reshape(len(pages), layer.shape[1])
