"""An adapter's settings, in adapter_config.json."""

import math
import re
from pathlib import Path
from typing import Annotated, Self, TypeVar

import msgspec

from rorqual.core.errors import StartupError
from rorqual.models.loaders.safetensors import read_json

V = TypeVar("V")
Rank = Annotated[int, msgspec.Meta(gt=0)]
Alpha = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]  # Which keeps NaN out.

# With these, an adapter is not a sum that can be added to the base model's weights.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("use_bdlora", "use_qalora"),
)
# These starts take a part out of the base model's weights, which the adapter then stands in for.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class LoraConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that merging depends on. The tensors' names tell which modules are adapted."""

    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    target_parameters: list[str] = []
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        given = {name: value for name, value in read_json(path).items() if value is not None}
        if (kind := given.get("peft_type")) != "LORA":
            raise StartupError(f"{path}: peft_type is {kind!r:.40}, but only LORA is supported")
        for name in filter(given.get, _UNMERGEABLE):
            raise StartupError(f"{path}: an adapter with {name} cannot be merged into the weights")
        if str(start := given.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
            raise StartupError(
                f"{path}: init_lora_weights = {start!r:.40} changes the base model; "
                "have PEFT convert the adapter to plain LoRA, or merge it"
            )
        try:
            config = msgspec.convert(given, cls, strict=False)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                _matcher(pattern)
        except (msgspec.ValidationError, re.error) as error:
            raise StartupError(f"{path}: {str(error).replace('`$.', '`'):.300}") from None
        return config

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, parameter: str) -> bool:
        """Say whether a parameter is adapted by its own name, and not as a module's weight."""
        return any(f".{parameter}".endswith(f".{each}") for each in self.target_parameters)


def _matcher(pattern: str) -> re.Pattern[str]:
    """Compile a pattern, which stands for the last parts of a module's name."""
    return re.compile(rf"(?:^|(?<=\.))(?:{pattern})$")


def _first_match(values: dict[str, V], module: str, default: V) -> V:
    return next((v for pattern, v in values.items() if _matcher(pattern).search(module)), default)
