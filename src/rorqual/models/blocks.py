"""The parts that decoder families share, under the names that transformers gives their weights."""

import math
from collections.abc import Sequence

from rorqual.backends.ops import Attention, Ops, Outputs, T
from rorqual.models.checkpoint import Checkpoint
from rorqual.models.config import DecoderConfig
from rorqual.models.rope import build_rope


class Norm:
    def __init__(self, weights: Checkpoint, config: DecoderConfig, name: str) -> None:
        self.gain = weights.tensor(f"{name}.weight", config.hidden_size)
        self.epsilon = config.rms_norm_eps

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.rms_norm(x, self.gain, self.epsilon)


class Vocabulary:
    """Both ends of a model: the embedding table, and the head that may be tied to it."""

    def __init__(self, weights: Checkpoint, config: DecoderConfig) -> None:
        hidden, size = config.hidden_size, config.vocab_size
        self.table = weights.linear(hidden, {"model.embed_tokens": size})
        self.norm = Norm(weights, config, "model.norm")
        tied = config.tie_word_embeddings
        self.head = self.table if tied else weights.linear(hidden, {"lm_head": size})

    def embed(self, ops: Ops[T], scale: float = 1.0) -> T:
        return ops.embed(self.table, scale)

    def outputs(self, ops: Ops[T], layers: Sequence[T], scale: float = 1.0) -> Outputs[T]:
        final = self.norm(ops, layers[-1])
        return Outputs(ops.linear(final, self.head, scale=scale), final, layers)


class SelfAttention:
    """Grouped-query attention, with the norm before it and the residual around it."""

    def __init__(
        self, weights: Checkpoint, config: DecoderConfig, layer: str, scale: float | None = None
    ) -> None:
        name, hidden, bias = f"{layer}.self_attn", config.hidden_size, config.attention_bias
        heads, kv_heads, head_dim = config.num_attention_heads, config.kv_heads, config.head_size
        parts = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        outputs = {f"{name}.{part}": count * head_dim for part, count in parts.items()}
        self.norm = Norm(weights, config, f"{layer}.input_layernorm")
        self.qkv = weights.linear(hidden, outputs, bias=bias)
        self.out = weights.linear(heads * head_dim, {f"{name}.o_proj": hidden}, bias=bias)
        self.attention = Attention(
            heads,
            kv_heads,
            head_dim,
            scale=scale or 1 / math.sqrt(head_dim),  # Unlike `pow`, `sqrt` is exactly rounded.
            rope=build_rope(config.rope, head_dim, config.max_position_embeddings),
        )

    def __call__(self, ops: Ops[T], x: T, scale: float = 1.0) -> T:
        mixed = ops.attend(ops.linear(self.norm(ops, x), self.qkv), self.attention)
        return ops.linear(mixed, self.out, scale=scale, residual=x)
