"""Llama and its nearest relatives."""

from dataclasses import replace

from rorqual.models.loaders.gguf.architectures.common import (
    BIASED_ATTENTION,
    BIASED_MLP,
    LATER_NORMS,
    NORMS,
    Architecture,
    biased,
    mlp,
)
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import rope_halves_apart

# Mistral 7B v0.1 and its fine-tunes, whose window the converter leaves out. Later releases have
# no window, and another base for RoPE.
_FIRST_MISTRAL = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rope_theta": 10000,
    "max_position_embeddings": 32768,
}
_MISTRAL_WINDOW = 4096


def _llama(header: Header, common: Json) -> Json:
    """Mistral's files say "llama" too."""
    if header.get("expert_count"):
        raise ValueError("architecture 'llama' with experts (Mixtral) is not supported")
    is_first = all(common.get(name) == value for name, value in _FIRST_MISTRAL.items())
    window = common.get("sliding_window") or (is_first and _MISTRAL_WINDOW)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _smollm3(header: Header, common: Json) -> Json:
    if header.get(key := "attention.rope_pattern") is None:
        return {}
    return {"no_rope_layers": list(map(int, header.for_each_layer(key)))}


def _mistral3(header: Header, common: Json) -> Json:
    rope, window = dict(common["rope_scaling"]), {"sliding_window": common.get("sliding_window")}
    if "yarn_log_multiplier" in rope:
        rope |= {"mscale": 1.0, "mscale_all_dim": rope.pop("yarn_log_multiplier")}
    if "llama_4_scaling_beta" in common:
        rope["llama_4_scaling_beta"] = common["llama_4_scaling_beta"]
    return window | ({"rope_scaling": rope} if rope else {"model_type": "mistral"})


def _gpt_oss(header: Header, common: Json) -> Json:
    """Files from before `yarn_truncate` get the published models' value."""
    rope = {"truncate": False} | common["rope_scaling"]
    inner = header.count("expert_feed_forward_length")
    return {"rope_scaling": None, "rope_parameters": rope, "intermediate_size": inner}


LLAMA = Architecture("llama", NORMS | BIASED_ATTENTION | BIASED_MLP, _llama, (rope_halves_apart,))
SMOLLM3 = replace(LLAMA, model_type="smollm3", configure=_smollm3)
MISTRAL3 = replace(
    LLAMA,
    model_type="ministral3",
    configure=_mistral3,
    settings={"attention.temperature_scale": "llama_4_scaling_beta"},
)
GPT_OSS = Architecture(
    "gpt_oss",
    LATER_NORMS
    | BIASED_ATTENTION
    | {"attn_sinks.weight": "self_attn.sinks"}
    | biased({"ffn_gate_inp": "mlp.router"})
    | biased(mlp("mlp.experts", "_exps")),
    _gpt_oss,
)
