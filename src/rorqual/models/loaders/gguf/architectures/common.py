"""The form of an architecture's tables, and the names and settings that most of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import Tensors

Names = dict[str, str]  # From a file's to transformers'.


def weights(modules: Names, inside: str = "") -> Names:
    return {f"{ours}.weight": f"{inside}{theirs}.weight" for ours, theirs in modules.items()}


def biases(modules: Names, inside: str = "") -> Names:
    return {f"{ours}.bias": f"{inside}{theirs}.bias" for ours, theirs in modules.items()}


def biased(modules: Names, inside: str = "") -> Names:
    return weights(modules, inside) | biases(modules, inside)


def mlp(module: str, suffix: str = "") -> Names:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def experts(module: str) -> Names:
    """Name the stacks of experts, whose gate and up maps a file holds apart or fused."""
    parts = ("gate", "up", "gate_up", "down")
    return {f"ffn_{part}_exps.weight": f"{module}.{part}_proj" for part in parts}


OUTER = weights(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
)
QKV = {f"attn_{part}": f"{part}_proj" for part in "qkv"}
QKV_AND_OUT = QKV | {"attn_output": "o_proj"}
ATTENTION = weights(QKV_AND_OUT, "self_attn.")
BIASED_ATTENTION = biased(QKV_AND_OUT, "self_attn.")
HEAD_NORMS = weights({"attn_q_norm": "q_norm", "attn_k_norm": "k_norm"}, "self_attn.")
NORMS = weights({"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"})
# Some architectures call the norm before the MLP as transformers does.
LATER_NORMS = weights(
    {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
)
MLP = weights(mlp("mlp"))
BIASED_MLP = biased(mlp("mlp"))
EXPERTS = weights({"ffn_gate_inp": "mlp.gate"}) | experts("mlp.experts")


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layer: Names  # Of the tensors within a layer.
    # From the header and the common settings, to those that it adds or replaces.
    configure: Callable[[Header, Json], Json] = lambda header, common: {}
    steps: tuple[Callable[[Tensors, Json], None], ...] = ()  # See `layouts`.
    outer: Names = field(default_factory=OUTER.copy)
    mtp: Names = field(default_factory=dict)  # Whole names, in which `{}` is the layer's number.
    settings: Mapping[str, str] = field(default_factory=dict)  # Its own, which only need renaming.
    plain_rope: bool = True  # RoPE takes all of a head, of the one size that the file states.
    gated_queries: bool = False  # The map to queries also gives as many gates.


# A family refuses those that it does not implement.
_SETTINGS = {
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.clamp_kqv": "clip_qkv",
    "attention.causal": "is_causal",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
}
# Families would overlook these, so only an architecture that lists one may have it.
_RARE = (
    "attention.scale",
    "attention.temperature_scale",
    "embedding_scale",
    "residual_scale",
    "logit_scale",
    "swiglu_clamp_exp",
)
# Any other scaling setting keeps its name, for the config's reader to take or refuse.
_ROPE = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def read_common(header: Header, architecture: Architecture) -> Json:
    for key in _RARE:
        if header.get(key) is not None and key not in architecture.settings:
            raise ValueError(f"{header.prefix}.{key} is not supported")
    heads, head_dim = header.count("attention.head_count"), header.head_dim
    size = header.get("rope.dimension_count", head_dim)
    if architecture.plain_rope and size != head_dim:
        raise ValueError(f"rope.dimension_count = {size!r:.20} is not the head size, {head_dim}")
    if header.get("attention.layer_norm_epsilon") is None:
        header.require("attention.layer_norm_rms_epsilon")
    config = header.renamed({**_SETTINGS, **architecture.settings}) | {
        "model_type": architecture.model_type,
        "vocab_size": header.tensor("token_embd.weight").shape[0],
        "hidden_size": header.count("embedding_length"),
        "intermediate_size": header.count("feed_forward_length", header.count("embedding_length")),
        "num_hidden_layers": header.layers,
        "num_nextn_predict_layers": header.mtp_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": header.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": header.count("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": header.has(*biases(QKV_AND_OUT), "attn_qkv.bias"),
        "mlp_bias": header.has(*biases(mlp(""))),
        "rope_scaling": _rope_scaling(header),
    }
    if isinstance(config.get("sliding_window_pattern"), list):
        del config["sliding_window_pattern"]
        slides = header.for_each_layer("attention.sliding_window_pattern")
        config["layer_types"] = ["sliding_attention" if s else "full_attention" for s in slides]
    return config


def partial_rope(header: Header) -> Json:
    return {"partial_rotary_factor": header.count("rope.dimension_count") / header.head_dim}


def _rope_scaling(header: Header) -> Json:
    scaling = {_ROPE.get(key, key): value for key, value in header.under("rope.scaling").items()}
    if factor := scaling.pop("factor", None) or header.get("rope.scale_linear"):
        scaling = {"type": "linear", "factor": factor} | scaling
    if scaling.get("type") == "none":
        scaling = {}
    if not (tensor := header.tensors.get("rope_freqs.weight")):
        return scaling
    if tensor.shape != (header.head_dim // 2,):
        raise ValueError(f"tensor {tensor.name} has shape {list(tensor.shape)}")
    divisors = tensor.read().astype(np.float32)
    # The converter stops a proportional RoPE's last frequencies with enormous divisors.
    if 0 < (turning := np.sum(divisors == 1)) < len(divisors) and all(divisors[turning:] > 1e20):
        share = min((int(turning) + 0.5) / len(divisors), 1)  # The family rounds it down.
        return scaling | {"type": "proportional", "partial_rotary_factor": share}
    return scaling | {"divisors": divisors.tolist()}
