"""The quantised types: how a tensor's blocks are laid out, and the weights that they stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.weights import Tensor
from rorqual.core.errors import StartupError

Array = NDArray[Any]

_F16, _BF16, _F32 = np.dtype("<f2"), np.dtype(ml_dtypes.bfloat16), np.dtype("<f4")
_BYTE, _E4M3 = np.dtype("u1"), ml_dtypes.float8_e4m3fn
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def is_finite(floats: Array) -> bool:
    """Say whether all values are finite. For short floats it reads the bits, which is quicker."""
    extremes = (floats.view(f"{kind}{floats.itemsize}").max(keepdims=True) for kind in "iu")
    return all(np.isfinite(each.view(floats.dtype)).all() for each in extremes)


def _has_finite_fields(blocks: Array) -> bool:
    fields = {name: blocks[name] for name in blocks.dtype.names or ()}
    floats = [each for each in fields.values() if each.dtype != np.uint8]
    floats += [fields[name].view(_E4M3) for name in ("values", "e4m3") if name in fields]
    return all(map(is_finite, floats)) and not np.any(fields.get("exponent", 0) == 255)


@dataclass(frozen=True)
class BlockType:
    """A block holds so many consecutive weights of one row."""

    weights: int
    dtype: np.dtype[Any]
    widen: Callable[[Array], Array]  # From blocks to their weights in float32, in any shape.
    number: int | None = None  # In a GGUF file.
    is_finite: Callable[[Array], bool] = _has_finite_fields


def read_finite(tensor: Tensor) -> Array:
    """Read a tensor, and refuse NaN or infinity, which the kernels would silently clamp away."""
    array, blocks = tensor.read(), BLOCK_TYPES.get(tensor.dtype)
    if not (blocks.is_finite(array) if blocks else is_finite(array)):
        raise StartupError(f"{tensor.file} is damaged: tensor {tensor.name} holds NaN or infinity")
    return array


def widen(blocks: Array, dtype: str) -> Array:
    """Dequantise rows of blocks to float32."""
    return BLOCK_TYPES[dtype].widen(blocks).reshape(*blocks.shape[:-1], -1)


def _layout(**fields: int | np.dtype[Any]) -> np.dtype[Any]:
    """Give the dtype of a block. Each field is a number of bytes, or one value of a type."""
    return np.dtype([(k, "u1", v) if isinstance(v, int) else (k, v) for k, v in fields.items()])


def _codes(packed: Array, bits: int) -> Array:
    """Unpack the codes that each byte holds, from its lowest bits up."""
    codes: Array = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _column(blocks: Array, field: str) -> Array:
    return blocks[field].astype(np.float32)[..., None]


def _widen_with_gguf(number: int, blocks: Array) -> Array:
    import gguf  # Most starts do without it.

    data = np.ascontiguousarray(blocks).view(np.uint8)
    weights: Array = gguf.dequantize(data, gguf.GGMLQuantizationType(number))
    return weights


def _widen_q1(blocks: Array) -> Array:
    return _column(blocks, "scale") * (2 * _codes(blocks["codes"], 1).astype(np.float32) - 1)


def _widen_q2(blocks: Array) -> Array:
    return _column(blocks, "scale") * (_codes(blocks["codes"], 2).astype(np.float32) - 1)


def _widen_integers(bits: int, blocks: Array) -> Array:
    levels = _codes(blocks["codes"], bits) - _column(blocks, "zero")
    weights: Array = levels * _column(blocks, "scale")
    return weights


def _widen_fp8(blocks: Array) -> Array:
    weights: Array = blocks["values"].view(_E4M3).astype(np.float32) * _column(blocks, "scale")
    return weights


def _widen_mxfp4(blocks: Array) -> Array:
    weights: Array = _E2M1[_codes(blocks["pairs"], 4)] * np.exp2(_column(blocks, "exponent") - 127)
    return weights


def _widen_nvfp4(blocks: Array) -> Array:
    scales = blocks["e4m3"].view(_E4M3).astype(np.float32).repeat(16, axis=-1)
    weights: Array = _E2M1[_codes(blocks["pairs"], 4)] * scales * _column(blocks, "scale")
    return weights


def _is_finite_iq1_m(blocks: Array) -> bool:
    """Check its float16 scale, of which every other byte of `steps` holds a nibble."""
    steps = blocks["steps"]
    return not np.any((steps[..., 7] & 0x70 == 0x70) & (steps[..., 5] >= 0xC0))


def _gguf(number: int, weights: int, **fields: int | np.dtype[Any]) -> BlockType:
    return BlockType(weights, _layout(**fields), partial(_widen_with_gguf, number), number)


def _integers(bits: int, weights: int, scale: np.dtype[Any] = _F32) -> BlockType:
    """Describe weight = scale * (code - zero). Even weights have the low nibbles."""
    dtype = _layout(scale=scale, zero=_BYTE, codes=weights * bits // 8)
    return BlockType(weights, dtype, partial(_widen_integers, bits))


GGUF_TYPES = {
    "Q8_0": _gguf(8, 32, scale=_F16, signed=32),
    "Q5_1": _gguf(7, 32, scale=_F16, min=_F16, high=4, low=16),
    "Q5_0": _gguf(6, 32, scale=_F16, high=4, low=16),
    "Q4_1": _gguf(3, 32, scale=_F16, min=_F16, low=16),
    "Q4_0": _gguf(2, 32, scale=_F16, low=16),
    "Q2_0": BlockType(64, _layout(scale=_F16, codes=16), _widen_q2, 42),
    "Q1_0": BlockType(128, _layout(scale=_F16, codes=16), _widen_q1, 41),
    "Q6_K": _gguf(14, 256, low=128, high=64, steps=16, scale=_F16),
    "Q5_K": _gguf(13, 256, scale=_F16, min=_F16, steps=12, high=32, low=128),
    "Q4_K": _gguf(12, 256, scale=_F16, min=_F16, steps=12, low=128),
    "Q3_K": _gguf(11, 256, high=32, low=64, steps=12, scale=_F16),
    "Q2_K": _gguf(10, 256, steps=16, low=64, scale=_F16, min=_F16),
    "IQ4_NL": _gguf(20, 32, scale=_F16, low=16),
    "IQ4_XS": _gguf(23, 256, scale=_F16, steps=6, low=128),
    "IQ3_S": _gguf(21, 256, scale=_F16, low=64, high=8, signs=32, steps=4),
    "IQ3_XXS": _gguf(18, 256, scale=_F16, low=64, signs_and_steps=32),
    "IQ2_S": _gguf(22, 256, scale=_F16, low=32, signs=32, high=8, steps=8),
    "IQ2_XS": _gguf(17, 256, scale=_F16, codes=64, steps=8),
    "IQ2_XXS": _gguf(16, 256, scale=_F16, codes=64),
    "IQ1_M": BlockType(
        256, _layout(low=32, high=16, steps=8), partial(_widen_with_gguf, 29), 29, _is_finite_iq1_m
    ),
    "IQ1_S": _gguf(19, 256, scale=_F16, low=32, high=16),
    "TQ2_0": _gguf(35, 256, codes=64, scale=_F16),
    "TQ1_0": _gguf(34, 256, codes=52, scale=_F16),
    # These two order their nibbles otherwise than safetensors do.
    "GGML_MXFP4": _gguf(39, 32, exponent=_BYTE, low=16),
    "GGML_NVFP4": _gguf(40, 64, e4m3=4, low=32),
}
# Safetensors keep values and scales in separate tensors, which their reader joins into these.
BLOCK_TYPES = GGUF_TYPES | {
    # E4M3. Each 32 rows, from the first, have the same scales.
    "FP8": BlockType(32, _layout(scale=_F32, values=32), _widen_fp8),
    # E4M3. All blocks of a row have the same scale.
    "FP8_ROWS": BlockType(32, _layout(scale=_F32, values=32), _widen_fp8),
    # E2M1, the even weights in the low nibbles, times 2^(exponent - 127).
    "MXFP4": BlockType(32, _layout(exponent=_BYTE, pairs=16), _widen_mxfp4),
    # E2M1 likewise, times a scale for each 16 weights, times one that is the same along the row.
    "NVFP4": BlockType(64, _layout(scale=_F32, e4m3=4, pairs=32), _widen_nvfp4),
    "INT4_32": _integers(4, 32),
    "INT4_32_BF16": _integers(4, 32, _BF16),
    "INT4_128": _integers(4, 128),
    "INT8_32": _integers(8, 32),
    "INT8_128": _integers(8, 128),
}
