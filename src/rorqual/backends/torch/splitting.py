"""Splits the blocks of each quantised type into planes. No value is rounded."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.blocks import BLOCK_TYPES, Array
from rorqual.backends.torch.operands import SCALE_BLOCK
from rorqual.backends.torch.planes import Layout, Planes, packed, unpacked

Fields = dict[str, Tensor]  # Of some blocks: [rows, blocks], and for a run of bytes, one more axis.

_ROW = 1 << 24  # A span that is longer than any row.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
TABLES = {"IQ4_NL": _IQ4, "IQ4_XS": _IQ4}


class Plane(NamedTuple):
    data: Tensor  # [rows, numbers]
    layout: Layout


def split(blocks: Array, dtype: str, where: torch.device) -> Planes[Plane]:
    """Split rows of blocks on a device, which rearranges bits faster than the host would."""
    blocks = np.require(blocks, requirements=["C", "W"])
    data = torch.from_numpy(blocks.view(np.uint8)).to(where).unflatten(1, (blocks.shape[1], -1))
    fields = {}
    for name, (kind, start, *_) in (BLOCK_TYPES[dtype].dtype.fields or {}).items():
        field = data[..., start : start + kind.itemsize]
        fields[name] = field if kind.shape else _number(field, getattr(torch, kind.name))
    return SPLITS[dtype](fields)


def _number(field: Tensor, dtype: torch.dtype) -> Tensor:
    """Read the bytes of one number, which in a block may be misaligned."""
    return field.clone(memory_format=torch.contiguous_format).view(dtype)[..., 0]


def _plane(data: Tensor, run: int = 1, **layout: Any) -> Plane:
    """Make a plane of a field, whose numbers are packed as `unpacked` takes them."""
    wanted = Layout(**layout)
    data = data.flatten(1)[:: wanted.height]
    if run > 1:
        data = packed(unpacked(data, wanted.bits, run), wanted.bits)
    return Plane(data, wanted)


def _q8(f: Fields) -> Planes[Plane]:
    return Planes(_plane(f["signed"].view(torch.int8)), scales=_plane(f["scale"], span=32))


def _small_blocks(zero: int, f: Fields) -> Planes[Plane]:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""
    return Planes(
        _plane(f["low"], 16, bits=4, zero=zero),
        _plane(f["high"], bits=1) if "high" in f else None,
        scales=_plane(f["scale"], span=32),
        mins=_plane(-f["min"], span=32) if "min" in f else None,
    )


def _q1(f: Fields) -> Planes[Plane]:
    doubled = _plane(2 * f["scale"].float(), span=128)
    return Planes(_plane(f["codes"], bits=1, zero=0.5), scales=doubled)


def _q2(f: Fields) -> Planes[Plane]:
    return Planes(_plane(f["codes"], bits=2, zero=1), scales=_plane(f["scale"], span=64))


def _q2_k(f: Fields) -> Planes[Plane]:
    return Planes(
        _plane(f["low"], 32, bits=2),
        steps=_plane(packed(f["steps"] & 15, 4), bits=4, span=16),
        scales=_plane(f["scale"], span=256),
        min_steps=_plane(packed(f["steps"] >> 4, 4), bits=4, span=16),
        mins=_plane(f["min"], span=256),
    )


def _q3_k(f: Fields) -> Planes[Plane]:
    low, high = f["steps"].tensor_split([8], -1)
    return Planes(
        _plane(f["low"], 32, bits=2, zero=4),
        _plane(f["high"], 32, bits=1),
        steps=_plane(_signed(unpacked(low, 4, 8), unpacked(high, 2, 4)), span=16),
        scales=_plane(f["scale"], span=256),
    )


def _q4_k(f: Fields) -> Planes[Plane]:
    """Q4_K and Q5_K. Their last four 6-bit steps have their tops in the first four's bytes."""
    steps, mins, nibbles = f["steps"].chunk(3, -1)
    return Planes(
        _plane(f["low"], 32, bits=4),
        _plane(f["high"], 32, bits=1) if "high" in f else None,
        steps=_plane(torch.cat([steps & 63, nibbles & 15 | steps >> 6 << 4], -1), span=32),
        scales=_plane(f["scale"], span=256),
        min_steps=_plane(torch.cat([mins & 63, nibbles >> 4 | mins >> 6 << 4], -1), span=32),
        mins=_plane(f["min"], span=256),
    )


def _q6_k(f: Fields) -> Planes[Plane]:
    return Planes(
        _plane(f["low"], 64, bits=4, zero=32),
        _plane(f["high"], 32, bits=2),
        steps=_plane(f["steps"].view(torch.int8), span=16),
        scales=_plane(f["scale"], span=256),
    )


def _iq4_xs(f: Fields) -> Planes[Plane]:
    high, low = f["steps"].tensor_split([2], -1)
    return Planes(
        _plane(f["low"], 16, bits=4),
        steps=_plane(_signed(unpacked(low, 4), unpacked(high, 2)), span=32),
        scales=_plane(f["scale"], span=256),
    )


def _signed(low: Tensor, high: Tensor) -> Tensor:
    """Join 6-bit steps, which are stored plus 32."""
    return (low | high << 4).view(torch.int8) - 32


def _mxfp4(codes: str, run: int, f: Fields) -> Planes[Plane]:
    scales = _plane(f["exponent"], span=32, kind="E8M0")
    return Planes(_plane(f[codes], run, bits=4, kind="E2M1"), scales=scales)


def _nvfp4(f: Fields) -> Planes[Plane]:
    return Planes(
        _plane(f["pairs"], bits=4, kind="E2M1"),
        steps=_plane(f["e4m3"], span=16, kind="E4M3"),
        scales=_plane(f["scale"][:, :1], span=_ROW),
    )


def _ggml_nvfp4(f: Fields) -> Planes[Plane]:
    scales = _plane(f["e4m3"] & 0x7F, span=16, kind="E4M3")  # They have no sign.
    return Planes(_plane(f["low"], 8, bits=4, kind="E2M1"), scales=scales)


def _fp8(f: Fields) -> Planes[Plane]:
    scales = _plane(f["scale"], span=SCALE_BLOCK, height=SCALE_BLOCK)
    return Planes(_plane(f["values"], kind="E4M3"), scales=scales)


def _fp8_rows(f: Fields) -> Planes[Plane]:
    return Planes(_plane(f["values"], kind="E4M3"), scales=_plane(f["scale"][:, :1], span=_ROW))


def _integers(bits: int, span: int, f: Fields) -> Planes[Plane]:
    zeros, scales = (_plane(f[name], span=span) for name in ("zero", "scale"))
    return Planes(_plane(f["codes"], bits=bits), zeros=zeros, scales=scales)


# The other types are widened.
SPLITS: dict[str, Callable[[Fields], Planes[Plane]]] = {
    "Q8_0": _q8,
    "Q5_1": partial(_small_blocks, 0),
    "Q5_0": partial(_small_blocks, 16),
    "Q4_1": partial(_small_blocks, 0),
    "Q4_0": partial(_small_blocks, 8),
    "Q2_0": _q2,
    "Q1_0": _q1,
    "Q6_K": _q6_k,
    "Q5_K": _q4_k,
    "Q4_K": _q4_k,
    "Q3_K": _q3_k,
    "Q2_K": _q2_k,
    "IQ4_NL": partial(_small_blocks, 0),
    "IQ4_XS": _iq4_xs,
    "GGML_MXFP4": partial(_mxfp4, "low", 16),
    "GGML_NVFP4": _ggml_nvfp4,
    "MXFP4": partial(_mxfp4, "pairs", 1),
    "NVFP4": _nvfp4,
    "FP8": _fp8,
    "FP8_ROWS": _fp8_rows,
    "INT4_32": partial(_integers, 4, 32),
    "INT4_32_BF16": partial(_integers, 4, 32),
    "INT4_128": partial(_integers, 4, 128),
    "INT8_32": partial(_integers, 8, 32),
    "INT8_128": partial(_integers, 8, 128),
}
