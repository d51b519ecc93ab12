"""The pages on the device, and each layer's view of them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS, Layout, State
from rorqual.backends.ops import Attention
from rorqual.backends.sparse import CompressedKv, CompressorState, SparseAttention
from rorqual.backends.step import Part
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.formats import ENTRY, INDEX, WINDOW
from rorqual.backends.torch.operands import SCALE_BLOCK
from rorqual.core.options import KvFormat


def _arrays(state: State, kv: KvFormat) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """Give the type and shape of each array that a page holds for a state, end to end."""
    match state:
        case Attention():
            rows, dim = (1 if state.mla else 2 * state.kv_heads, PAGE_TOKENS), state.head_dim
            if kv == "f16":
                return [(torch.float16, (*rows, dim))]
            return [(torch.int8, (*rows, dim)), (torch.float16, (*rows, -(-dim // SCALE_BLOCK)))]
        case SparseAttention():
            return [(torch.uint8, (PAGE_TOKENS, WINDOW.row_bytes(state.dim)))]
        case CompressedKv():
            widths = (ENTRY.row_bytes(state.dim), INDEX.row_bytes(state.index_dim))
            return [(torch.uint8, (PAGE_TOKENS // state.ratio, width)) for width in widths]
        case CompressorState():
            return [(torch.float32, (PAGE_TOKENS // 2, 2 * state.dim))]


def _sizes(state: State, kv: KvFormat) -> list[int]:
    return [dtype.itemsize * math.prod(shape) for dtype, shape in _arrays(state, kv)]


def slice_bytes(state: State, kv: KvFormat) -> int:
    return sum(_sizes(state, kv))


class Cache:
    """The KV pages on the device. A spare last page takes the writes of rows that cache nothing."""

    def __init__(
        self, pages: Tensor, window_pages: Tensor, places: Mapping[State, slice], kv: KvFormat
    ) -> None:
        self.pages, self.window_pages = pages, window_pages
        self.spare, self.window_spare = len(pages) - 1, len(window_pages) - 1
        self.slices = {
            state: (window_pages if state.window else pages)[:, place]
            for state, place in places.items()
        }
        self.views: dict[State, list[Tensor]] = {}
        for state, raw in self.slices.items():
            pieces = zip(
                raw.split_with_sizes(_sizes(state, kv), 1), _arrays(state, kv), strict=True
            )
            self.views[state] = [
                piece.view(dtype).view(len(piece), *shape) for piece, (dtype, shape) in pieces
            ]

    @classmethod
    def of(
        cls, layout: Layout, counts: Mapping[Part, int], device: Device, kv: KvFormat
    ) -> "Cache":
        pools: tuple[Part, ...] = ("kv", "window")
        pages, window_pages = (
            device.zeros(counts.get(pool, 0) + 1, layout.block_bytes.get(pool, 0)) for pool in pools
        )
        device.record_event().synchronize()  # Other streams may write at once.
        return cls(pages, window_pages, layout.places, kv)

    @classmethod
    def for_one_pass(cls, states: Sequence[State], count: int, device: Device) -> "Cache":
        """Make an encoder's cache. All layers share one slice, as no keys outlive their layer."""
        places = {state: slice(slice_bytes(state, "f16")) for state in states}
        pages = device.zeros(count + 1, max((each.stop for each in places.values()), default=0))
        return cls(pages, pages, places, "f16")
