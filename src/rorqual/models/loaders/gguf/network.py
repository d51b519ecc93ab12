"""A GGUF file's settings and tensors, under the names and in the order of transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import Tensor
from rorqual.models.loaders.tensors import derived

_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.clamp_kqv": "clip_qkv",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_used_count": "num_experts_per_tok",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Any other scaling setting keeps its name, for the config's reader to take or refuse.
_ROPE = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_GRANITE_ONLY = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")

# Within a layer. The braces take "weight" or "bias".
_ATTENTION = {
    "attn_norm": "input_layernorm.{}",
    "attn_q": "self_attn.q_proj.{}",
    "attn_k": "self_attn.k_proj.{}",
    "attn_v": "self_attn.v_proj.{}",
    "attn_output": "self_attn.o_proj.{}",
    "ffn_norm": "post_attention_layernorm.{}",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm.{}", "attn_k_norm": "self_attn.k_norm.{}"}
_MLP = {f"ffn_{part}": f"mlp.{part}_proj.{{}}" for part in ("gate", "up", "down")}
_GRANITE_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.router.layer.{}",
    "ffn_gate_up_exps": "block_sparse_moe.input_linear.{}",
    "ffn_down_exps": "block_sparse_moe.output_linear.{}",
}
_QWEN_EXPERTS = {
    "ffn_gate_inp": "mlp.gate.{}",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm.{}",
    "ffn_norm": "pre_feedforward_layernorm.{}",
    "post_ffw_norm": "post_feedforward_layernorm.{}",
}
_QKV = ("attn_q", "attn_k", "attn_v")
_QKV_AND_OUT = (*_QKV, "attn_output")


class _Architecture(NamedTuple):
    model_type: str
    modules: dict[str, str]
    biased: tuple[str, ...] = _QKV_AND_OUT  # The modules that may have a bias.
    interleaved: bool = False  # The converter has reordered the channels of queries and keys.


# By general.architecture. Mistral's files say "llama".
ARCHITECTURES = {
    "llama": _Architecture("llama", _ATTENTION | _MLP, (*_QKV_AND_OUT, *_MLP), interleaved=True),
    "granitemoe": _Architecture("granitemoe", _ATTENTION | _GRANITE_EXPERTS, interleaved=True),
    "qwen2": _Architecture("qwen2", _ATTENTION | _MLP, _QKV),
    "qwen3": _Architecture("qwen3", _ATTENTION | _HEAD_NORMS | _MLP),
    "qwen3moe": _Architecture("qwen3_moe", _ATTENTION | _HEAD_NORMS | _QWEN_EXPERTS),
    "gemma3": _Architecture("gemma3_text", _ATTENTION | _HEAD_NORMS | _MLP | _GEMMA_NORMS),
}
_ROPE_DIVISORS = "rope_freqs.weight"
# Mistral 7B v0.1 and its fine-tunes. Later releases have no window, and another base for RoPE.
_FIRST_MISTRAL = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rope_theta": 10000,
    "max_position_embeddings": 32768,
}
_MISTRAL_WINDOW = 4096


def read_config(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Give the settings as a config, or raise `ValueError`. The family checks the values."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ValueError(
            f"architecture {architecture!r:.60} is not supported; supported are "
            + ", ".join(ARCHITECTURES)
        )
    settings = _under(f"{architecture}.", metadata)
    if missing := _REQUIRED.keys() - settings.keys():
        raise ValueError(f"it lacks the setting {architecture}.{min(missing)}")
    if "token_embd.weight" not in tensors:
        raise ValueError("it lacks tensor token_embd.weight")
    if architecture == "llama" and settings.get("expert_count"):
        raise ValueError("architecture 'llama' with experts (Mixtral) is not supported")

    config = {
        name: settings[key] for key, name in (_REQUIRED | _OPTIONAL).items() if key in settings
    }
    for key in _GRANITE_ONLY:
        if key in settings and architecture != "granitemoe":
            raise ValueError(f"{architecture}.{key} is not supported")
    head_dim = _head_dim(config)
    for key in ("rope.dimension_count", "attention.value_length"):
        if settings.get(key, head_dim) != head_dim:
            raise ValueError(f"{key} = {settings[key]!r:.20} is not the head size, {head_dim}")
    return (
        _implied(architecture, config, head_dim)
        | config
        | {
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": any(re.search(r"\.attn_\w+\.bias", name) for name in tensors),
            "mlp_bias": any(re.search(r"\.ffn_\w+\.bias", name) for name in tensors),
            "rope_scaling": _rope_scaling(settings, tensors.get(_ROPE_DIVISORS), head_dim),
        }
    )


def rename_tensors(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], architecture: str
) -> dict[str, Tensor]:
    """Give tensors transformers' names. Raise `ValueError` for any that would go unused."""
    renamed, layers = {}, config["num_hidden_layers"]
    layout = ARCHITECTURES[architecture]
    parts = layout.modules
    for name, tensor in _with_experts_joined(tensors).items():
        if config["model_type"] == "gemma3_text" and name.endswith("norm.weight"):
            # The file's gains include the 1 that the family adds.
            tensor = derived(tensor, tensor.shape, lambda gain: gain.astype(np.float64) - 1)
        match name.split("."):
            case [end, "weight"] if end in _ENDS:
                renamed[f"{_ENDS[end]}.weight"] = tensor
            case ["blk", layer, part, "weight" | "bias" as role] if (
                part in parts
                and (role == "weight" or part in layout.biased)
                and re.fullmatch("0|[1-9][0-9]{0,8}", layer)
                and int(layer) < layers
            ):
                if part in ("attn_q", "attn_k") and layout.interleaved:
                    tensor = _with_halves_apart(tensor, _head_dim(config))
                renamed[f"model.layers.{layer}.{parts[part].format(role)}"] = tensor
            case _ if name != _ROPE_DIVISORS:
                raise ValueError(f"tensor {name!r:.80} has no place in this model")
    return renamed


def _is_first_mistral(config: Mapping[str, Any]) -> bool:
    """Say whether this is Mistral 7B v0.1, whose window the converter leaves out."""
    return all(config.get(name) == value for name, value in _FIRST_MISTRAL.items())


def _implied(architecture: str, config: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    """Give the family, and the settings that llama.cpp knows by the architecture alone."""
    implied: dict[str, Any] = {"model_type": ARCHITECTURES[architecture].model_type}
    match architecture:
        case "llama" if config.get("sliding_window"):
            implied["model_type"] = "mistral"
        case "llama" if _is_first_mistral(config):
            implied |= {"model_type": "mistral", "sliding_window": _MISTRAL_WINDOW}
        case "qwen2" | "qwen3" | "qwen3moe" if "sliding_window" in config:
            raise ValueError("attention.sliding_window is not supported: it names no layers")
        case "qwen3moe":
            implied["norm_topk_prob"] = True
        case "gemma3":
            is_27b = config["num_hidden_layers"] == 62
            width = config["hidden_size"] // config["num_attention_heads"] if is_27b else head_dim
            implied["query_pre_attn_scalar"] = width
            if "sliding_window" not in config:
                implied["sliding_window_pattern"] = 1
    return implied | {"head_dim": head_dim, "num_key_value_heads": None}


def _under(prefix: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}


def _head_dim(config: Mapping[str, Any]) -> int:
    for name in ("head_dim", "hidden_size", "num_attention_heads", "num_hidden_layers"):
        if type(value := config.get(name, 1)) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {value!r:.40}")
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope_scaling(
    settings: Mapping[str, Any], divisors: Tensor | None, head_dim: int
) -> dict[str, Any]:
    scaling = {_ROPE.get(k, k): v for k, v in _under("rope.scaling.", settings).items()}
    if factor := scaling.pop("factor", None) or settings.get("rope.scale_linear"):
        scaling = {"type": "linear", "factor": factor} | scaling
    if scaling.get("type") == "none":
        scaling = {}
    if divisors:
        if divisors.shape != (head_dim // 2,):
            raise ValueError(f"tensor {divisors.name} has shape {list(divisors.shape)}")
        scaling["divisors"] = divisors.read().astype(np.float32).tolist()
    return scaling


def _with_halves_apart(tensor: Tensor, head_dim: int) -> Tensor:
    """Reorder RoPE's pairs of channels from side by side, as in GGUF, to half a head apart."""

    def read() -> NDArray[Any]:
        rows = tensor.read()
        return (
            rows.reshape(len(rows) // head_dim, -1, 2, rows[0].size)
            .swapaxes(1, 2)
            .reshape(rows.shape)
        )

    return replace(tensor, read=read)


def _with_experts_joined(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def join(gate: Tensor, up: Tensor) -> Tensor:
        if (gate.shape, gate.dtype) != (up.shape, up.dtype) or len(up.shape) < 2:
            raise ValueError(f"tensors {gate.name} and {up.name} must agree in type and shape")
        *experts, outputs, inputs = gate.shape
        items = gate.item, up.item
        return replace(
            gate,
            shape=(*experts, 2 * outputs, inputs),
            read=lambda: np.concatenate([gate.read(), up.read()], axis=-2),
            item=items[0] and (lambda index: join(*(item(index) for item in items if item))),
        )

    joined = dict(tensors)
    for name in tensors:
        if ".ffn_gate_exps." in name and (up := name.replace("gate", "up")) in joined:
            joined[name.replace("gate", "gate_up")] = join(joined.pop(name), joined.pop(up))
    return joined
