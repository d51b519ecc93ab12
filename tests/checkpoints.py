"""Tiny random checkpoints, written by transformers, and the names of the real models."""

import copy
import math

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

SHARED = {
    "vocab_size": 320,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = 40
DENSE = SHARED | {"intermediate_size": 192}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = {
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "num_experts": 8,
    "num_experts_per_tok": 3,
}
DENSE_GRANITE = SHARED | {
    "intermediate_size": 64,
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
GRANITE = DENSE_GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3}
GEMMA4 = DENSE | {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
}
MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
}
SIGMOID_EXPERTS = {
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.8,
}
LFM = DENSE | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "llama": DENSE,
    "smollm3": DENSE | {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "granite": DENSE_GRANITE,
    "granitemoe": GRANITE,
    "granitemoehybrid": GRANITE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 96,
        "mamba_expand": 1,
        "mamba_n_heads": 4,
        "mamba_d_state": 32,
        "mamba_chunk_size": 32,
    },
    "mistral": DENSE | {"sliding_window": WINDOW},
    "ministral3": DENSE | {"head_dim": 32, "rope_parameters": MINISTRAL_ROPE},
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 64},
    "qwen3_moe": DENSE
    | {
        "moe_intermediate_size": 64,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
    "qwen3_next": DENSE | DELTA_NET | QWEN_EXPERTS,
    "qwen3_5_text": DENSE | DELTA_NET,
    "qwen3_5_moe_text": SHARED | DELTA_NET | QWEN_EXPERTS,
    "qwen4_exp_text": SHARED
    | DELTA_NET
    | QWEN_EXPERTS
    | {
        "output_gate_type": "sigmoid",
        "hc_count": 2,
        "hc_lowrank": 32,
        "indexer_n_heads": 6,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 40,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [1],
        "ple_embed_dim": 64,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 3,
    },
    "gemma3_text": DENSE
    | {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
    },
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "intermediate_size": 96,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4_unified_text": GEMMA4
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "glm4_moe": DENSE
    | SIGMOID_EXPERTS
    | {"head_dim": 64, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": DENSE | MLA | SIGMOID_EXPERTS | {"v_head_dim": 64},
    "nemotron_h": DENSE
    | SIGMOID_EXPERTS
    | {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*EM",
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 32,
        "chunk_size": 32,
        "moe_shared_expert_intermediate_size": 96,
    },
    "lfm2": LFM | {"block_multiple_of": 96},
    "lfm2_moe": LFM
    | {
        "num_dense_layers": 1,
        "moe_intermediate_size": 64,
        "num_experts": 8,
        "num_experts_per_tok": 3,
    },
    "lfm3": LFM
    | {
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "head_dim": 32,
        "sliding_window": WINDOW,
        "pad_token_id": 0,
    },
    "gpt_oss": SHARED
    | {
        "intermediate_size": 64,
        "head_dim": 32,
        "sliding_window": WINDOW,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 2.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 64,
            "truncate": False,
        },
    },
    "deepseek_v3": DENSE
    | MLA
    | {
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
    },
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "FP8",
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    "ignore": ["lm_head"],
    "producer": {"name": "modelopt"},
}
# The name of a family, then its format.
FAMILIES |= {
    "deepseek_v3-fp8": FAMILIES["deepseek_v3"] | {"quantization_config": FP8},
    "gpt_oss-mxfp4": FAMILIES["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}},
}
# The multimodal wrappers: the family of each one's text model, and the settings of a tiny tower.
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3_text", TOWER | {"image_size": 32}),
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 16, "output_proj_dims": 16}),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER | {"out_hidden_size": 128}),
    "qwen4_exp": ("qwen4_exp_text", QWEN_TOWER | {"out_hidden_size": 128}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER | {"out_hidden_size": 128}),
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny(
    folder, family="llama", *, dtype="bfloat16", sharded=False, fused=False, seed=0, **overrides
):
    """Write a model with a byte-level tokenizer into `folder`; `overrides` go to its config.

    `fused` keeps all of a layer's experts in two tensors, as transformers 5 holds them.
    """
    import torch  # Seconds to import, which tests without a model should not pay.
    import transformers

    from tests.quantising import quantise

    settings = copy.deepcopy(FAMILIES[family] | overrides)
    quantisation = settings.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(family.split("-")[0], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if "inv_freq" in name or "embed_scale" in name or not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
            weight.data = torch.linspace(-6, -1, len(weight))
        elif family.startswith("gemma4") and "q_norm" in name:  # Nothing else scales its scores.
            weight.data = 0.25 + 0.075 * noise
        elif name.endswith(("layer_scalar", "router.scale", "per_expert_scale", ".D")):
            weight.data = 1 + 0.2 * noise
        elif weight.ndim == 1:  # A norm's weight starts at 0 if its gain is one more, or else at 1.
            weight.data = 0.3 * noise + ("norm" in name and bool(weight.any()))
        else:
            # The usual small weights give flat attention, which would hide a wrong position.
            weight.data = 1.5 * noise / math.sqrt(weight.shape[-1])
    model.to(getattr(torch, dtype))
    model.save_pretrained(
        folder, max_shard_size="100KB" if sharded else "1GB", save_original_format=not fused
    )
    if quantisation:
        quantise(folder, quantisation)
    write_tokenizer(folder, config.vocab_size)
    return folder


def write_multimodal(folder, wrapper, text_folder, **saving):
    """Write a text model beside a vision tower, as its multimodal checkpoints have it."""
    import transformers

    text = transformers.AutoModelForCausalLM.from_pretrained(text_folder)
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=text.config,
        vision_config=dict(WRAPPERS[wrapper][1]),
        tie_word_embeddings=text.config.tie_word_embeddings,
        mm_tokens_per_image=4,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).to(text.dtype)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder, **saving)
    return folder


def write_tokenizer(folder, vocab_size):
    import tokenizers
    import transformers

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{i}" for i in range(len(pieces), vocab_size)]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
