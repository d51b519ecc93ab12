"""The quantised types: how a tensor's blocks are laid out, and the numbers that they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.weights import Tensor
from rorqual.core.errors import StartupError

Array = NDArray[Any]


@dataclass(frozen=True)
class Numbers:
    """The parts of some blocks, with the blocks' axes first. No value is rounded."""

    codes: Array  # Unsigned, one byte for each weight.
    scales: tuple[Array, ...]  # One of each for a block: the scale, then any minimum.
    steps: Array | None = None  # [..., 8, 2]: two small integers for each 32 weights.


@dataclass(frozen=True)
class BlockType:
    weights: int
    dtype: np.dtype[Any]
    split: Callable[[Array], Numbers]
    is_finite: Callable[[Array], bool] = lambda blocks: _has_finite_scales(blocks)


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


def _has_finite_scales(blocks: Array) -> bool:
    fields = (blocks[name] for name in blocks.dtype.names or ())
    return all(is_finite(each) for each in fields if each.dtype != np.uint8)


def _is_finite_fp8(blocks: Array) -> bool:
    return _has_finite_scales(blocks) and is_finite(blocks["values"].view(ml_dtypes.float8_e4m3fn))


def is_finite(floats: Array) -> bool:
    """Say whether all values are finite. For short floats it reads the bits, which is quicker."""
    extremes = (floats.view(f"{kind}{floats.itemsize}").max(keepdims=True) for kind in "iu")
    return all(np.isfinite(each.view(floats.dtype)).all() for each in extremes)


def read_finite(tensor: Tensor) -> Array:
    """Read a tensor, and refuse NaN or infinity, which the kernels would silently clamp away."""
    array, blocks = tensor.read(), BLOCK_TYPES.get(tensor.dtype)
    if not (blocks.is_finite(array) if blocks else is_finite(array)):
        raise StartupError(f"{tensor.file} is damaged: tensor {tensor.name} holds NaN or infinity")
    return array


def _layout(**sizes: int | None) -> np.dtype[Any]:
    """Give the dtype of a block whose fields have so many bytes. None is a float16."""
    return np.dtype([(name, "u1", size) if size else (name, "<f2") for name, size in sizes.items()])


GGUF_TYPES = {
    "Q8_0": BlockType(32, _layout(scale=None, signed=32), _split_8),
    "Q5_0": BlockType(32, _layout(scale=None, high=4, low=16), _split_5),
    "Q4_0": BlockType(32, _layout(scale=None, low=16), _split_4),
    "IQ4_NL": BlockType(32, _layout(scale=None, low=16), _split_4),
    "Q4_K": BlockType(256, _layout(scale=None, min=None, steps=12, low=128), _split_shifted),
    "Q5_K": BlockType(
        256, _layout(scale=None, min=None, steps=12, high=32, low=128), _split_shifted
    ),
    "Q6_K": BlockType(256, _layout(low=128, high=64, steps=16, scale=None), _split_6),
}
# Safetensors keep values and scales in separate tensors, which their reader joins into these.
BLOCK_TYPES = GGUF_TYPES | {
    # E4M3. Each 32 rows, from the first, have the same scales.
    "FP8": BlockType(
        32, np.dtype([("scale", "<f4"), ("values", "u1", 32)]), _split_fp8, _is_finite_fp8
    ),
    # E2M1, the even weights in the low nibbles, times 2^(exponent - 127).
    "MXFP4": BlockType(
        32,
        np.dtype([("exponent", "u1"), ("pairs", "u1", 16)]),
        _split_mxfp4,
        lambda blocks: bool(blocks["exponent"].max() < 255),
    ),
}

_IQ4_NL = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# What the codes stand for, before any scale.
_LEVELS = {
    "Q8_0": np.arange(256) - 128,
    "Q5_0": np.arange(32) - 16,
    "Q4_0": np.arange(16) - 8,
    "IQ4_NL": _IQ4_NL,
    "Q4_K": np.arange(16),
    "Q5_K": np.arange(32),
    "Q6_K": np.arange(64) - 32,
    "FP8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn),
    "MXFP4": np.concatenate([_E2M1, -_E2M1]),
}


def widen(blocks: Array, dtype: str) -> Array:
    """Dequantise rows of blocks to float32."""
    numbers = BLOCK_TYPES[dtype].split(blocks)
    values: Array = _LEVELS[dtype].astype(np.float32)[numbers.codes]
    scale, *least = (each.astype(np.float32)[..., None, None] for each in numbers.scales)
    if numbers.steps is None:
        values *= np.exp2(scale[..., 0] - 127) if dtype == "MXFP4" else scale[..., 0]
    elif least:  # A step for the scale, and one for the minimum.
        steps, shifts = np.split(numbers.steps, 2, axis=-1)
        values = values.reshape(*blocks.shape, 8, 32) * (scale * steps) - least[0] * shifts
    else:  # A signed step for each 16 weights.
        steps = numbers.steps.view(np.int8).reshape(*blocks.shape, 16, 1)
        values = values.reshape(*blocks.shape, 16, 16) * (scale * steps)
    return values.reshape(*blocks.shape[:-1], -1)
