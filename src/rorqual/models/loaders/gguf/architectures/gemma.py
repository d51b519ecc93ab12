"""Gemma 3 and 4."""

from rorqual.models.loaders.gguf.architectures.common import (
    BIASED_ATTENTION,
    HEAD_NORMS,
    LATER_NORMS,
    MLP,
    OUTER,
    Architecture,
    experts,
    weights,
)
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import gains_without_one

_LAYER = (
    LATER_NORMS
    | BIASED_ATTENTION
    | HEAD_NORMS
    | MLP
    | weights(
        {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    )
)


def _gemma3(header: Header, common: Json) -> Json:
    """A file does not hold the scale of attention, which only the 27B model has otherwise."""
    is_27b = header.layers == 62
    width = common["hidden_size"] // common["num_attention_heads"] if is_27b else header.head_dim
    windows = {} if "sliding_window" in common else {"sliding_window_pattern": 1}
    return {"query_pre_attn_scalar": width} | windows


def _gemma4(header: Header, common: Json) -> Json:
    slides = header.for_each_layer("attention.sliding_window_pattern")
    sizes = {True: header.count("attention.key_length_swa"), False: header.head_dim}
    kv_heads = header.for_each_layer("attention.head_count_kv")
    keys, values = header.layers_with("attn_k.weight"), header.layers_with("attn_v.weight")
    return {
        "per_layer_config": {
            str(index): {"head_dim": sizes[bool(windowed)], "num_key_value_heads": count}
            for index, (windowed, count) in enumerate(zip(slides, kv_heads, strict=True))
        },
        "rope_parameters": {"full_attention": common["rope_scaling"]},
        "attention_k_eq_v": keys != values,
        "use_double_wide_mlp": len(set(header.for_each_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "enable_moe_block": header.has("ffn_gate_inp.weight"),
    }


GEMMA3 = Architecture("gemma3_text", _LAYER, _gemma3, (gains_without_one,))
GEMMA4 = Architecture(
    "gemma4_text",
    _LAYER
    | experts("experts")
    | weights(
        {
            "ffn_gate_inp": "router.proj",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
        }
    )
    | {
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
    },
    _gemma4,
    outer=OUTER
    | weights(
        {
            "per_layer_token_embd": "embed_tokens_per_layer",
            "per_layer_model_proj": "per_layer_model_projection",
            "per_layer_proj_norm": "per_layer_projection_norm",
        },
        "model.",
    ),
    settings={
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
    },
)
