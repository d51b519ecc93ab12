"""Models with random weights in the shapes of real ones. They need no download and no disk."""

import json
import math
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rorqual.backends.blocks import BLOCK_TYPES, Array
from rorqual.backends.ops import Dtype, Matrix, Tensor
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.packing import as_torch
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import find, trace
from rorqual.models import load_generator
from rorqual.models.loaders.checkpoint import Checkpoint

Config = dict[str, Any]

_POOL = (1 << 22) + 64  # Weights. Each tensor takes a stretch of them, from a place of its own.
_QWEN = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "rope_theta": 1e6}
_SMALL = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64}
_SMALL_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}


@dataclass(frozen=True)
class Shapes:
    """A real model's config, and the changes that make it cheaper."""

    real: Config
    shallow: Config  # Only a few layers, so that the CPU back end can check it.
    tiny: Config  # For a CPU, on top of `shallow`.


MODELS = {
    "Qwen3-8B": Shapes(
        _QWEN
        | {
            "model_type": "qwen3",
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 36,
            "num_key_value_heads": 8,
        },
        {"num_hidden_layers": 2},
        _SMALL | _SMALL_HEADS | {"num_hidden_layers": 1},
    ),
    "Qwen3-30B-A3B": Shapes(
        _QWEN
        | {
            "model_type": "qwen3_moe",
            "hidden_size": 2048,
            "num_hidden_layers": 48,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
        {"num_hidden_layers": 2},
        _SMALL
        | _SMALL_HEADS
        | {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32},
    ),
    "Qwen3.5-9B": Shapes(
        {
            "model_type": "qwen3_5_text",
            "vocab_size": 248320,
            "hidden_size": 4096,
            "num_hidden_layers": 32,
        },
        {"num_hidden_layers": 2, "full_attention_interval": 2},
        _SMALL
        | _SMALL_HEADS
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    ),
    # A layer of each kind, without Engram, whose tables are files.
    "4 layers of DeepSeek-V4.1": Shapes(
        {
            "model_type": "deepseek_v41",
            "vocab_size": 129280,
            "hidden_size": 5120,
            "num_hidden_layers": 4,
            "num_attention_heads": 64,
            "qk_rope_head_dim": 64,
            "q_lora_rank": 1280,
            "o_lora_rank": 1024,
            "o_groups": 8,
            "sliding_window": 128,
            "compress_rope_theta": 160000,
            "compress_ratios": [0, 2, 1, 1],
            "kv_source_layer_ids": [1, 2],
            "index_source_layer_ids": [1, 2, 3],
            "index_n_heads": 32,
            "index_head_dim": 128,
            "index_topk": 512,
            "candidate_source_layer_id": 2,
            "candidate_topk_blocks": 2048,
            "candidate_block_size": 8,
            "n_routed_experts": 384,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 2304,
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "hc_mult": 4,
            "hc_sinkhorn_iters": 20,
            "hc_eps": 1e-6,
        },
        {"n_routed_experts": 12},
        _SMALL
        | {"num_attention_heads": 2, "head_dim": 64, "qk_rope_head_dim": 16, "o_groups": 2}
        | {"q_lora_rank": 32, "o_lora_rank": 32, "index_n_heads": 2, "index_head_dim": 32}
        | {"index_topk": 256, "candidate_topk_blocks": 48}
        | {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def config_of(name: str, *, shallow: bool, tiny: bool) -> Config:
    shapes = MODELS[name]
    config = shapes.real | {"max_position_embeddings": 131072}
    if shallow or tiny:
        config |= shapes.shallow | {"vocab_size": 32768}
    return config | shapes.tiny if tiny else config


class RandomCheckpoint(Checkpoint):
    """A checkpoint that has whatever tensor a model requires, and a tokenizer of bytes."""

    @classmethod
    def create(cls, name: str, config: Config, folder: Path) -> "RandomCheckpoint":
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
        pieces += [f"w{number}" for number in range(len(pieces), config["vocab_size"] - 1)]
        tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|end|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
        config = config | {"eos_token_id": len(pieces)}
        (folder / "config.json").write_text(json.dumps(config))
        return cls(name, folder, config, {}, lambda name: None)

    def within(self, size: int) -> "RandomCheckpoint":
        """Give the model with as many of its layers, or V4.1's experts, as fit in so many bytes."""
        graph, _ = trace(load_generator(self).forward)
        weights = Weights(Device(torch.device("meta")))
        if sum(map(weights.size, find(Matrix, graph))) <= size:
            return self
        setting = "n_routed_experts" if "n_routed_experts" in self.config else "num_hidden_layers"
        if (count := self.config[setting] * 3 // 4) < 4:
            return self  # The back end refuses it, and says why.
        name = f"{self.name.partition(' with ')[0]} with {setting} {count}"
        return replace(self, name=name, config=self.config | {setting: count}).within(size)

    def save(self) -> None:
        """Write the weights into its folder, for another process. They must all be floats."""
        model, _ = trace(load_generator(self).forward)
        names = {part.name: part for each in find(Matrix, model) for part in each.parts}
        names |= {each.name: each for each in find(Tensor, model)}
        arrays = {name: as_torch(each.read().copy()) for name, each in names.items()}
        save_file(arrays, self.folder / "model.safetensors")

    def tensor(self, name: str, *shape: int) -> Tensor:
        dtype = _dtype_of(name, shape) if self.config["model_type"] == "deepseek_v41" else "BF16"

        def read() -> Array:
            each = BLOCK_TYPES[dtype].weights if dtype in BLOCK_TYPES else 1
            pool, count = _pool(dtype, self.config["hidden_size"] ** -0.5), math.prod(shape) // each
            first = zlib.crc32(name.encode()) % len(pool)
            rounds = [pool[first:], *[pool] * (count // len(pool) + 1)]
            values = pool[first:] if first + count <= len(pool) else np.concatenate(rounds)
            values = values[:count].reshape(*shape[:-1], -1)
            return values + values.dtype.type(1) if "norm" in name else values

        return Tensor(name, shape, dtype, self.folder / "config.json", read)


def _dtype_of(name: str, shape: tuple[int, ...]) -> Dtype:
    """Give the type in which DeepSeek-V4.1 stores a tensor."""
    if ".experts." in name:
        return "MXFP4"
    if ".hc_" in name:
        return "F32"
    is_fp8 = any(part in name for part in (".wq_", ".wo_", "attn.wkv", ".shared_experts."))
    return "FP8" if is_fp8 and len(shape) == 2 else "BF16"


@cache
def _pool(dtype: Dtype, spread: float) -> Array:
    """Draw weights of about this size."""
    noise = np.random.default_rng(0)
    if dtype not in BLOCK_TYPES:
        values = noise.standard_normal(_POOL, np.float32) * np.float32(spread)
        return values.astype(ml_dtypes.bfloat16 if dtype == "BF16" else np.float32)
    blocks = np.empty(_POOL // BLOCK_TYPES[dtype].weights, BLOCK_TYPES[dtype].dtype)
    if dtype == "FP8":  # Its values are from 1/8 to 15/8.
        blocks["values"] = noise.integers(0, 256, blocks["values"].shape, np.uint8) & 0x9F | 0x20
        blocks["scale"] = spread
    else:
        blocks["pairs"] = noise.integers(0, 256, blocks["pairs"].shape, np.uint8)
        blocks["exponent"] = noise.integers(0, 2, len(blocks)) + 125 + round(math.log2(spread))
    return blocks
