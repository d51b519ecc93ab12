"""Llama 1 to 3, and the models that share their layout, such as SmolLM2."""

from rorqual.backends.ops import Ops, Outputs, T
from rorqual.models.blocks import Norm, SelfAttention, Vocabulary
from rorqual.models.checkpoint import Checkpoint
from rorqual.models.config import DecoderConfig


class Config(DecoderConfig, frozen=True, kw_only=True):
    mlp_bias: bool = False


class Layer:
    def __init__(self, weights: Checkpoint, config: Config, name: str) -> None:
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        gate_up = {f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}
        self.attention = SelfAttention(weights, config, name)
        self.norm = Norm(weights, config, f"{name}.post_attention_layernorm")
        self.gate_up = weights.linear(hidden, gate_up, bias=bias)
        self.down = weights.linear(inner, {f"{name}.mlp.down_proj": hidden}, bias=bias)

    def __call__(self, ops: Ops[T], x: T) -> T:
        x = self.attention(ops, x)
        return ops.linear(ops.swiglu(self.norm(ops, x), self.gate_up), self.down, residual=x)


class Llama:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = Config.read(checkpoint)
        self.vocab_size = config.vocab_size
        self.max_context = config.max_position_embeddings
        self.vocabulary = Vocabulary(checkpoint, config)
        self.layers = [
            Layer(checkpoint, config, f"model.layers.{i}") for i in range(config.num_hidden_layers)
        ]

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = self.vocabulary.embed(ops)
        layers = [x := layer(ops, x) for layer in self.layers]
        return self.vocabulary.outputs(ops, layers)
