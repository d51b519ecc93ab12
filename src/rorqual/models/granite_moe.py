"""Granite 3 MoE: Llama's attention, routed experts, and a multiplier on each path."""

from rorqual.backends.ops import Experts, Matrix, Ops, Outputs, T
from rorqual.models.blocks import Norm, SelfAttention, Vocabulary
from rorqual.models.checkpoint import Checkpoint
from rorqual.models.config import DecoderConfig
from rorqual.models.rope import Count, Positive


class Config(DecoderConfig, frozen=True, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok must not exceed num_local_experts")


class Layer:
    def __init__(self, weights: Checkpoint, config: Config, name: str) -> None:
        count, hidden, inner = (
            config.num_local_experts,
            config.hidden_size,
            config.intermediate_size,
        )
        moe = f"{name}.block_sparse_moe"
        self.scale = config.residual_multiplier
        self.attention = SelfAttention(weights, config, name, config.attention_multiplier)
        self.norm = Norm(weights, config, f"{name}.post_attention_layernorm")
        self.experts = Experts(
            router=weights.linear(hidden, {f"{moe}.router.layer": count}),
            gate_up=Matrix(
                (weights.tensor(f"{moe}.input_linear.weight", count, 2 * inner, hidden),)
            ),
            down=Matrix((weights.tensor(f"{moe}.output_linear.weight", count, hidden, inner),)),
            top_k=config.num_experts_per_tok,
        )

    def __call__(self, ops: Ops[T], x: T) -> T:
        x = self.attention(ops, x, self.scale)
        return ops.mix_experts(self.norm(ops, x), self.experts, scale=self.scale, residual=x)


class GraniteMoe:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = config = Config.read(checkpoint)
        self.vocab_size = config.vocab_size
        self.max_context = config.max_position_embeddings
        self.vocabulary = Vocabulary(checkpoint, config)
        self.layers = [
            Layer(checkpoint, config, f"model.layers.{i}") for i in range(config.num_hidden_layers)
        ]

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = self.vocabulary.embed(ops, self.config.embedding_multiplier)
        layers = [x := layer(ops, x) for layer in self.layers]
        return self.vocabulary.outputs(ops, layers, 1 / self.config.logits_scaling)
