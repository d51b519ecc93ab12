"""A checkpoint's `quantization_config`: where it is, what it says, and what is refused."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rorqual.models.loaders.safetensors import read_json
from rorqual.models.loaders.tensors import TILE

Settings = dict[str, Any]

GROUP = 32  # Groups of integers are multiples of this.
_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "checkpoint_format": "format"}
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
# These only list modules, or concern activations and KV, which we do not round as they say.
_DESCRIPTIVE = {
    "modules_to_not_convert",
    "modules_to_convert",
    "ignored_layers",
    "dequantize",
    "kv_cache_scheme",
}
_MODELOPT_DESCRIPTIVE = {"config_groups", "ignore", "exclude_modules", "producer", "group_size"}


@dataclass(frozen=True)
class Scheme:
    """The way in which some matrices are quantised to integers."""

    bits: int
    group: int  # The inputs that share a scale, or 0 for all.
    symmetric: bool
    targets: tuple[str, ...] = ()  # Names of modules, patterns after "re:", or classes.

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group) if self.group else 1


@dataclass(frozen=True)
class Quantisation:
    method: str | None = None
    blocks: tuple[tuple[int, int], ...] = ()  # The rows and columns that may share a scale of FP8.
    schemes: tuple[Scheme, ...] = ()
    act_order: bool = False  # GPTQ's `g_idx` may put any input in any group.
    zeros_lack_one: bool = False  # As in GPTQ's first version.

    @classmethod
    def read(cls, given: object) -> "Quantisation":
        """Read a `quantization_config`, or raise `ValueError`."""
        settings = dict(given) if isinstance(given, dict) else {}
        method = settings.pop("quant_method", "modelopt" if "quant_algo" in settings else None)
        if not isinstance(method, str) or method not in _READERS:
            raise ValueError(
                f"quantization_config: quant_method {method!r:.40} is not supported; "
                f"use {', '.join(_READERS)} or an unquantised checkpoint"
            )
        return replace(_READERS[method](settings), method=method)

    def schemes_of(self, module: str) -> list[Scheme]:
        """Rank the schemes for a module: those that name it, match it, and name a class."""

        def rank(scheme: Scheme) -> tuple[bool, ...]:
            patterns = [each[3:] for each in scheme.targets if each.startswith("re:")]
            matches = any(re.match(each, module) for each in patterns)
            kind = "Embedding" if "embed" in module else "Linear"
            return module in scheme.targets, matches, kind in scheme.targets

        return sorted(self.schemes, key=rank, reverse=True) if self.schemes[1:] else [*self.schemes]


def with_quantisation(config: Settings, folder: Path) -> Settings:
    """Give a config its `quantization_config` from any of the other places that tools put it."""
    if config.get("quantization_config") is not None:
        return config
    config, text = dict(config), config.get("text_config")
    found = config.pop("compression_config", None)
    if found is None and isinstance(text, dict):
        found = text.get("quantization_config")
    if found is None and (file := folder / "hf_quant_config.json").exists():
        found = read_json(file).get("quantization", {})
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if found is None and (folder / name).exists():
            found = {"quant_method": method} | read_json(folder / name)
    return config if found is None else config | {"quantization_config": found}


def autogptq_file(settings: object) -> str | None:
    """Give the name that AutoGPTQ gives its weights by default."""
    match settings:
        case {"quant_method": "gptq", "bits": int(bits), "group_size": int(group)}:
            return f"gptq_model-{bits}bit-{group}g.safetensors"
    return None


def _fp8(settings: Settings) -> Quantisation:
    block = settings.pop("weight_block_size", [128, 128])
    allowed = {
        "activation_scheme": ("dynamic", "static"),
        "weight_per_tensor": (False,),
        "act_per_tensor": (False,),
        "fmt": ("e4m3", "float8_e4m3fn"),
        "scale_fmt": ("float", "ue8m0"),
        "expert_dtype": ("fp8", "fp4"),
    }
    _allow(settings, dict.fromkeys(settings.keys() - _DESCRIPTIVE, ()) | allowed)
    return Quantisation(blocks=() if block is None else (_block("weight_block_size", block),))


def _without_settings(settings: Settings) -> Quantisation:
    _allow(settings, dict.fromkeys(settings.keys() - _DESCRIPTIVE - {"activation_scale_ub"}, ()))
    return Quantisation()


def _modelopt(settings: Settings) -> Quantisation:
    known = {name for name in settings if name.startswith("kv_cache_")} | _MODELOPT_DESCRIPTIVE
    layers = _objects("quantized_layers", settings.pop("quantized_layers", None))
    if settings.get("quant_algo") == "MIXED_PRECISION":
        del settings["quant_algo"]
    blocks = set()
    for each in (settings, *layers):
        _allow(each, {"quant_algo": _MODELOPT_ALGORITHMS})
        if "NVFP4" in (algorithm := each.get("quant_algo") or ""):
            _allow(each, {"group_size": (16,)})
        elif algorithm == "FP8_PB_WO":
            blocks.add(_block("group_size", [each.get("group_size") or 128] * 2))
    _allow(settings, dict.fromkeys(settings.keys() - known - {"quant_algo"}, (False,)))
    return Quantisation(blocks=tuple(sorted(blocks)))


def _gptq(settings: Settings) -> Quantisation:
    variants = _variants(settings)
    for each in variants:
        _allow(each, {"format": ("gptq", "gptq_v2"), "is_marlin_format": (False,)})
    # A matrix's shape tells its bits and group size, but not which variant's zero points it has.
    symmetric = all(each.get("sym") is True for each in variants)
    return Quantisation(
        schemes=tuple(_scheme(each, "bits", symmetric) for each in variants),
        act_order=any(
            each.get("desc_act") is not False and not each.get("static_groups") for each in variants
        ),
        zeros_lack_one=variants[0].get("format") != "gptq_v2",
    )


def _awq(settings: Settings) -> Quantisation:
    variants, gemm = _variants({"bits": 4} | settings), ("gemm", "GEMM")
    for each in variants:
        _allow(each, {"version": gemm, "format": gemm, "bits": (4,)})
        if each.get("backend") == "llm-awq":
            raise _refusal("backend", "llm-awq")
    return Quantisation(schemes=tuple(_scheme(each, "bits", False) for each in variants))


def _variants(given: Settings) -> list[Settings]:
    """Give GPTQ's or AWQ's settings, and then those that `dynamic` gives some modules.

    Their quantisers also record how they calibrated, under ever new names, which are ignored.
    """
    settings = {"group_size": 128} | given
    settings |= {new: given[old] for old, new in _OLDER_NAMES.items() if given.get(old)}
    variants = [settings | each for each in [{}, *_objects("dynamic", settings.get("dynamic"))]]
    for each in variants:
        _allow(each, {"pack_dtype": ("int32",), "data_type": ("int", "int_sym")})
        _allow(each, {"adapter": ({},), "rotation": ()})
    return variants


def _compressed_tensors(settings: Settings) -> Quantisation:
    _allow(settings, {"transform_config": ({},)})
    sparsity = settings.get("sparsity_config") or {}
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":
        raise _refusal("sparsity_config", sparsity)
    schemes, blocks = [], []
    for group in _objects("config_groups", settings.get("config_groups")):
        if (given := group.get("weights")) is None:
            continue
        [weights] = _objects("weights", {"": given})
        _allow(group if group.get("format") else settings, {"format": _COMPRESSED_FORMATS})
        _allow(weights, {"type": ("int", "float"), "num_bits": (4, 8), "dynamic": (False,)})
        weights = {"num_bits": 8} | weights
        if weights.get("type") != "float":
            _allow(weights, {"strategy": ("tensor", "channel", "group")})
            scheme = _scheme(weights, "num_bits", weights.get("symmetric") is not False)
            schemes.append(replace(scheme, targets=_targets(group.get("targets", []))))
        elif weights["num_bits"] == 4:
            _allow(weights, {"symmetric": (True,), "group_size": (16, 32)})
        else:
            _allow(weights, {"symmetric": (True,), "strategy": ("tensor", "channel", "block")})
            if weights.get("strategy") == "block":
                blocks.append(_block("block_structure", weights.get("block_structure")))
    return Quantisation(blocks=tuple(blocks), schemes=tuple(schemes))


def _scheme(settings: Settings, bits: str, symmetric: bool) -> Scheme:
    if type(width := settings.get(bits)) is not int or width not in (4, 8):
        raise _refusal(bits, width, "it must be 4 or 8")
    match settings.get("group_size"):
        case None | -1:
            return Scheme(width, 0, symmetric)
        case int(group) if group > 0 and group % GROUP == 0:
            return Scheme(width, group, symmetric)
    raise _refusal("group_size", settings["group_size"], f"it must be a multiple of {GROUP}, or -1")


def _block(name: str, sides: object) -> tuple[int, int]:
    match sides:
        case [int(rows), int(columns)] if all(n > 0 and n % TILE == 0 for n in (rows, columns)):
            return rows, columns
    raise _refusal(name, sides, f"a block's two sides must be multiples of {TILE}")


def _targets(given: Any) -> tuple[str, ...]:
    try:
        for each in given:
            if each.startswith("re:"):
                re.compile(each[3:])
    except (TypeError, AttributeError, re.error):
        raise _refusal("targets", given, "they must be names or sound patterns") from None
    return tuple(given)


def _objects(name: str, given: object) -> list[Settings]:
    """Give the objects that an optional object holds."""
    given = given or {}
    if not isinstance(given, dict) or not all(isinstance(each, dict) for each in given.values()):
        raise _refusal(name, given)
    return list(given.values())


def _allow(settings: Settings, allowed: Mapping[str, tuple[object, ...]]) -> None:
    """Refuse a setting that is there with another value than those allowed."""
    for name, values in allowed.items():
        if settings.get(name) not in (None, *values):
            raise _refusal(name, settings[name])


def _refusal(name: str, value: object, advice: str = "") -> ValueError:
    fault = f"quantization_config: {name} = {value!r:.40} is not supported"
    return ValueError(f"{fault}; {advice}" if advice else fault)


_READERS: dict[str, Callable[[Settings], Quantisation]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _without_settings,
    "modelopt": _modelopt,
    "mxfp4": _without_settings,
}
