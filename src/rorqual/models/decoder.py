"""The decoder that all families are built on: embeddings, a stack of layers, and a head."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from rorqual.backends.ops import Ops, Outputs, T
from rorqual.models.blocks import Branch, Embeddings, SelfAttention, read_mlp, read_norm
from rorqual.models.config import DecoderConfig
from rorqual.models.loaders.checkpoint import Checkpoint

C = TypeVar("C", bound=DecoderConfig)


class Layer(Protocol):
    def __call__(self, ops: Ops[T], x: T) -> T: ...


class PreNormLayer:
    """A layer whose branches each read the norm of the residual stream, and add to it."""

    def __init__(
        self, weights: Checkpoint, config: DecoderConfig, index: int, attention: Branch, mlp: Branch
    ) -> None:
        name = config.layer_name(index)
        self.attention, self.mlp = attention, mlp
        self.attention_norm = read_norm(weights, config, f"{name}.input_layernorm")
        self.mlp_norm = read_norm(weights, config, f"{name}.post_attention_layernorm")

    def __call__(self, ops: Ops[T], x: T) -> T:
        x = self.attention(ops, ops.rms_norm(x, *self.attention_norm), x)
        return self.mlp(ops, ops.rms_norm(x, *self.mlp_norm), x)


class SandwichLayer:
    """A layer whose branches have a norm after them too."""

    def __init__(
        self, weights: Checkpoint, config: DecoderConfig, index: int, attention: Branch, mlp: Branch
    ) -> None:
        self.attention, self.mlp = attention, mlp
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            read_norm(weights, config, f"{config.layer_name(index)}.{place}_layernorm")
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def feed_forward(self, ops: Ops[T], x: T) -> T:
        return self.mlp(ops, ops.rms_norm(x, *self.before_mlp))

    def __call__(self, ops: Ops[T], x: T) -> T:
        mixed = self.attention(ops, ops.rms_norm(x, *self.before_attention))
        x = ops.rms_norm(mixed, *self.after_attention, residual=x)
        return ops.rms_norm(self.feed_forward(ops, x), *self.after_mlp, residual=x)


def read_dense_layer(
    weights: Checkpoint, config: DecoderConfig, index: int, *, head_norms: bool = False
) -> Layer:
    """Read the usual layer: GQA, and a gated MLP without biases."""
    attention = SelfAttention(weights, config, index, head_norms=head_norms)
    return PreNormLayer(weights, config, index, attention, read_mlp(weights, config, index))


class Decoder:
    embedding_scale = logit_scale = 1.0

    def __init__(
        self, weights: Checkpoint, config: C, read_layer: Callable[[Checkpoint, C, int], Layer]
    ) -> None:
        self.vocab_size = config.vocab_size
        self.max_context = config.max_context
        self.vocabulary = Embeddings(weights, config)
        self.layers = [read_layer(weights, config, i) for i in range(config.num_hidden_layers)]

    def embed(self, ops: Ops[T]) -> T:
        return ops.embed(self.vocabulary.table, self.embedding_scale)

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = self.embed(ops)
        layers = [x := layer(ops, x) for layer in self.layers]
        return self.vocabulary.outputs(ops, layers, self.logit_scale)
