"""A GGUF file's settings and tensors, under the names and in the order of transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import Tensor

MODEL_TYPES = {"llama": "llama", "granitemoe": "granitemoe"}  # By general.architecture.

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
    "expert_used_count": "num_experts_per_tok",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Any other scaling setting keeps its name, so that the config's reader refuses it.
_ROPE = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_FEED_FORWARD = {  # By model_type.
    "llama": {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_up_exps": "block_sparse_moe.input_linear",
        "ffn_down_exps": "block_sparse_moe.output_linear",
    },
}
_ROPE_DIVISORS = "rope_freqs.weight"


def read_config(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Raises `ValueError`. The values are checked by the family that reads them."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in MODEL_TYPES:
        raise ValueError(
            f"architecture {architecture!r:.60} is not supported; supported are "
            + ", ".join(MODEL_TYPES)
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
    head_dim = _head_dim(config)
    for key in ("rope.dimension_count", "attention.value_length"):
        if settings.get(key, head_dim) != head_dim:
            raise ValueError(f"{key} = {settings[key]!r:.20} is not the head size, {head_dim}")
    return config | {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(re.search(r"\.attn_\w+\.bias", name) for name in tensors),
        "mlp_bias": any(re.search(r"\.ffn_\w+\.bias", name) for name in tensors),
        "rope_scaling": _rope_scaling(settings, tensors.get(_ROPE_DIVISORS), head_dim),
    }


def rename_tensors(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Raises `ValueError` for any that would go unused: the model would be another one."""
    renamed, layers = {}, config["num_hidden_layers"]
    parts = _IN_LAYERS | _FEED_FORWARD[config["model_type"]]
    for name, tensor in _with_experts_joined(tensors).items():
        match name.split("."):
            case [end, "weight"] if end in _ENDS:
                renamed[f"{_ENDS[end]}.weight"] = tensor
            case ["blk", layer, part, "weight" | "bias" as role] if (
                part in parts
                and (role == "weight" or parts[part].endswith("_proj"))
                and re.fullmatch("0|[1-9][0-9]{0,8}", layer)
                and int(layer) < layers
            ):
                if part in ("attn_q", "attn_k"):
                    tensor = _with_halves_apart(tensor, _head_dim(config))
                renamed[f"model.layers.{layer}.{parts[part]}.{role}"] = tensor
            case _ if name != _ROPE_DIVISORS:
                raise ValueError(f"tensor {name!r:.80} has no place in this model")
    return renamed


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
    """GGUF puts the two channels that turn together side by side; we put them half a head apart."""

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
        if (gate.shape, gate.dtype, 3) != (up.shape, up.dtype, len(up.shape)):
            raise ValueError(f"tensors {gate.name} and {up.name} must agree in type and shape")
        experts, outputs, inputs = gate.shape
        return replace(
            gate,
            shape=(experts, 2 * outputs, inputs),
            read=lambda: np.concatenate([gate.read(), up.read()], axis=1),
        )

    joined = dict(tensors)
    for name in tensors:
        if ".ffn_gate_exps." in name and (up := name.replace("gate", "up")) in joined:
            joined[name.replace("gate", "gate_up")] = join(joined.pop(name), joined.pop(up))
    return joined
