"""The files of Ollama's own converter, put in the terms of llama.cpp's, whose files stay as is."""

import re
from collections.abc import Mapping
from typing import Any

from rorqual.backends.ops import Tensor
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import Tensors

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}
_SETTINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ssm_dt": "ssm_dt.bias",
    "ffn_latent_in.weight": "ffn_latent_down.weight",
    "ffn_latent_out.weight": "ffn_latent_up.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
_GPT_OSS_TENSORS = {"ffn_norm.weight": "post_attention_norm.weight"}
# It keeps towers and MTP heads in the model's file, in layouts of its own.
_UNREAD = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")


def translated(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[Json, Tensors]:
    """Give a file's metadata and tensors. Raise `ValueError` for bad settings."""
    theirs = metadata.get("general.architecture")
    if not isinstance(theirs, str):
        return dict(metadata), dict(tensors)
    names, renamed = _TENSORS | (_GPT_OSS_TENSORS if theirs == "gptoss" else {}), {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(blk\.\d+\.)(.+)", name):
            renamed[found[1] + names.get(found[2], found[2])] = tensor
        elif not name.startswith(_UNREAD):
            renamed[name] = tensor
    ours = _ARCHITECTURES.get(theirs, theirs)
    if theirs == "qwen35moe" and "blk.0.ssm_ba.weight" in renamed:
        ours = "qwen3next"  # Whose value heads are not reordered.
    settings = _settings(Header(metadata, renamed, theirs))
    rest = {key: value for key, value in metadata.items() if not key.startswith(f"{theirs}.")}
    if theirs == "gemma3" and (table := renamed.get("token_embd.weight")):
        # The tokenizer also lists the token of images, which has no row.
        for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "scores", "token_type")):
            if isinstance(rest.get(key), list):
                rest[key] = rest[key][: table.shape[0]]
    own = {f"{ours}.{key}": value for key, value in settings.items()}
    return rest | own | {"general.architecture": ours}, renamed


def _settings(header: Header) -> Json:
    """Give the network's settings, with those that the converter omits or misstates put right."""
    start = f"{header.prefix}."
    stated = {k.removeprefix(start): v for k, v in header.metadata.items() if k.startswith(start)}
    settings = {_SETTINGS.get(key, key): value for key, value in stated.items()}
    if settings.get("rope.scaling.type") in ("", "default"):  # The others are then zeros.
        settings["rope.scaling.type"] = "none"

    def rows(setting: str, name: str) -> Json:
        found = (each for key, each in header.tensors.items() if key.endswith(f".{name}.weight"))
        return {setting: tensor.shape[-2:][0]} if (tensor := next(found, None)) else {}

    match header.prefix:
        case "gemma3" if "vision.block_count" in stated or "rope.global.freq_base" in stated:
            settings.pop("final_logit_softcapping", None)  # A default that was meant for Gemma 2.
            settings.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
            if "vision.block_count" in stated:  # All the sizes with a tower have this scaling.
                settings.setdefault("rope.scaling.factor", 8.0)
        case "gptoss":
            settings.setdefault("rope.scaling.type", "yarn")
            settings |= rows("expert_feed_forward_length", "ffn_gate_exps")
        case "glm4moelite":
            size = header.count("attention.key_length")
            settings |= {f"attention.{part}_length_mla": size for part in ("key", "value")}
        case "lfm2":
            settings |= rows("feed_forward_length", "ffn_gate")
        case "nemotron_h_moe":
            settings |= rows("moe_latent_size", "ffn_latent_down")
    return settings
