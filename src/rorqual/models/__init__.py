"""Checkpoints, and the model families that read them."""

from collections.abc import Callable

from rorqual.backends.ops import Model
from rorqual.core.errors import StartupError
from rorqual.models.deepseek_v3 import DeepseekV3
from rorqual.models.deepseek_v41 import DeepseekV41
from rorqual.models.gemma3 import Gemma3
from rorqual.models.gpt_oss import GptOss
from rorqual.models.granite_moe import GraniteMoe
from rorqual.models.llama import Llama
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.mistral import Mistral
from rorqual.models.qwen2 import Qwen2
from rorqual.models.qwen3 import Qwen3
from rorqual.models.qwen3_5 import Qwen35, Qwen35Moe
from rorqual.models.qwen3_moe import Qwen3Moe
from rorqual.models.smolvlm import SmolVlm

Family = Callable[[Checkpoint], Model]


def _without_vision(family: Family) -> Family:
    return lambda checkpoint: family(checkpoint.text_model())


# By the `model_type` of config.json.
FAMILIES: dict[str, Family] = {
    "llama": Llama,
    "granitemoe": GraniteMoe,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5": _without_vision(Qwen35),
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_moe": _without_vision(Qwen35Moe),
    "gemma3_text": Gemma3,
    "gemma3": _without_vision(Gemma3),
    "gpt_oss": GptOss,
    "deepseek_v3": DeepseekV3,
    "deepseek_v41": DeepseekV41,
    "idefics3": SmolVlm,
}


def load_model(checkpoint: Checkpoint) -> Model:
    """Check the config, then fetch the weights if need be and check their names and shapes."""
    return family_of(checkpoint)(checkpoint)


def family_of(checkpoint: Checkpoint) -> Family:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        fault = "has no model_type" if kind is None else f"has unsupported model_type {kind!r:.60}"
        raise StartupError(
            f"{checkpoint.name}: config.json {fault}; supported are {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind]
