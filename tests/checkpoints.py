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
FAMILIES = {
    "llama": DENSE,
    "granitemoe": SHARED
    | {
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 6.0,
        "attention_multiplier": 0.25,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "mistral": DENSE | {"sliding_window": WINDOW},
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 64},
    "qwen3_moe": DENSE
    | {
        "moe_intermediate_size": 64,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": DENSE | DELTA_NET,
    "qwen3_5_moe_text": SHARED
    | DELTA_NET
    | {
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
        "num_experts": 8,
        "num_experts_per_tok": 3,
    },
    "gemma3_text": DENSE
    | {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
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
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
    },
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
# The name of a family, then its format.
FAMILIES |= {
    "deepseek_v3-fp8": FAMILIES["deepseek_v3"] | {"quantization_config": FP8},
    "gpt_oss-mxfp4": FAMILIES["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}},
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
        if "inv_freq" in name or "embed_scale" in name:
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
            weight.data = torch.linspace(-6, -1, len(weight))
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


def write_multimodal_gemma(folder, **saving):
    """The tiny Gemma 3, beside a vision tower, as checkpoints of 4B and more have it."""
    import transformers

    text = transformers.AutoModelForCausalLM.from_pretrained(write_tiny(folder, "gemma3_text"))
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=tower, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).to(text.dtype)
    whole.model.language_model.load_state_dict(text.model.state_dict())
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
