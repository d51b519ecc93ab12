"""Writes GGUF files with the format's own package, as llama.cpp's converter lays them out."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.converting import text_tensors

# Where each type keeps its float16 scales, and about how large a weight is for a scale of 1.
SCALES = {
    "Q8_0": ([0], 74),
    "Q5_0": ([0], 9),
    "Q4_0": ([0], 4.6),
    "IQ4_NL": ([0], 68),
    "Q4_K": ([0, 2], 300),
    "Q5_K": ([0, 2], 600),
    "Q6_K": ([208], 1400),
}


def random_blocks(kind, shape, seed=0, size=1.0):
    """Any bits at all, but for scales that give weights of about this size."""
    random = np.random.default_rng(seed)
    weights, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, block_bytes), np.uint8)
    offsets, spread = SCALES[kind]
    scales = random.normal(0, size / spread, (len(blocks), 1))
    for offset, factor in zip(offsets, (1, 8 if kind == "Q4_K" else 16), strict=False):
        blocks[:, offset : offset + 2] = (factor * scales).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def tokenizer_settings(folder, pre="gpt-2"):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "config.json").read_text())
    added = {each["id"]: each for each in tokenizer["added_tokens"]}
    tokens = {id_: token for token, id_ in tokenizer["model"]["vocab"].items()}
    tokens |= {id_: each["content"] for id_, each in added.items()}
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [tokens[i] for i in range(len(tokens))],
        "token_type": [1 if i not in added else 4 - added[i]["special"] for i in sorted(tokens)],
        "eos_token_id": config.get("text_config", config)["eos_token_id"],
    } | ({"merges": merges} if merges else {})


def text_settings(folder):
    tokenizer = {f"tokenizer.ggml.{k}": value for k, value in tokenizer_settings(folder).items()}
    return tokenizer | {"tokenizer.chat_template": (folder / "chat_template.jinja").read_text()}


def describe(folder):
    """The settings and float32 tensors of a checkpoint that `write_tiny` made, experts fused."""
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"]
    kind = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}.get(
        family, family
    )
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    model = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads["q"],
        "attention.head_count_kv": heads["k"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        "attention.key_length": config.get("head_dim"),
        "attention.sliding_window": config.get("sliding_window"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_count": config.get("num_local_experts") or config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "attention.scale": config.get("attention_multiplier"),
        "embedding_scale": config.get("embedding_multiplier"),
        "residual_scale": config.get("residual_multiplier"),
        "logit_scale": config.get("logits_scaling"),
    }
    settings = {
        "general.architecture": kind,
        **{f"{kind}.{key}": value for key, value in model.items() if value is not None},
        **text_settings(folder),
    }

    return settings, text_tensors(folder, settings)


def write(path, settings, tensors, **options):
    """A tensor is a float32 array, or (type, bytes)."""
    writer = gguf.GGUFWriter(path, settings["general.architecture"], **options)
    for key, value in settings.items():
        if key != "general.architecture":
            is_long = isinstance(value, list) and type(value[0]) is int and max(value) >= 2**31
            items = gguf.GGUFValueType.UINT64 if is_long else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else ("F32", tensor)
        writer.add_tensor(name, data, raw_dtype=43 if kind == "F8_E4M3" else Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
