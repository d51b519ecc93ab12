"""Matrices of small floats: FP8, MXFP4 and NVFP4."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from rorqual.backends.blocks import BLOCK_TYPES, Array
from rorqual.backends.ops import Tensor
from rorqual.models.loaders.arrays import FLOAT_TYPES
from rorqual.models.loaders.quantised.parts import SCALARS, Parts, Shape, joined
from rorqual.models.loaders.tensors import TILE, fp8_blocks

_EXPONENTS = ("U8", "F8_E8M0")
_FP8_SCALES = ("scale", "weight_scale", "weight_scale_inv")  # All three multiply.


def fp8(parts: Parts, blocks: Sequence[tuple[int, int]]) -> Tensor:
    """Read E4M3 with one scale for each block of a size that is given, for each row, or for all."""
    shape = parts.codes.shape
    *stack, rows, columns = shape if len(shape) > 1 and all(shape) else parts.matrix_shape()
    parts.check_inputs(columns, TILE)
    parts.find("weight_zero_point")  # Early versions of compressed-tensors wrote zeros.
    part = next(filter(parts.find, _FP8_SCALES), _FP8_SCALES[-1])

    # For each shape that the scales may have, the rows and columns that one of them serves.
    in_blocks: dict[Shape, tuple[int, int]] = {}
    for height, width in blocks:
        down, across = -(-rows // height), -(-columns // width)
        in_blocks[*stack, down, across] = height, width
        if not stack:
            in_blocks[down, 1, across, 1] = height, width  # As ModelOpt writes it.
    by_rows = dict.fromkeys([(*stack, 1, 1), *SCALARS], (rows, columns))
    by_rows |= dict.fromkeys([(*stack, rows, 1), *([] if stack else [(rows,)])], (1, columns))
    if rows % TILE and (found := parts.find(part)) and found.shape not in by_rows:
        raise parts.refusal(
            f"has shape {list(shape)}, but the sides of FP8 in blocks must be multiples of {TILE}"
        )
    served = in_blocks | by_rows
    scales = parts.get(part, (*FLOAT_TYPES, *_EXPONENTS), *served)
    height, width = served[scales.shape]

    def grid(factors: Array) -> Array:
        if factors.dtype == np.uint8:
            factors = factors.view(ml_dtypes.float8_e8m0fnu)
        return factors.astype(np.float32).reshape(-1, -(-rows // height), -(-columns // width))

    def in_tiles(codes: Array, factors: Array) -> Array:
        down, across = np.arange(0, rows, TILE) // height, np.arange(0, columns, TILE) // width
        tiles = grid(factors)[:, down[:, None], across]
        return fp8_blocks(codes, tiles if codes.ndim > 2 else tiles[0])

    def in_rows(codes: Array, factors: Array) -> Array:
        result = np.empty((*codes.shape[:-1], columns // TILE), BLOCK_TYPES["FP8_ROWS"].dtype)
        result["scale"], result["values"] = grid(factors), codes.reshape(*result.shape, TILE)
        return result

    if height > 1 and rows % TILE == 0:
        return joined((parts.codes, scales), shape, "FP8", in_tiles)
    return joined((parts.codes, scales), shape, "FP8_ROWS", in_rows)


def mxfp4(parts: Parts, scales: str) -> Tensor:
    """Read rows of E2M1 pairs, with a power of two for each 32 weights."""
    rows, pairs = parts.matrix_shape()
    parts.check_inputs(2 * pairs, 32)
    exponents = parts.get(scales, _EXPONENTS, (rows, pairs // 16))
    return joined((parts.codes, exponents), (rows, 2 * pairs), "MXFP4", _mxfp4_blocks)


def stacked_mxfp4(parts: Parts) -> Tensor:
    """Read MXFP4 as gpt-oss stores it, with an axis of blocks."""
    pairs = parts.codes
    if pairs.dtype != "U8" or len(pairs.shape) < 3 or pairs.shape[-1] != 16:
        raise parts.refusal("is not blocks of 16 bytes")
    *rows, count, _ = pairs.shape
    exponents = parts.get("weight_scales", _EXPONENTS, (*rows, count))
    return joined((pairs, exponents), (*rows, 32 * count), "MXFP4", _mxfp4_blocks)


def nvfp4(parts: Parts, global_scale: str) -> Tensor:
    """Read rows of E2M1 pairs, with an E4M3 scale for each 16 weights and a float for all.

    ModelOpt's `weight_scale_2` multiplies, and compressed-tensors' `weight_global_scale` divides.
    """
    (rows, pairs), kind = parts.matrix_shape(), BLOCK_TYPES["NVFP4"]
    parts.check_inputs(2 * pairs, kind.weights)
    steps = parts.get("weight_scale", ("F8_E4M3",), (rows, pairs // 8))
    scale = parts.get(global_scale, FLOAT_TYPES, *SCALARS)

    def join(codes: Array, steps: Array, scale: Array) -> Array:
        blocks = np.empty((rows, 2 * pairs // kind.weights), kind.dtype)
        factor = scale.astype(np.float32)
        with np.errstate(divide="ignore", over="ignore"):  # Infinity is refused later, by name.
            blocks["scale"] = 1 / factor if global_scale == "weight_global_scale" else factor
        blocks["e4m3"] = steps.reshape(*blocks.shape, -1)
        blocks["pairs"] = codes.reshape(*blocks.shape, -1)
        return blocks

    return joined((parts.codes, steps, scale), (rows, 2 * pairs), "NVFP4", join)


def _mxfp4_blocks(codes: Array, powers: Array) -> Array:
    blocks = np.empty(powers.shape, BLOCK_TYPES["MXFP4"].dtype)
    blocks["exponent"], blocks["pairs"] = powers, codes.reshape(*powers.shape, 16)
    return blocks
