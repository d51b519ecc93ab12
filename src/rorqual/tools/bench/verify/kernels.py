"""Checks each kernel against its plain version, and a row alone against its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor

from rorqual.backends.ops import GELU, SILU, Activation, Routing
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.formats import ENTRY, INDEX, WINDOW
from rorqual.tools.bench.verify import calls
from rorqual.tools.bench.verify.inputs import Inputs

P = ParamSpec("P")

# Of a row's norm. On a GPU a few roundings to BF16, each of up to 2^-8, follow each other.
_FLOAT32, _TIPPED, _BF16 = 1e-5, 2e-3, 2e-2
_CACHING = (calls.cache_heads, calls.cache_mla)  # Noise may tip a value to its neighbour.


@dataclass(frozen=True)
class KernelResult:
    name: str
    error: float  # In the worst row. Integers that differ count as 1.
    tolerance: float
    same_bits: bool

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Case:
    rows: int
    call: Callable[[Inputs], calls.Results]
    tolerance: float  # Where all is in float32.

    def run(self, device: Device, chosen: slice = slice(None)) -> calls.Results:
        return self.call(Inputs(device, self.rows, chosen))

    def check(self, name: str, device: Device) -> KernelResult:
        def results(on: Device, chosen: slice = slice(None)) -> list[Tensor]:
            with on.active():
                return [each.cpu() for each in self.run(on, chosen)]

        ours, theirs = results(device), results(Device(torch.device("cpu")))
        alone = [slice(row, row + 1) for row in (0, self.rows // 2, self.rows - 1)]
        same = all(
            torch.equal(single, batched[row])
            for row in alone
            for single, batched in zip(results(device, row), ours, strict=True)
        )
        tolerance = self.tolerance if device.is_host else _BF16
        return KernelResult(name, max(map(_error, ours, theirs)), tolerance, same)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if not theirs.is_floating_point():
        return float(not torch.equal(ours, theirs))
    ours, theirs = (each.double().flatten(1) for each in (ours, theirs))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(1.0, posinf=1.0).max())


def _case(
    rows: int,
    call: Callable[Concatenate[Inputs, P], calls.Results],
    *arguments: P.args,
    **named: P.kwargs,
) -> Case:
    tolerance = _TIPPED if call in _CACHING else _FLOAT32
    return Case(rows, lambda make: call(make, *arguments, **named), tolerance)


def _paged(call: Any, chunks: Sequence[range], *arguments: object, **named: object) -> Case:
    return _case(sum(map(len, chunks)), call, chunks, *arguments, **named)


_CLAMPED = Activation(1.702, limit=0.8, shift=1.0)
_GROUPED = Routing("SIGMOID", groups=8, top_groups=3)
_ROOTS = Routing("ROOT_OF_SOFTPLUS")
# A first token, a tile and one more, and the edges of a page and of a span.
_EDGES = (range(1), range(190, 255), range(31, 33), range(511, 514), range(1023, 1025))
_FEW = (range(2), range(31, 34), range(299, 301))
_FAR = (range(17600, 17603), range(34000, 34001))
_LONG = (range(1), range(700, 2000), range(2999, 3000))

# Shapes that fit no tile, and lengths on either side of each boundary.
RAGGED = {
    "RMS norm": _case(3, calls.normalise, 90),
    "RMS norm with a residual": _case(3, calls.normalise, 129, adds=True),
    "layer norm": _case(3, calls.normalise, 77, centred=True),
    "norms of groups": _case(3, calls.group_norm, 3, 20),
    "a gate for each channel": _case(3, calls.gate, 1030, 1030, "IDENTITY", "SILU", "GELU"),
    "shared gates with a residual": _case(3, calls.gate, 90, 3, "SIGMOID", adds=True),
    "BF16 product": _case(65, calls.product, "BF16", (1, 129, 77)),
    "BF16 product in stretches": _case(7, calls.product, "BF16", (1, 27, 4100)),
    "BF16 gated product": _case(9, calls.product, "BF16", (1, 154, 300), _CLAMPED, gated=True),
    "F16 product with GELU": _case(64, calls.product, "F16", (1, 128, 64), GELU),
    "F32 stack of products": _case(63, calls.product, "F32", (3, 20, 90)),
    "FP8 product": _case(65, calls.product, "FP8", (1, 160, 288)),
    "FP8 stack of products": _case(5, calls.product, "FP8", (2, 96, 32)),
    "MXFP4 gated product": _case(65, calls.product, "MXFP4", (1, 130, 352), SILU, gated=True),
    "Q4_K beside Q6_K": _case(5, calls.product, "Q4_K+Q6_K", (1, 70, 512)),
    "Q2_K gates beside Q3_K": _case(3, calls.product, "Q2_K+Q3_K", (1, 130, 256), SILU, gated=True),
    "stack of Q5_1 and F16": _case(9, calls.product, "Q5_1+F16", (2, 20, 96)),
    "NVFP4 beside 8-bit types": _case(3, calls.product, "NVFP4+FP8_ROWS+Q8_0", (1, 21, 128)),
    "softmax routing": _case(7, calls.route, 5, 3, Routing(normalised=False)),
    "grouped routing": _case(7, calls.route, 24, 5, _GROUPED),
    "routing by roots": _case(7, calls.route, 7, 2, _ROOTS),
    "BF16 experts": _case(65, calls.experts, "BF16", (5, 77, 90), 2),
    "FP8 experts": _case(7, calls.experts, "FP8", (7, 32, 96), 3),
    "MXFP4 experts": _case(64, calls.experts, "MXFP4", (4, 96, 160), 2),
    "experts of two types": _case(9, calls.experts, "IQ4_NL+INT4_32", (4, 32, 96), 2),
    "experts without gates": _case(5, calls.experts, "BF16", (4, 77, 90), 2, gated=False),
    "RoPE and cache write": _case(5, calls.cache_heads, (5, 1, 18), "f16"),
    "partial RoPE, keys as values": _case(3, calls.cache_heads, (6, 2, 24), "f16", 3, 6, planes=1),
    "queries alone": _case(3, calls.cache_heads, (4, 2, 24), "f16", norms=1, planes=0),
    "norm, RoPE and q8 write": _case(5, calls.cache_heads, (6, 3, 80), "q8", norms=2),
    "latent write": _case(5, calls.cache_mla, (9, 48, 8), "f16", interleaved=True),
    "latent q8 write": _case(5, calls.cache_mla, (3, 64, 16), "q8", interleaved=False),
    "attention": _paged(calls.attend, _EDGES, (3, 1, 18)),
    "q8 attention": _paged(calls.attend, _FEW, (2, 2, 80), "q8"),
    "attention with a window and sinks": _paged(calls.attend, _EDGES, (4, 2, 32), window=40),
    "attention where spans grow": _paged(calls.attend, _FAR, (2, 1, 32), window=1800),
    "latent attention": _paged(calls.attend, _FEW, (9, 1, 168), value_dim=160),
    "latent q8 attention": _paged(calls.attend, _FEW, (3, 1, 80), "q8", value_dim=64),
    "convolution": _case(4, calls.convolve, 3, 515, 4),
    "bare convolution": _case(4, calls.convolve, 3, 90, 7, bare=True),
    "delta rule": _case(4, calls.recur, 3, (2, 20, 4, 33), delta=True),
    "selective scan": _case(4, calls.recur, 3, (2, 12, 4, 10), delta=False),
    "rounding to FP8": _case(9, calls.pack, 3, 96, 16, WINDOW),
    "rounding of entries": _case(9, calls.pack, 1, 96, 16, ENTRY),
    "rounding of index keys": _case(9, calls.pack, 19, 64, 16, INDEX),
    "index scores": _paged(calls.score, _FEW, 19, 96),
    "block scores": _paged(calls.score_blocks, _FEW, 3, 40),
    "attention over selected keys": _paged(calls.attend_selected, _FEW, (4, 2, 32), 70),
    "top-k": _case(12, calls.highest, 2049, 12),
    "top-k of too few": _case(4, calls.highest, 7, 12),
    "sparse attention": _paged(calls.attend_sparse, _FEW, (17, 96, 16), 33, 35),
    "sparse attention, window only": _paged(calls.attend_sparse, _FEW, (4, 64, 16), 24, 0),
    "residual streams": _case(3, calls.streams, 3, 96),
    "penalties": _case(5, calls.penalise, 1030),
    "sampling": _case(21, calls.sample_tokens, 301, masked=False),
    "sampling under masks": _case(5, calls.sample_tokens, 8193, masked=True),
}

# Those of real models, with rows enough to fill a GPU, where a row alone takes another path.
REAL = {
    "RMS norm of 5120": _case(300, calls.normalise, 5120),
    "gates of 4096": _case(300, calls.gate, 4096, 4096, "SILU"),
    "BF16 2048 to 2 x 4096": _case(300, calls.product, "BF16", (1, 8192, 2048), SILU, gated=True),
    "BF16 2048 to 4096": _case(1024, calls.product, "BF16", (1, 4096, 2048)),
    "F16 2048 to 2048": _case(600, calls.product, "F16", (1, 2048, 2048)),
    "F32 20480 to 24": _case(300, calls.product, "F32", (1, 24, 20480)),
    "FP8 5120 to 1280": _case(900, calls.product, "FP8", (1, 1280, 5120)),
    "Q5_K 2048 to 2048": _case(600, calls.product, "Q5_K", (1, 2048, 2048)),
    "routing to 8 of 256": _case(300, calls.route, 256, 8, _GROUPED),
    "BF16 experts of 1024": _case(300, calls.experts, "BF16", (16, 512, 1024), 8),
    "MXFP4 experts of 2880": _case(300, calls.experts, "MXFP4", (6, 1440, 2880), 4),
    "write of 8 heads of 128": _case(300, calls.cache_heads, (32, 8, 128), "q8", 3, rotated=32),
    "latent write of 576": _case(300, calls.cache_mla, (128, 512, 64), "f16", interleaved=True),
    "attention, 32 heads of 64": _paged(calls.attend, _LONG, (32, 32, 64)),
    "attention, 8 heads of 128": _paged(calls.attend, _LONG, (8, 2, 128)),
    "q8 attention, 32 heads of 128": _paged(calls.attend, _LONG, (32, 8, 128), "q8", window=1024),
    "attention, 8 heads of 256": _paged(calls.attend, _LONG, (8, 4, 256)),
    "latent attention of 576": _paged(calls.attend, _LONG, (16, 1, 576), value_dim=512),
    "convolution of 8192": _case(8, calls.convolve, 70, 8192, 4),
    "delta rule, 32 heads of 128": _case(8, calls.recur, 70, (16, 128, 32, 128), delta=True),
    "scan, 64 heads of 64": _case(8, calls.recur, 70, (8, 128, 64, 64), delta=False),
    "rounding 512 to FP8": _case(300, calls.pack, 1, 512, 64, WINDOW),
    "rounding 32 index queries": _case(300, calls.pack, 32, 128, 64, INDEX),
    "index scores, 32 heads of 128": _paged(calls.score, _LONG, 32, 128),
    "block scores, 4 heads of 128": _paged(calls.score_blocks, _LONG, 4, 128),
    "attention over 2,052 selected keys": _paged(calls.attend_selected, _LONG, (24, 2, 256), 2052),
    "top 512": _case(64, calls.highest, 100_000, 512),
    "sparse attention of 512": _paged(calls.attend_sparse, _FEW, (64, 512, 64), 128, 512),
    "4 streams of 5120": _case(300, calls.streams, 4, 5120),
    "penalties on 151936": _case(21, calls.penalise, 151936),
    "sampling from 129280": _case(21, calls.sample_tokens, 129280, masked=True),
}
