"""Granite 3 MoE: Llama's attention, routed experts, and a multiplier on each path."""

from functools import partial

from rorqual.backends.ops import Experts, Matrix
from rorqual.models.blocks import Mixture, SelfAttention
from rorqual.models.decoder import Layer, PreNormLayer
from rorqual.models.granite import Multipliers, ScaledDecoder
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count


class Config(Multipliers, frozen=True, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok must not exceed num_local_experts")


def input_maps(weights: Checkpoint, mlp: str) -> tuple[str, ...]:
    """Name an MLP's gate and up maps, which are one but in a GGUF file."""
    are_apart = weights.find(f"{mlp}.gate_linear.weight")
    return ("gate_linear", "up_linear") if are_apart else ("input_linear",)


def read_routed(weights: Checkpoint, config: Config, index: int) -> Experts:
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    moe = f"{config.layer_name(index)}.block_sparse_moe"
    maps = input_maps(weights, moe)
    shape = (count, 2 * inner // len(maps), hidden)
    return Experts(
        router=weights.linear(hidden, {f"{moe}.router.layer": count}),
        gate_up=Matrix(tuple(weights.tensor(f"{moe}.{each}.weight", *shape) for each in maps)),
        down=Matrix((weights.tensor(f"{moe}.output_linear.weight", count, hidden, inner),)),
        top_k=config.num_experts_per_tok,
    )


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    scale = config.residual_multiplier
    attention = SelfAttention(weights, config, index, scale=config.attention_multiplier)
    mixture = Mixture(read_routed(weights, config, index), scale)
    return PreNormLayer(weights, config, index, partial(attention, scale=scale), mixture)


class GraniteMoe(ScaledDecoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
