"""The pages on the device, and each layer's view of them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS, Layout, State, pool_of
from rorqual.backends.ops import Attention, LastRows
from rorqual.backends.recurrent import Convolution, DeltaNet, Mamba, Recurrent
from rorqual.backends.sparse import BlockIndex, CompressedKv, CompressorState, SparseAttention
from rorqual.backends.step import MOST_TENTATIVE, Part
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.formats import ENTRY, INDEX, WINDOW
from rorqual.backends.torch.operands import SCALE_BLOCK
from rorqual.core.options import KvFormat

_POOLS: tuple[Part, ...] = ("kv", "window", "recurrent")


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
        case BlockIndex():
            return [(torch.float32, (PAGE_TOKENS // state.size, state.dim))]
        case LastRows():
            return [(torch.bfloat16, (state.count, state.width))]
        case Convolution():
            channels, taps = state.weight.shape
            return [(torch.float32, (taps - 1 + MOST_TENTATIVE, channels))]
        case DeltaNet() | Mamba():
            matrices = (state.heads, state.value_dim, state.key_dim)
            return [(torch.float32, matrices), (torch.float32, (MOST_TENTATIVE, _inputs(state)))]


def _inputs(state: Recurrent) -> int:
    """Count the numbers that a token brings to a recurrent layer, which are what its log holds."""
    if isinstance(state, Convolution):
        return state.weight.shape[0]
    gates = 2 if isinstance(state, DeltaNet) else 1
    return 2 * state.key_heads * state.key_dim + state.heads * (state.value_dim + gates)


def _sizes(state: State, kv: KvFormat) -> list[int]:
    return [dtype.itemsize * math.prod(shape) for dtype, shape in _arrays(state, kv)]


def slice_bytes(state: State, kv: KvFormat) -> int:
    return sum(_sizes(state, kv))


def log_bytes(state: State) -> int:
    if not isinstance(state, Recurrent):
        return 0
    return MOST_TENTATIVE * _inputs(state) * torch.float32.itemsize


class Cache:
    """The pools on the device. Each has a spare last block, for the rows that cache nothing."""

    def __init__(
        self, pools: Mapping[Part, Tensor], places: Mapping[State, slice], kv: KvFormat
    ) -> None:
        self.pools = pools
        self.spare, self.window_spare = len(pools["kv"]) - 1, len(pools["window"]) - 1
        self.has_recurrent = any(isinstance(state, Recurrent) for state in places)
        self.views: dict[State, list[Tensor]] = {}
        for state, place in places.items():
            raw = pools[pool_of(state)][:, place]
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
        pools = {
            pool: device.zeros(counts.get(pool, 0) + 1, layout.block_bytes.get(pool, 0))
            for pool in _POOLS
        }
        device.record_event().synchronize()  # Other streams may write at once.
        return cls(pools, layout.places, kv)

    @classmethod
    def for_one_pass(cls, states: Sequence[State], count: int, device: Device) -> "Cache":
        """Make an encoder's cache. All layers share one slice, as no keys outlive their layer."""
        places = {state: slice(slice_bytes(state, "f16")) for state in states}
        pages = device.zeros(count + 1, max((each.stop for each in places.values()), default=0))
        return cls(dict.fromkeys(_POOLS, pages), places, "f16")
