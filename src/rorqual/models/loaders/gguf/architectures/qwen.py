"""The Qwens, from Qwen2 to those with gated delta nets."""

from dataclasses import replace

from rorqual.models.loaders.gguf.architectures.common import (
    ATTENTION,
    BIASED_ATTENTION,
    EXPERTS,
    HEAD_NORMS,
    LATER_NORMS,
    MLP,
    NORMS,
    OUTER,
    QKV,
    Architecture,
    Names,
    biases,
    mlp,
    partial_rope,
    weights,
)
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import Tensors, gains_without_one, split
from rorqual.models.loaders.tensors import grouped_rows, joined_rows, widened

_DELTA_NET = weights(
    {
        "attn_qkv": "in_proj_qkv",
        "attn_gate": "in_proj_z",
        "ssm_beta": "in_proj_b",
        "ssm_alpha": "in_proj_a",
        "ssm_conv1d": "conv1d",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    },
    "linear_attn.",
) | {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_MIXERS = BIASED_ATTENTION | HEAD_NORMS | _DELTA_NET
_MIXTURE = EXPERTS | weights(
    mlp("mlp.shared_expert", "_shexp") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
)
_MTP = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_SETTINGS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "expert_count": "num_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


def _without_window(header: Header, common: Json) -> Json:
    if "sliding_window" in common:
        raise ValueError("attention.sliding_window is not supported: it names no layers")
    return {}


def _qwen3_moe(header: Header, common: Json) -> Json:
    return _without_window(header, common) | _routing(header, common)


def _routing(header: Header, common: Json) -> Json:
    routes = header.layers_with("ffn_gate_inp.weight")
    dense = [index for index, each in enumerate(routes) if not each] if any(routes) else []
    return {"norm_topk_prob": common.get("norm_topk_prob", True), "mlp_only_layers": dense}


def _qwen3_next(header: Header, common: Json) -> Json:
    heads, recurs = header.count("ssm.time_step_rank"), header.layers_with("ssm_a")
    return (
        partial_rope(header)
        | _routing(header, common)
        | {
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
            "linear_num_key_heads": header.count("ssm.group_count"),
            "linear_key_head_dim": header.count("ssm.state_size"),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": header.count("ssm.inner_size") // heads,
        }
    )


def _qwen35(header: Header, common: Json) -> Json:
    rope = common["rope_scaling"]
    if isinstance(sections := header.get("rope.dimension_sections"), list):
        rope = rope | {"mrope_section": sections[:3]}
    return _qwen3_next(header, common) | {"rope_scaling": rope, "tiled_value_heads": True}


def _qwen4_exp(header: Header, common: Json) -> Json:
    config = _qwen35(header, common) | {
        "output_gate_type": "sigmoid",
        "hc_count": header.count("hyper_connection.count"),
        "hc_lowrank": header.count("hyper_connection.low_rank"),
        "indexer_compress_ratio": header.count("attention.compress_ratios"),
    }
    match header.get("ple.layers"):
        case None:
            return config
        case [int(layer)]:
            table, sizes = header.tensor("per_layer_token_embd.weight"), "ple.head_vocab_sizes"
            heads = header.count("ple.heads_per_ngram") * (header.count("ple.ngram_size") - 1)
            return config | {
                "ple_layer_ids": [layer + 1],
                "ple_embed_dim": heads * table.shape[-1],
                "ngram_heads_vocab_sizes": header.require(sizes),
                "layer_multipliers": header.require("ple.layer_multipliers"),
                "make_ngram_vocab_size_divisible_by": table.shape[0],
            }
    raise ValueError("ple.layers must name one layer")


def _split_projections(tensors: Tensors, config: Json) -> None:
    """Split the maps of a delta net that some files fuse."""
    heads: int = config["linear_num_value_heads"]
    key_heads = config["linear_num_key_heads"]
    values = heads * config["linear_value_head_dim"]
    qkv = 2 * key_heads * config["linear_key_head_dim"] + values
    split(tensors, "attn_qkv_gate.weight", {"attn_qkv.weight": qkv, "attn_gate.weight": values})
    gates = ("ssm_beta.weight", "ssm_alpha.weight")
    split(tensors, "ssm_beta_alpha.weight", dict.fromkeys(gates, heads))
    by_key_head = tensors.get("ssm_ba.weight")
    if by_key_head and by_key_head.shape[0] == 2 * heads and "ssm_in.weight" not in tensors:
        parts = grouped_rows(tensors.pop("ssm_ba.weight"), key_heads, [heads // key_heads] * 2)
        tensors.update(zip(gates, parts, strict=True))
    if len({tensors[name].dtype for name in gates if name in tensors}) > 1:
        # They are one map, of too few rows for each to have its own type.
        tensors.update({name: widened(tensors[name]) for name in gates})


def _restore_streams(tensors: Tensors, config: Json) -> None:
    """Split the hyper-connections' fused maps, and fuse the indexer's."""
    for hc in ("hc_attn", "hc_ffn"):
        sizes = {
            f"{hc}_down.weight": config["hc_lowrank"],
            f"{hc}_inject.weight": config["hc_count"],
        }
        split(tensors, f"{hc}_down_inject.weight", sizes)
    if {"indexer.q_proj.weight", "indexer.k_proj.weight"} <= tensors.keys():
        parts = (tensors.pop(f"indexer.{side}_proj.weight") for side in "qk")
        tensors["indexer.qk_proj.weight"] = joined_rows(*parts)


def _stream_mixer(ours: str, theirs: str) -> Names:
    names = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    return weights({f"{ours}_{part}": name for part, name in names.items()}, f"{theirs}.")


def _hybrid(model_type: str, layer: Names) -> Architecture:
    return Architecture(
        model_type,
        layer,
        _qwen35,
        (gains_without_one, _split_projections),
        mtp={ours: f"mtp.layers.0.{theirs}" for ours, theirs in layer.items()}
        | weights(_MTP, "mtp."),
        settings=_SETTINGS,
        plain_rope=False,
        gated_queries=True,
    )


QWEN2 = Architecture("qwen2", NORMS | ATTENTION | biases(QKV, "self_attn.") | MLP, _without_window)
QWEN3 = Architecture("qwen3", NORMS | BIASED_ATTENTION | HEAD_NORMS | MLP, _without_window)
QWEN3_MOE = Architecture("qwen3_moe", QWEN3.layer | EXPERTS, _qwen3_moe)
QWEN35 = _hybrid("qwen3_5_text", LATER_NORMS | _MIXERS | MLP)
QWEN35_MOE = _hybrid("qwen3_5_moe_text", LATER_NORMS | _MIXERS | _MIXTURE)
# The first files kept the checkpoint's fused maps.
_FUSED = weights({"ssm_in": "in_proj_qkvz", "ssm_ba": "in_proj_ba"}, "linear_attn.")
QWEN3_NEXT = replace(_hybrid("qwen3_next", QWEN35_MOE.layer | MLP | _FUSED), configure=_qwen3_next)
QWEN4_EXP = replace(
    QWEN35_MOE,
    model_type="qwen4_exp_text",
    layer=_MIXERS
    | _MIXTURE
    | _stream_mixer("hc_attn", "attn_hyper_connection")
    | _stream_mixer("hc_ffn", "mlp_hyper_connection")
    | weights(
        {
            "hc_attn_inject": "attn_hyper_connection.block_inject_weight",
            "hc_ffn_inject": "mlp_hyper_connection.block_inject_weight",
            "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
            "indexer.q_norm": "self_attn.indexer.q_layernorm",
            "indexer.k_norm": "self_attn.indexer.k_layernorm",
            "ple_key": "ple.key_proj",
            "ple_value": "ple.value_proj",
            "ple_conv1d": "ple.conv1d",
        }
        | {f"ple_norm_{side}": f"ple.norm_{side}" for side in ("key", "query", "conv")}
    ),
    configure=_qwen4_exp,
    steps=(*QWEN35_MOE.steps, _restore_streams),
    outer=OUTER
    | _stream_mixer("output_hc", "model.hyper_connection_mixer")
    | {
        "per_layer_token_embd.weight": "model.ngram_embedding.weight",
        "per_layer_token_embd.scale": "model.ngram_embedding.weight_scale",
    },
    mtp={},
    settings=_SETTINGS
    | {
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.eos_token_id": "eos_token_id",
    },
)
