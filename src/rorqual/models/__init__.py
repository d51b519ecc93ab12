"""Checkpoints, and the model families that read them."""

from collections.abc import Callable
from functools import partial

from rorqual.backends.ops import Model
from rorqual.core.errors import StartupError
from rorqual.models.bert import Bert
from rorqual.models.deepseek_v3 import DeepseekV3
from rorqual.models.deepseek_v41 import DeepseekV41
from rorqual.models.gemma3 import Gemma3
from rorqual.models.gemma4 import Gemma4, Gemma4Unified
from rorqual.models.gemma4_vision import Gemma4Multimodal, Gemma4UnifiedMultimodal
from rorqual.models.glm4_moe import Glm4Moe
from rorqual.models.glm4_moe_lite import Glm4MoeLite
from rorqual.models.gpt_oss import GptOss
from rorqual.models.granite import Granite
from rorqual.models.granite_hybrid import GraniteHybrid
from rorqual.models.granite_moe import GraniteMoe
from rorqual.models.lfm2 import Lfm2, Lfm2Moe
from rorqual.models.lfm3 import Lfm3
from rorqual.models.llama import Llama
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.lora.merging import load_merged
from rorqual.models.ministral3 import Ministral3
from rorqual.models.mistral import Mistral
from rorqual.models.nemotron_h import NemotronH
from rorqual.models.pooling import PoolingDecoder
from rorqual.models.pooling_config import ENCODER_TYPES, read_pooling
from rorqual.models.qwen2 import Qwen2
from rorqual.models.qwen3 import Qwen3
from rorqual.models.qwen3_5 import Qwen35, Qwen35Moe
from rorqual.models.qwen3_5_vision import Qwen35MoeMultimodal, Qwen35Multimodal
from rorqual.models.qwen3_moe import Qwen3Moe
from rorqual.models.qwen3_next import Qwen3Next
from rorqual.models.qwen4_exp import Qwen4Exp
from rorqual.models.smollm3 import SmolLm3
from rorqual.models.smolvlm import SmolVlm

Family = Callable[[Checkpoint], Model]


def _without_vision(family: Family) -> Family:
    return lambda checkpoint: family(checkpoint.text_model())


def _mistral3(checkpoint: Checkpoint) -> Model:
    """Read the text model of Mistral's multimodal checkpoints, which may be of two families."""
    text = checkpoint.text_model()
    if (kind := text.config.get("model_type", "mistral")) not in ("mistral", "ministral3"):
        fault = f"has unsupported model_type {kind!r:.60}"
        raise StartupError(f"{checkpoint.name}: {text.config_name} {fault}")
    return FAMILIES[kind](text)


# By the `model_type` of config.json.
FAMILIES: dict[str, Family] = {
    "llama": Llama,
    "smollm3": SmolLm3,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
    "mistral": Mistral,
    "ministral3": Ministral3,
    "mistral3": _mistral3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_5_text": Qwen35,
    "qwen3_5": Qwen35Multimodal,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_moe": Qwen35MoeMultimodal,
    "qwen4_exp_text": Qwen4Exp,
    "qwen4_exp": _without_vision(Qwen4Exp),
    "gemma3_text": Gemma3,
    "gemma3": _without_vision(Gemma3),
    "gemma4_text": Gemma4,
    "gemma4": Gemma4Multimodal,
    "gemma4_unified_text": Gemma4Unified,
    "gemma4_unified": Gemma4UnifiedMultimodal,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "nemotron_h": NemotronH,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm3": Lfm3,
    "gpt_oss": GptOss,
    "deepseek_v3": DeepseekV3,
    "deepseek_v41": DeepseekV41,
    "idefics3": SmolVlm,
}
MODEL_TYPES = (*FAMILIES, *ENCODER_TYPES)


def load_model(checkpoint: Checkpoint, lora: str | None = None) -> Model:
    """Check the config and the weights' names and shapes, and then fetch the weights if need be."""
    family = family_of(checkpoint)
    return load_merged(checkpoint, lora, family) if lora else checkpoint.load(family)


def load_generator(checkpoint: Checkpoint, lora: str | None = None) -> Model:
    """As `load_model`, for work that makes no sense with a model that embeds or reranks."""
    if pooling := read_pooling(checkpoint):
        raise StartupError(f"{checkpoint.name} can only {pooling.kind}, and generates no text")
    return load_model(checkpoint, lora)


def family_of(checkpoint: Checkpoint) -> Family:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in MODEL_TYPES:
        fault = "has no model_type" if kind is None else f"has unsupported model_type {kind!r:.60}"
        raise StartupError(
            f"{checkpoint.name}: config.json {fault}; supported are {', '.join(MODEL_TYPES)}"
        )
    if not (pooling := read_pooling(checkpoint)):
        return FAMILIES[kind]
    if kind in ENCODER_TYPES:
        return partial(Bert, pooling=pooling)
    return partial(PoolingDecoder, pooling=pooling, family=FAMILIES[kind])
