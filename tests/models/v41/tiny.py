"""A tiny DeepSeek-V4.1 with every mode of attention, a pool that excludes, Engram and a drafter."""

from benchmarks.v41_checkpoint import REAL, TEXT, VISION, write
from tests.checkpoints import write_tokenizer

TINY = TEXT | {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 8,
    "max_position_embeddings": 4096,
    "num_attention_heads": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
    "sliding_window": 24,
    "rope_scaling": TEXT["rope_scaling"] | {"original_max_position_embeddings": 256},
    # Window only; full, reuse and full in pairs; then full, reuse, reindex and reuse.
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1, 0, 0],
    "kv_source_layer_ids": [1, 3, 4],
    "index_source_layer_ids": [1, 3, 4, 6],
    "index_n_heads": 19,
    "index_head_dim": 64,
    "index_topk": 12,
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 6,
    "candidate_block_size": 4,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "swiglu_limit": 1.5,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [660, 870],
    "engram_vocab_size": 100,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_compressed_vocab_size": 291,
    "num_nextn_predict_layers": 2,
    "dspark_noise_token_id": 319,
    "dspark_target_layer_ids": [6, 7],
    "dspark_markov_rank": 32,
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 2,
}
TINY_VISION = VISION | {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "patch_size": 4,
    "max_image_tokens": 60,
    "min_pixels": 900,
}
IMAGE_TOKEN = 0
BACKBONE = {"engram_layer_ids": [], "engram_num_embeddings": [], "num_nextn_predict_layers": 0}


def write_v41(folder, *, seed=0, floats=False, vision=None, **changes):
    """`changes` go to the text's config."""
    config = REAL | {"text_config": TINY | changes, "vision_config": vision}
    config["image_token_id"] = IMAGE_TOKEN
    write(folder, config, seed=seed, floats=floats)
    write_tokenizer(folder, config["text_config"]["vocab_size"])
    return folder
