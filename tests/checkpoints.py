"""Tiny random checkpoints, written by transformers, and the names of the real models."""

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
FAMILIES = {
    "llama": SHARED | {"intermediate_size": 192},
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
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny(folder, family="llama", *, dtype="bfloat16", sharded=False, seed=0, **overrides):
    """Write a model with a byte-level tokenizer into `folder`; `overrides` go to its config."""
    import torch  # Seconds to import, which tests without a model should not pay.
    import transformers

    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight.data = 0.3 * noise + ("norm" in name)
        else:
            # The usual small weights give flat attention, which would hide a wrong position.
            weight.data = 1.5 * noise / math.sqrt(weight.shape[-1])
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="100KB" if sharded else "1GB")
    _write_tokenizer(folder, config.vocab_size)
    return folder


def _write_tokenizer(folder, vocab_size):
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
