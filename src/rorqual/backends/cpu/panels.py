"""Rows of weights as the panels of csrc/kernels/formats.h. Rows come as [panels, PANEL, ...]."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.blocks import Array
from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import PANEL, Format

Bytes = NDArray[np.uint8]

BLOCK = 32
CODE_BITS = {
    Format.Q8: 8,
    Format.Q6: 6,
    Format.Q5: 5,
    Format.Q4: 4,
    Format.Q4_TABLE: 4,
    Format.MXFP4: 4,
    Format.Q4_K: 4,
    Format.Q5_K: 5,
    Format.Q6_K: 6,
}
_HALVES, _LANES, _QUADS = 2, 16, 8


@dataclass(frozen=True)
class Numbers:
    """The parts of some blocks, with the blocks' axes first. No value is rounded."""

    codes: Array  # Unsigned, one byte for each weight.
    scales: tuple[Array, ...]  # One of each for a block: the scale, then any minimum.
    steps: Array | None = None  # [..., 8, 2]: two small integers for each 32 weights.


def _fields(data: Array, width: int, run: int) -> Array:
    """Unpack bit fields: each `run` bytes give their lowest `width` bits, then the next lowest."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields: Array = (runs >> shifts) & np.uint8(2**width - 1)
    return fields.reshape(*data.shape[:-1], -1)


def _split_8(blocks: Array) -> Numbers:
    return Numbers(blocks["signed"] ^ 0x80, (blocks["scale"],))


def _split_4(blocks: Array) -> Numbers:
    return Numbers(_fields(blocks["low"], 4, 16), (blocks["scale"],))


def _split_5(blocks: Array) -> Numbers:
    codes = _fields(blocks["low"], 4, 16) | _fields(blocks["high"], 1, 1) << 4
    return Numbers(codes, (blocks["scale"],))


def _split_shifted(blocks: Array) -> Numbers:
    codes = _fields(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes |= _fields(blocks["high"], 1, 32) << 4
    # Eight bytes hold the first four 6-bit scales and minimums, and in their spare bits the tops
    # of the last four, whose nibbles follow.
    first, nibbles = blocks["steps"][..., :8], _fields(blocks["steps"][..., 8:], 4, 4)
    halves = [each.reshape(*blocks.shape, 2, 4) for each in (first & 63, nibbles | first >> 6 << 4)]
    steps = np.concatenate(halves, axis=-1).swapaxes(-1, -2)
    return Numbers(codes, (blocks["scale"], blocks["min"]), steps)


def _split_6(blocks: Array) -> Numbers:
    codes = _fields(blocks["low"], 4, 64) | _fields(blocks["high"], 2, 32) << 4
    return Numbers(codes, (blocks["scale"],), blocks["steps"].reshape(*blocks.shape, 8, 2))


def _split_fp8(blocks: Array) -> Numbers:
    return Numbers(blocks["values"], (blocks["scale"],))


def _split_mxfp4(blocks: Array) -> Numbers:
    pairs = blocks["pairs"].astype(np.uint16)
    return Numbers(((pairs | pairs << 4) & 0x0F0F).view(np.uint8), (blocks["exponent"],))


SPLITS = {
    "Q8_0": _split_8,
    "Q5_0": _split_5,
    "Q4_0": _split_4,
    "IQ4_NL": _split_4,
    "Q4_K": _split_shifted,
    "Q5_K": _split_shifted,
    "Q6_K": _split_6,
    "FP8": _split_fp8,
    "MXFP4": _split_mxfp4,
}


def from_floats(rows: NDArray[Any]) -> Bytes:
    return _as_bytes(rows.transpose(0, 2, 1), 1)


def quantized(rows: NDArray[Any], stored: Format, wanted: Format, isa: str) -> Bytes:
    count, _, inputs = rows.shape
    blocks = np.empty((count, inputs // BLOCK, _native.panel_bytes(Format.Q8, BLOCK)), np.uint8)
    source = from_floats(rows).reshape(-1)
    _native.quantize_panels(isa, stored, source, inputs, wanted, blocks.reshape(-1))
    codes, scales = np.split(blocks, [BLOCK * PANEL], axis=-1)
    return np.concatenate([_narrowed(codes, CODE_BITS[wanted]), scales], axis=-1)


def from_numbers(numbers: Numbers, format: Format) -> Bytes:
    count, _, groups, _ = numbers.codes.shape
    if format is Format.FP8:
        pairs = numbers.codes.view(np.uint16).transpose(0, 2, 3, 1)
        return np.concatenate([_as_bytes(pairs, 2), _as_bytes(numbers.scales[0][:, 0], 2)], axis=-1)
    quads = numbers.codes.view(np.uint32).reshape(count, _HALVES, _LANES, -1, _QUADS)
    codes = _narrowed(_as_bytes(quads.transpose(0, 3, 1, 4, 2), 2), CODE_BITS[format])
    scales = [_as_bytes(each.transpose(0, 2, 1), 2) for each in numbers.scales]
    if numbers.steps is None:
        return np.concatenate([codes, *scales], axis=-1)
    steps = _as_bytes(numbers.steps.transpose(0, 2, 3, 4, 1), 3).reshape(*codes.shape[:2], -1)
    blocks = np.concatenate([codes, steps], axis=-1).reshape(count, groups, -1)
    return np.concatenate([*scales, blocks], axis=-1)


def _narrowed(codes: Bytes, bits: int) -> Bytes:
    """Repack Codes<8> that hold shorter codes as Codes<bits>."""
    if bits == 8:
        return codes
    # No shift carries a bit that matters across bytes, so eight of them move at once.
    quads = codes.view(np.uint64).reshape(*codes.shape[:2], _HALVES, _QUADS, -1)
    ones, rest = 0x0101010101010101, bits - 4
    tops = quads >> rest & 15 * ones
    vectors = np.zeros((*quads.shape[:3], bits, quads.shape[4]), np.uint64)
    vectors[..., :4, :] = tops[..., 0::2, :] << 4 | tops[..., 1::2, :]
    for quad in range(_QUADS if rest else 0):
        vector, shift = divmod(quad * rest, 8)
        vectors[..., 4 + vector, :] |= (quads[..., quad, :] & (2**rest - 1) * ones) << shift
    return _as_bytes(vectors, 2)


def _as_bytes(array: NDArray[Any], kept_axes: int) -> Bytes:
    flat = np.ascontiguousarray(array).reshape(*array.shape[:kept_axes], -1)
    return flat.view(np.uint8)
