"""The Granites, Nemotron-H and the LFMs, most of whose layers are Mamba-2 or convolutions."""

from dataclasses import replace

from rorqual.models.loaders.gguf.architectures.common import (
    BIASED_ATTENTION,
    BIASED_MLP,
    HEAD_NORMS,
    NORMS,
    OUTER,
    QKV,
    QKV_AND_OUT,
    Architecture,
    Names,
    biased,
    weights,
)
from rorqual.models.loaders.gguf.architectures.deepseek import dense_layers, sigmoid_routing
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import rope_halves_apart


def _mamba(module: str) -> Names:
    maps = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_out": "out_proj"}
    rest = {"ssm_norm.weight": "norm.weight", "ssm_a": "A_log", "ssm_d": "D"}
    rest["ssm_dt.bias"] = "dt_bias"
    return biased(maps, f"{module}.") | {ours: f"{module}.{name}" for ours, name in rest.items()}


def _layer_types(header: Header, otherwise: str, **marks: str) -> list[str]:
    """Give each layer's kind, by the tensor that marks it."""
    kinds = [otherwise] * header.layers
    for kind, mark in marks.items():
        kinds = [kind if has else k for has, k in zip(header.layers_with(mark), kinds, strict=True)]
    return kinds


def _shared_width(header: Header) -> int:
    """Give the width of Granite 4.0's MLP, which its files state apart from the experts'."""
    return header.count("expert_shared_feed_forward_length", header.count("feed_forward_length"))


def _granite(header: Header, common: Json) -> Json:
    has_own = header.get("expert_shared_feed_forward_length")
    return {"intermediate_size": _shared_width(header)} if has_own else {}


def _granite_moe(header: Header, common: Json) -> Json:
    """With a shared MLP, it is a Granite 4.0 without Mamba."""
    return _granite_hybrid(header, common) if header.has("ffn_down_shexp.weight") else {}


def _granite_hybrid(header: Header, common: Json) -> Json:
    hidden = common["hidden_size"]
    return {
        "model_type": "granitemoehybrid",
        "layer_types": _layer_types(header, "full_attention", linear_attention="ssm_a"),
        # The converter uses this setting to say whether there is RoPE.
        "position_embedding_type": "rope" if header.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": header.get("expert_count", 0),
        "shared_intermediate_size": _shared_width(header),
        "mamba_n_heads": header.count("ssm.time_step_rank", 1),
        "mamba_expand": header.count("ssm.inner_size", hidden) // hidden,
        "mamba_conv_bias": header.has("ssm_conv1d.bias"),
        "mamba_proj_bias": header.has("ssm_in.bias"),
    }


def _nemotron_h(header: Header, common: Json) -> Json:
    marks = {"linear_attention": "ssm_a", "full_attention": "attn_output.weight"}
    heads = header.count("ssm.time_step_rank")
    return sigmoid_routing(header) | {
        "layer_types": _layer_types(header, "mlp", **marks, moe="ffn_gate_inp.weight"),
        "layer_norm_epsilon": common["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": header.count("ssm.inner_size") // heads,
        "use_conv_bias": header.has("ssm_conv1d.bias"),
        "use_bias": header.has("ssm_in.bias"),
        "mlp_bias": header.has("ffn_up.bias", "ffn_up_shexp.bias"),
    }


def _lfm2(header: Header, common: Json) -> Json:
    attending = common.get("layer_types") or ["full_attention"] * header.layers
    convolves = header.layers_with("shortconv.conv.weight")
    return {
        "layer_types": ["conv" if c else k for c, k in zip(convolves, attending, strict=True)],
        "norm_eps": common["rms_norm_eps"],
        "conv_L_cache": header.count("shortconv.l_cache"),
        "conv_bias": header.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(header: Header, common: Json) -> Json:
    return _lfm2(header, common) | {
        "num_dense_layers": dense_layers(header),
        "use_expert_bias": header.has("exp_probs_b.bias"),
    }


def _lfm3(header: Header, common: Json) -> Json:
    return _lfm2(header, common) | {
        "rope_parameters": {"full_attention": common["rope_scaling"]},
        "use_attention_gate": header.has("attn_gate.weight"),
    }


GRANITE = Architecture(
    "granite",
    NORMS | BIASED_ATTENTION | BIASED_MLP,
    _granite,
    (rope_halves_apart,),
    settings={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "ssm.group_count": "mamba_n_groups",
        "ssm.state_size": "mamba_d_state",
        "ssm.conv_kernel": "mamba_d_conv",
    },
)
_GRANITE_MAPS = {"gate": "gate_linear", "up": "up_linear", "down": "output_linear"}
GRANITE_MOE = replace(
    GRANITE,
    model_type="granitemoe",
    layer=NORMS
    | BIASED_ATTENTION
    | weights({f"ffn_{k}_shexp": name for k, name in _GRANITE_MAPS.items()}, "shared_mlp.")
    | weights(
        {f"ffn_{part}_exps": name for part, name in _GRANITE_MAPS.items()}
        | {"ffn_gate_up_exps": "input_linear", "ffn_gate_inp": "router.layer"},
        "block_sparse_moe.",
    ),
    configure=_granite_moe,
)
GRANITE_HYBRID = replace(
    GRANITE_MOE,
    layer=GRANITE_MOE.layer
    | _mamba("mamba")
    | weights({f"ffn_{part}": name for part, name in _GRANITE_MAPS.items()}, "shared_mlp."),
    configure=_granite_hybrid,
)

NEMOTRON_H = Architecture(
    "nemotron_h",
    weights({"attn_norm": "norm", "ffn_gate_inp": "mixer.gate"})
    | weights(QKV_AND_OUT, "mixer.")
    | _mamba("mixer")
    | biased(
        {f"ffn_{part}": f"{part}_proj" for part in ("up", "down")}
        | {f"ffn_{part}_shexp": f"shared_experts.{part}_proj" for part in ("up", "down")}
        | {"ffn_latent_down": "fc1_latent_proj", "ffn_latent_up": "fc2_latent_proj"},
        "mixer.",
    )
    | {f"ffn_{part}_exps.weight": f"mixer.experts.{part}_proj" for part in ("up", "down")}
    | {"exp_probs_b.bias": "mixer.gate.e_score_correction_bias"},
    _nemotron_h,
    (rope_halves_apart,),
    outer=OUTER | weights({"token_embd": "model.embeddings", "output_norm": "model.norm_f"}),
    settings={
        "ssm.group_count": "n_groups",
        "ssm.state_size": "ssm_state_size",
        "ssm.conv_kernel": "conv_kernel",
        "expert_shared_count": "n_shared_experts",
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
    },
    plain_rope=False,
)

_LFM_MAPS = {"gate": "w1", "up": "w3", "down": "w2"}
_LFM = (
    weights({"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"})
    | weights({f"ffn_{part}": name for part, name in _LFM_MAPS.items()}, "feed_forward.")
    | biased({f"shortconv.{part}": part for part in ("in_proj", "conv", "out_proj")}, "conv.")
)
LFM2 = Architecture(
    "lfm2",
    _LFM
    | weights(
        QKV | {"attn_output": "out_proj"} | {f"attn_{x}_norm": f"{x}_layernorm" for x in "qk"},
        "self_attn.",
    ),
    _lfm2,
    outer=OUTER
    | weights(dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")),
)
LFM2_MOE = replace(
    LFM2,
    model_type="lfm2_moe",
    layer=LFM2.layer
    | {f"ffn_{part}_exps.weight": f"feed_forward.experts.{w}" for part, w in _LFM_MAPS.items()}
    | {
        "ffn_gate_inp.weight": "feed_forward.gate.weight",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    configure=_lfm2_moe,
    settings={"expert_count": "num_experts", "expert_weights_scale": "routed_scaling_factor"},
)
LFM3 = replace(
    LFM2,
    model_type="lfm3",
    layer=_LFM
    | BIASED_ATTENTION
    | HEAD_NORMS
    | weights(
        {
            "attn_gate": "self_attn.g_proj",
            "post_attention_norm": "post_operator_norm",
            "post_ffw_norm": "post_ffn_norm",
        }
    ),
    configure=_lfm3,
)
