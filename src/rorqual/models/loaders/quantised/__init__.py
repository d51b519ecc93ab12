"""Quantised safetensors, where a matrix is several tensors: codes, scales and perhaps zero points.

The tensors' own names, types and shapes tell which matrices are quantised, and how. The config
adds only what they leave open.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders.arrays import FLOAT_TYPES
from rorqual.models.loaders.quantised import floats, integers
from rorqual.models.loaders.quantised.config import Quantisation
from rorqual.models.loaders.quantised.parts import Parts


@dataclass(frozen=True)
class Joiner:
    """Finds tensors under the names that they would have as floats."""

    find_stored: Callable[[str], Tensor | None]
    settings: object  # The checkpoint's quantization_config.

    def find(self, name: str) -> Tensor | None:
        names = (name, f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('weight')}qweight")
        codes = next(filter(None, map(self.find_stored, names)), None)
        if not codes or (codes.name == name and codes.dtype in FLOAT_TYPES):
            return codes
        parts, config = Parts(self.find_stored, name, codes), self._config
        match config.method, codes.name.removeprefix(name), codes.dtype:
            case "gptq", _, "I32":
                return integers.gptq(parts, config)
            case "awq", _, "I32":
                return integers.awq(parts, config)
            case "compressed-tensors", "_packed", "I32":
                return integers.packed(parts, config)
            case "compressed-tensors", "", "I8":
                return integers.unpacked(parts, config)
            case "compressed-tensors", "_packed", "U8" if parts.find("weight_global_scale"):
                return floats.nvfp4(parts, "weight_global_scale")
            case "compressed-tensors", "_packed", "U8":
                return floats.mxfp4(parts, "weight_scale")
            case "compressed-tensors" | "fp8" | "fbgemm_fp8" | "modelopt", "", "F8_E4M3":
                return floats.fp8(parts, config.blocks)
            case "modelopt", "", "U8":
                return floats.nvfp4(parts, "weight_scale_2")
            case "fp8", "", "I8":
                return floats.mxfp4(parts, "scale")
            case "mxfp4", "_blocks", _:
                return floats.stacked_mxfp4(parts)
            # ModelOpt may leave config.json as it was.
            case None, "", "F8_E4M3" if parts.find("weight_scale"):
                return floats.fp8(parts, ())
            case None, "", "U8" if parts.find("weight_scale_2"):
                return floats.nvfp4(parts, "weight_scale_2")
        raise parts.refusal(
            f"is {codes.dtype}, which config.json's quantization_config does not explain"
        )

    @cached_property
    def _config(self) -> Quantisation:
        try:
            return Quantisation() if self.settings is None else Quantisation.read(self.settings)
        except ValueError as error:
            raise StartupError(f"config.json: {error}") from None
