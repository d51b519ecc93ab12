"""Random DeepSeek-V4.1 checkpoints in the official format, from a table of its tensors."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Json = dict[str, Any]

TEXT = {
    "model_type": "deepseek_v41_text",
    "vocab_size": 129280,
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "rms_norm_eps": 1e-20,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "max_position_embeddings": 1048576,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "attention_bias": False,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2304,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16000000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 99092,
    "num_nextn_predict_layers": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}
VISION = {
    "model_type": "deepseek_v41_vision",
    "num_hidden_layers": 32,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 2816,
    "patch_size": 14,
    "rope_theta": 10000,
    "downsample_ratio": 3,
    "max_image_tokens": 1024,
    "min_pixels": 295936,
    "max_wh_ratio": None,
}
REAL = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "image_token_id": 129264,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    },
    "text_config": TEXT,
    "vision_config": VISION,
}
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Weight(NamedTuple):
    name: str
    kind: str  # BF16, F32, or one that has scales beside it: FP8, MXFP4 or ROW_FP8.
    shape: tuple[int, ...]

    def stored(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each tensor in the files."""
        if self.kind in ITEM_BYTES:
            return {self.name: (self.kind, self.shape)}
        rows, inputs = self.shape
        values = ("I8", (rows, inputs // 2)) if self.kind == "MXFP4" else ("F8_E4M3", self.shape)
        scales = (rows // 32 if self.kind == "FP8" else rows, inputs // 32)
        return {self.name: values, self.name.replace(".weight", ".scale"): ("F8_E8M0", scales)}


def weights_of(config: Json) -> Iterator[Weight]:
    text = config["text_config"]
    hidden, size, rank = text["hidden_size"], text["vocab_size"], text["dspark_markov_rank"]
    yield from (Weight(f"{name}.weight", "BF16", (size, hidden)) for name in ("embed", "head"))
    yield Weight("norm.weight", "BF16", (hidden,))
    for layer in range(text["num_hidden_layers"]):
        yield from _within(f"layers.{layer}", _layer(text, text["n_routed_experts"]))
        yield from _within(f"layers.{layer}", _extras(text, layer))
    for block in range(blocks := text["num_nextn_predict_layers"]):
        yield from _within(f"mtp.{block}", _layer(text, text["dspark_n_routed_experts"]))
    if blocks:
        features, last = len(text["dspark_target_layer_ids"]) * hidden, f"mtp.{blocks - 1}"
        yield Weight("mtp.0.main_proj.weight", "FP8", (hidden, features))
        yield Weight("mtp.0.main_norm.weight", "BF16", (hidden,))
        yield Weight(f"{last}.norm.weight", "BF16", (hidden,))
        yield Weight(f"{last}.markov_head.embed.weight", "BF16", (size, rank))
        yield Weight(f"{last}.markov_head.head.weight", "BF16", (size, rank))
        yield Weight(f"{last}.confidence_head.proj.weight", "BF16", (1, hidden + rank))
    if vision := config.get("vision_config"):
        yield from (Weight(name, "BF16", shape) for name, shape in _vision(vision, hidden))


def write(folder: Path, config: Json, *, seed: int = 0, floats: bool = False) -> Path:
    """A shard for each layer. With `floats`, the same values are BF16, but for Engram's tables."""
    shards: dict[str, list[Weight]] = {}
    for weight in weights_of(config):
        top, *rest = weight.name.split(".")
        shard = f"{top}-{rest[0]}" if top in ("layers", "mtp") else "rest"
        shards.setdefault(f"{shard}.safetensors", []).append(weight)
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for file, weights in shards.items():
        tensors = {name: each for w in weights for name, each in _draw(w, seed, floats).items()}
        _write_shard(folder / file, tensors)
        places |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    kept = {name: value for name, value in config.items() if not floats or "quant" not in name}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def _within(prefix: str, weights: Iterator[Weight]) -> Iterator[Weight]:
    return (each._replace(name=f"{prefix}.{each.name}") for each in weights)


def _layer(text: Json, experts: int) -> Iterator[Weight]:
    hidden, inner, streams = text["hidden_size"], text["moe_intermediate_size"], text["hc_mult"]
    heads, dim, rank = text["num_attention_heads"], text["head_dim"], text["q_lora_rank"]
    grouped, mixes = text["o_groups"] * text["o_lora_rank"], streams * (streams + 2)
    for kind in ("attn", "ffn"):
        yield Weight(f"{kind}_norm.weight", "BF16", (hidden,))
        yield Weight(f"hc_{kind}_fn", "F32", (mixes, streams * hidden))
        yield Weight(f"hc_{kind}_base", "F32", (mixes,))
        yield Weight(f"hc_{kind}_scale", "F32", (3,))
    yield Weight("attn.wq_a.weight", "FP8", (rank, hidden))
    yield Weight("attn.q_norm.weight", "BF16", (rank,))
    yield Weight("attn.wq_b.weight", "FP8", (heads * dim, rank))
    yield Weight("attn.wkv.weight", "FP8", (dim, hidden))
    yield Weight("attn.kv_norm.weight", "BF16", (dim,))
    yield Weight("attn.attn_sink", "F32", (heads,))
    yield Weight("attn.wo_a.weight", "FP8", (grouped, heads * dim // text["o_groups"]))
    yield Weight("attn.wo_b.weight", "FP8", (hidden, grouped))
    yield Weight("ffn.gate.weight", "BF16", (experts, hidden))
    yield from (Weight(f"ffn.gate.{name}", "F32", (experts,)) for name in ("bias", "bias_vl"))
    for name, shape in {
        "w1": (inner, hidden),
        "w3": (inner, hidden),
        "w2": (hidden, inner),
    }.items():
        yield Weight(f"ffn.shared_experts.{name}.weight", "FP8", shape)
        yield from (
            Weight(f"ffn.experts.{e}.{name}.weight", "MXFP4", shape) for e in range(experts)
        )


def _extras(text: Json, layer: int) -> Iterator[Weight]:
    hidden, dim, index_dim = text["hidden_size"], text["head_dim"], text["index_head_dim"]
    if layer in text["kv_source_layer_ids"]:
        for name in ("wkv", "wgate")[: text["compress_ratios"][layer]]:
            yield Weight(f"attn.compressor.{name}.weight", "BF16", (dim, hidden))
        yield Weight("attn.compressor.norm.weight", "BF16", (dim,))
        yield Weight("attn.indexer.wk.weight", "BF16", (index_dim, dim))
        yield Weight("attn.indexer.k_norm.weight", "BF16", (index_dim,))
    if layer in text["index_source_layer_ids"]:
        heads = text["index_n_heads"]
        yield Weight("attn.indexer.wq_b.weight", "FP8", (heads * index_dim, text["q_lora_rank"]))
        yield Weight("attn.indexer.weights_proj.weight", "BF16", (heads, hidden))
    if layer in text["engram_layer_ids"]:
        rows = text["engram_num_embeddings"][text["engram_layer_ids"].index(layer)]
        width, streams = text["engram_head_dim"], text["hc_mult"]
        found = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"] * width
        yield Weight("engram.embed.weight", "ROW_FP8", (rows, width))
        yield Weight("engram.wkv.weight", "FP8", ((streams + 1) * hidden, found))
        yield from (Weight(f"engram.{side}_weight", "BF16", (streams, hidden)) for side in "qk")


def _vision(vision: Json, hidden: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    with_bias = {
        "vision.patch_embed.proj": (width, 3 * vision["patch_size"] ** 2),
        "aligner.w1": (hidden, width * vision["downsample_ratio"] ** 2),
        "aligner.w2": (hidden, hidden),
    }
    for block in (f"vision.blocks.{i}" for i in range(vision["num_hidden_layers"])):
        with_bias |= {f"{block}.attn.wqkv": (3 * width, width), f"{block}.attn.wo": (width, width)}
        yield from ((f"{block}.norm{i}.weight", (width,)) for i in (1, 2))
        yield f"{block}.mlp.w1.weight", (2 * inner, width)
        yield f"{block}.mlp.w2.weight", (width, inner)
    for name, shape in with_bias.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]
    yield "vision.norm.weight", (width,)
    yield from ((f"image_{name}", (hidden,)) for name in ("start", "newline", "end"))


def _draw(weight: Weight, seed: int, floats: bool) -> dict[str, tuple[str, np.ndarray]]:
    """Each weight has a generator of its own, so that it is the same in any checkpoint."""
    rng, (name, kind, shape) = np.random.default_rng([seed, *weight.name.encode()]), weight
    is_table = name == "embed.weight" or kind == "ROW_FP8" or name.endswith("_weight")
    spread = 1 if is_table else 1 / math.sqrt(shape[-1])
    if kind in ITEM_BYTES:
        noise = rng.standard_normal(shape, np.float32)
        is_gain = "norm" in name or name.endswith("_scale")
        values = spread * noise if len(shape) == 2 else 0.3 * noise + is_gain
        return {name: (kind, values.astype(ml_dtypes.bfloat16 if kind == "BF16" else np.float32))}

    (values_name, (dtype, stored)), (scales_name, (_, grid)) = weight.stored().items()
    codes = rng.integers(0, 256, stored, np.uint8)
    if kind != "MXFP4":
        codes = codes & 0x9F | 0x20  # From 1/8 to 15/8.
    typical = 3.7 if kind == "MXFP4" else 1.0  # With the scales' own spread.
    scales = (127 + round(math.log2(spread / typical)) + rng.integers(-1, 2, grid)).astype(np.uint8)
    if not floats or kind == "ROW_FP8":
        return {values_name: (dtype, codes), scales_name: ("F8_E8M0", scales)}
    if kind == "MXFP4":
        values = _E2M1[np.stack([codes & 15, codes >> 4], -1).reshape(shape)]
    else:
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    factors = np.exp2(scales - 127.0).repeat(shape[0] // grid[0], 0).repeat(32, 1)
    return {name: ("BF16", (values * factors).astype(ml_dtypes.bfloat16))}


def _write_shard(path: Path, tensors: dict[str, tuple[str, np.ndarray]]) -> None:
    header, end = {}, 0
    for name, (dtype, array) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.writelines(array.tobytes() for _, array in tensors.values())
