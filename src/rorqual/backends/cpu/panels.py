"""Rows of weights as the panels of csrc/kernels/formats.h. Rows come as [panels, PANEL, ...]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.blocks import Numbers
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
