"""DeepSeek-V3 and the GLMs, which share its mixture of experts. GLM-4.7-Flash says "deepseek2"."""

from itertools import takewhile
from operator import not_

from rorqual.models.loaders.gguf.architectures.common import (
    ATTENTION,
    EXPERTS,
    HEAD_NORMS,
    LATER_NORMS,
    MLP,
    NORMS,
    QKV,
    Architecture,
    Names,
    biases,
    mlp,
    partial_rope,
    weights,
)
from rorqual.models.loaders.gguf.header import Header, Json

_SIGMOID = 2  # As an expert_gating_func.
_FEED_FORWARD = (
    MLP
    | EXPERTS
    | weights(mlp("mlp.shared_experts", "_shexp"))
    | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
)
_MLA = {
    "attn_q": "q_proj",
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_kv_b": "kv_b_proj",  # Older files have it in place of the next two.
    "attn_k_b": "k_b_proj",
    "attn_v_b": "v_b_proj",
    "attn_output": "o_proj",
}
_MTP = {
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
}


def sigmoid_routing(header: Header) -> Json:
    """Read how experts are chosen. Some files name no function, but a bias implies the sigmoid."""
    is_biased = header.has("exp_probs_b.bias") or not header.has("ffn_gate_inp.weight")
    if header.get("expert_gating_func", is_biased and _SIGMOID) != _SIGMOID:
        raise ValueError("experts without sigmoid routing, as in DeepSeek-V2, are not supported")
    return {
        "n_group": header.get("expert_group_count") or 1,
        "topk_group": header.get("expert_group_used_count") or 1,
        "norm_topk_prob": header.get("expert_weights_norm", False),
        "routed_scaling_factor": header.get("expert_weights_scale") or 1.0,
    }


def dense_layers(header: Header) -> int:
    """Count the layers before the first with experts. Some files misstate it."""
    return len(list(takewhile(not_, header.layers_with("ffn_gate_inp.weight"))))


def _mixture(header: Header) -> Json:
    return sigmoid_routing(header) | {
        "first_k_dense_replace": dense_layers(header),
        "n_shared_experts": header.get("expert_shared_count", 0),
    }


def _deepseek(header: Header, common: Json) -> Json:
    rope, rotary = dict(common["rope_scaling"]), header.count("rope.dimension_count")
    if rope.pop("yarn_log_multiplier", None):  # It is a tenth of the setting, in float32.
        weight = round(10 * header.number("rope.scaling.yarn_log_multiplier"), 6)
        rope |= {"mscale": weight, "mscale_all_dim": weight}
    key, value = (
        header.count(f"attention.{part}_length_mla", header.get(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    config = _mixture(header) | {
        "num_key_value_heads": None,
        "head_dim": rotary,
        "q_lora_rank": header.get("attention.q_lora_rank") or None,
        "kv_lora_rank": header.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rotary,
        "qk_rope_head_dim": rotary,
        "v_head_dim": value,
        "rope_scaling": rope,
    }
    is_v3 = (header.layers, header.get("expert_count")) == (61, 256)
    if is_v3 and header.get("expert_group_count") is None:  # The first files left the groups out.
        config |= {"n_group": 8, "topk_group": 4}
    return config


def _glm4_moe(header: Header, common: Json) -> Json:
    if header.get("rope.dimension_sections"):
        raise ValueError("rope.dimension_sections (GLM-4.5V) is not supported")
    norms = {"use_qk_norm": header.has("attn_q_norm.weight")}
    return _mixture(header) | partial_rope(header) | norms


def _mtp(layer: Names) -> Names:
    return {ours: f"model.layers.{{}}.{theirs}" for ours, theirs in (layer | weights(_MTP)).items()}


_DEEPSEEK = NORMS | weights(_MLA, "self_attn.") | _FEED_FORWARD
DEEPSEEK = Architecture("deepseek_v3", _DEEPSEEK, _deepseek, mtp=_mtp(_DEEPSEEK), plain_rope=False)
_GLM = LATER_NORMS | ATTENTION | biases(QKV, "self_attn.") | HEAD_NORMS | _FEED_FORWARD
GLM4_MOE = Architecture("glm4_moe", _GLM, _glm4_moe, mtp=_mtp(_GLM), plain_rope=False)
