"""FP8 and MXFP4 in safetensors, where a matrix is one tensor of values and one of scales."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from rorqual.backends.blocks import BLOCK_TYPES, Array
from rorqual.backends.ops import Dtype, Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders.arrays import FLOAT_TYPES
from rorqual.models.loaders.tensors import TILE, fp8_blocks

# For each method, its settings and the values that we implement.
_METHODS: dict[str, dict[str, tuple[object, ...]]] = {
    "fp8": {
        "activation_scheme": ("dynamic", "static"),  # We round no activations, so need no scales.
        "weight_per_tensor": (False,),
        "act_per_tensor": (False,),
        "fmt": ("e4m3",),
        "scale_fmt": ("float", "ue8m0"),
        "expert_dtype": ("fp8", "fp4"),
    },
    "modelopt": {"quant_algo": ("FP8",)},
    "mxfp4": {},
}
# The tensors' own types tell which of them are quantised.
_DESCRIPTIVE = {"modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize"}
_MODELOPT_DESCRIPTIVE = {
    *("config_groups", "ignore", "exclude_modules", "producer"),
    *("kv_cache_scheme", "kv_cache_quant_algo"),
}


@dataclass(frozen=True)
class Quantisation:
    method: str
    block: tuple[int, int] | None  # The rows and columns that share a scale of FP8, if not all.

    @classmethod
    def read(cls, given: object) -> "Quantisation":
        """Read a `quantization_config`, or raise `ValueError`."""
        settings: dict[str, Any] = dict(given) if isinstance(given, dict) else {}
        method = settings.pop("quant_method", None)
        if not isinstance(method, str) or method not in _METHODS:
            raise ValueError(
                f"quantization_config: quant_method {method!r:.40} is not supported; "
                f"use {', '.join(_METHODS)} or an unquantised checkpoint"
            )
        is_modelopt = method == "modelopt"
        block = None if is_modelopt else settings.pop("weight_block_size", [128, 128])
        descriptive = _MODELOPT_DESCRIPTIVE if is_modelopt else _DESCRIPTIVE
        for name, value in settings.items():
            if name not in descriptive and value not in (None, *_METHODS[method].get(name, ())):
                raise ValueError(f"quantization_config: {name} = {value!r:.40} is not supported")
        match block:
            case None:
                return cls(method, None)
            case [int(rows), int(columns)] if all(n > 0 and n % TILE == 0 for n in block):
                return cls(method, (rows, columns))
        raise ValueError(
            f"quantization_config: weight_block_size = {block!r:.40} is not supported; "
            f"it must be two multiples of {TILE}, or null for one scale a tensor"
        )


@dataclass(frozen=True)
class Joiner:
    """Finds tensors under the names that they would have as floats."""

    find_stored: Callable[[str], Tensor | None]
    settings: object  # The checkpoint's quantization_config.

    def find(self, name: str) -> Tensor | None:
        tensor = self.find_stored(name)
        scheme = Quantisation.read(self.settings) if self.settings is not None else None
        is_fp8 = tensor is not None and str(tensor.dtype) == "F8_E4M3"
        match scheme:
            case Quantisation("fp8", block) if tensor and is_fp8:
                short = _short_scales(tensor)
                scales = short if self.find_stored(short) else f"{name}_scale_inv"
                return self._fp8(tensor, scales, block)
            case Quantisation("modelopt") if tensor and is_fp8:
                return self._fp8(tensor, f"{name}_scale", None)
            # ModelOpt may leave config.json as it was.
            case None if tensor and is_fp8 and self.find_stored(f"{name}_scale"):
                return self._fp8(tensor, f"{name}_scale", None)
            case Quantisation("fp8") if tensor and str(tensor.dtype) == "I8":
                return self._packed_fp4(tensor)
            case Quantisation("mxfp4") if pairs := self.find_stored(f"{name}_blocks"):
                return self._mxfp4(name, pairs)
        if tensor and tensor.dtype not in FLOAT_TYPES:
            raise StartupError(
                f"{tensor.file}: tensor {name} is {tensor.dtype}, "
                "which config.json's quantization_config does not explain"
            )
        return tensor

    def _fp8(self, values: Tensor, name: str, block: tuple[int, int] | None) -> Tensor:
        if len(values.shape) < 2 or any(size % TILE for size in values.shape[-2:]):
            raise StartupError(
                f"{values.file}: tensor {values.name} has shape {list(values.shape)}, "
                f"but the rows and columns of FP8 must be multiples of {TILE}"
            )
        *stack, rows, columns = values.shape
        height, width = block or (rows, columns)
        grid = (*stack, -(-rows // height), -(-columns // width))
        kinds = (*FLOAT_TYPES, "F8_E8M0", "U8")
        found = self.find_stored(name)
        is_scalar = not block and not stack and found and found.shape in ((), (1,))
        scales = self._scales(values, name, found.shape if found and is_scalar else grid, kinds)

        def join(codes: Array, factors: Array) -> Array:
            if factors.dtype == np.uint8:
                factors = factors.view(ml_dtypes.float8_e8m0fnu)
            down = np.arange(0, rows, TILE) // min(height, rows)
            across = np.arange(0, columns, TILE) // min(width, columns)
            factors = np.atleast_2d(factors.astype(np.float32))
            return fp8_blocks(codes, factors[..., down[:, None], across])

        return _joined(values, scales, values.shape, "FP8", join)

    def _mxfp4(self, name: str, pairs: Tensor) -> Tensor:
        if str(pairs.dtype) != "U8" or len(pairs.shape) < 3 or pairs.shape[-1] != 16:
            raise StartupError(f"{pairs.file}: tensor {pairs.name} is not blocks of 16 bytes")
        *rows, count, _ = pairs.shape
        exponents = self._scales(pairs, f"{name}_scales", (*rows, count), ("U8", "F8_E8M0"))

        return _joined(pairs, exponents, (*rows, 32 * count), "MXFP4", _mxfp4_blocks)

    def _packed_fp4(self, pairs: Tensor) -> Tensor:
        """Read MXFP4 as DeepSeek stores it."""
        if len(pairs.shape) != 2 or pairs.shape[1] % 16:
            raise StartupError(f"{pairs.file}: tensor {pairs.name} is not rows of FP4 blocks")
        rows, count = pairs.shape[0], pairs.shape[1] // 16
        exponents = self._scales(pairs, _short_scales(pairs), (rows, count), ("F8_E8M0", "U8"))
        return _joined(pairs, exponents, (rows, 32 * count), "MXFP4", _mxfp4_blocks)

    def _scales(
        self, values: Tensor, name: str, shape: tuple[int, ...], kinds: tuple[str, ...]
    ) -> Tensor:
        if not (scales := self.find_stored(name)):
            raise StartupError(f"{values.file}: tensor {values.name} lacks its scales, {name}")
        if scales.shape != shape or scales.dtype not in kinds:
            raise StartupError(
                f"{scales.file}: tensor {name} is {scales.dtype} of shape {list(scales.shape)}, "
                f"but must be {' or '.join(kinds)} of shape {list(shape)}"
            )
        return scales


def _short_scales(values: Tensor) -> str:
    return f"{values.name.removesuffix('.weight')}.scale"


def _mxfp4_blocks(codes: Array, powers: Array) -> Array:
    blocks = np.empty(powers.shape, BLOCK_TYPES["MXFP4"].dtype)
    blocks["exponent"], blocks["pairs"] = powers, codes.reshape(*powers.shape, 16)
    return blocks


def _joined(
    values: Tensor,
    scales: Tensor,
    shape: tuple[int, ...],
    dtype: Dtype,
    join: Callable[[Array, Array], Array],
) -> Tensor:
    def item(index: int) -> Tensor:
        assert values.item
        assert scales.item
        return _joined(values.item(index), scales.item(index), shape[1:], dtype, join)

    return replace(
        values,
        shape=shape,
        dtype=dtype,
        read=lambda: join(values.read(), scales.read()),
        final=True,
        item=item if len(shape) > 2 else None,
        map=None,
        other_files=(scales.file,),
    )
