"""LFM2 and its MoE: gated short convolutions in most layers, and attention in the others."""

from typing import Any, ClassVar

import msgspec

from rorqual.backends.ops import Ops, Routing, T
from rorqual.models.blocks import (
    Branch,
    GatedMlp,
    Mixture,
    SelfAttention,
    read_convolution,
    read_experts,
)
from rorqual.models.config import Allowed, DecoderConfig, Epsilon, Index, Taps
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import split_outputs
from rorqual.models.rope import Count, Positive

_MLP = ("w1", "w3", "w2")
_NAMES = {
    "model.norm.": "model.embedding_norm.",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "out_proj",
}
# Where a config has the older name, that one counts.
_OLDER_SETTINGS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class Config(DecoderConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {
        "attention_bias": (False,),
        "block_use_swiglu": (True,),
        "use_pos_enc": (True,),
    }
    layer_kinds: ClassVar[set[str]] = {"full_attention", "conv"}

    vocab_size: Count = 65536
    hidden_size: Count = 2560
    intermediate_size: Count = 12288
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 128000
    rms_norm_eps: Epsilon = msgspec.field(default=1e-5, name="norm_eps")
    tie_word_embeddings: bool = True
    rope_theta: Positive = 1e6
    conv_taps: Taps = msgspec.field(default=3, name="conv_L_cache")
    conv_bias: bool = False
    full_attn_idxs: list[Index] | None = None  # Older, in place of layer_types.
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {new: config[old] for old, new in _OLDER_SETTINGS.items() if old in config}

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if not self.block_ffn_dim_multiplier:
            return size
        size = int(self.block_ffn_dim_multiplier * size)
        return size + -size % self.block_multiple_of

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs


class MoeConfig(Config, frozen=True, kw_only=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 7168
    num_dense_layers: Index = 2
    moe_intermediate_size: Count = 1792
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok must not exceed num_experts")

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size


class ShortConvolution:
    """A convolution of a few taps, with a gate before it and one after."""

    def __init__(self, weights: Checkpoint, layer: str, width: int, taps: int, bias: bool) -> None:
        name = f"{layer}.conv"
        fused = weights.linear(width, {f"{name}.in_proj": 3 * width}, bias=bias)
        self.before, self.after, self.values = split_outputs(fused, [width] * 3)
        self.convolution = read_convolution(
            weights, f"{name}.conv", width, taps, bias=bias, silu=False
        )
        self.out = weights.linear(width, {f"{name}.out_proj": width}, bias=bias)

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        gated = ops.gate(ops.linear(x, self.values), ops.linear(x, self.before), "IDENTITY")
        mixed = ops.convolve(gated, self.convolution)
        gated = ops.gate(mixed, ops.linear(x, self.after), "IDENTITY")
        return ops.linear(gated, self.out, residual=residual)


def read_feed_forward(weights: Checkpoint, layer: str, hidden: int, inner: int) -> GatedMlp:
    return GatedMlp(weights, f"{layer}.feed_forward", hidden, inner, modules=_MLP)


def read_mixer(weights: Checkpoint, config: Config, index: int) -> Branch:
    if config.attends(index):
        return SelfAttention(weights, config, index, head_norms=True)
    shape = (config.hidden_size, config.conv_taps, config.conv_bias)
    return ShortConvolution(weights, config.layer_name(index), *shape)


def read_dense_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    mlp = read_feed_forward(weights, config.layer_name(index), config.hidden_size, config.mlp_size)
    return PreNormLayer(weights, config, index, read_mixer(weights, config, index), mlp)


def read_moe_layer(weights: Checkpoint, config: MoeConfig, index: int) -> Layer:
    if index < config.num_dense_layers:
        return read_dense_layer(weights, config, index)
    name, count = f"{config.layer_name(index)}.feed_forward", config.num_experts
    bias = weights.tensor(f"{name}.expert_bias", count) if config.use_expert_bias else None
    shape = (count, config.hidden_size, config.moe_intermediate_size, config.num_experts_per_tok)
    routing = Routing("SIGMOID", config.norm_topk_prob, bias)
    experts = read_experts(weights, name, *shape, routing, modules=_MLP)
    mixture = Mixture(experts, config.routed_scaling_factor)
    return PreNormLayer(weights, config, index, read_mixer(weights, config, index), mixture)


class Lfm2(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.renamed(_NAMES), Config.read(checkpoint), read_dense_layer)


class Lfm2Moe(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.renamed(_NAMES), MoeConfig.read(checkpoint), read_moe_layer)
