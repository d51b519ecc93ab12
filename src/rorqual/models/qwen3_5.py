"""Qwen3.5 and its successors: three gated delta nets to each layer of gated attention."""

from dataclasses import replace
from functools import reduce
from typing import ClassVar

from rorqual.backends.ops import Function, Matrix, Ops, Routing, T
from rorqual.backends.recurrent import DeltaNet
from rorqual.models.blocks import (
    Branch,
    GatedMlp,
    SelfAttention,
    read_convolution,
    read_experts,
    read_mlp,
)
from rorqual.models.config import Allowed, PartialRopeDecoderConfig, StateSide, Taps
from rorqual.models.decoder import Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.mtp import QWEN, DecoderWithMtp
from rorqual.models.rope import Count, Fraction, PartialRopeConfig


class Rope(PartialRopeConfig, frozen=True, kw_only=True):
    """The axes of M-RoPE all hold the same position for text."""

    mrope_section: tuple[int, ...] = ()
    mrope_interleaved: bool = True


class Config(PartialRopeDecoderConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "norm_topk_prob": (True,),
        "mlp_only_layers": ([],),
        "decoder_sparse_step": (1,),
    }
    layer_kinds: ClassVar[set[str]] = {"full_attention", "linear_attention"}
    gains_omit_one = True

    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: Fraction = 0.25
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: StateSide = 128
    linear_value_head_dim: StateSide = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    rope_axes: tuple[int, ...] = ()  # Not from the file: a vision tower brings them.
    # Nor is this. In GGUF, value head i has key head i % linear_num_key_heads.
    tiled_value_heads: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0


class MoeConfig(Config, frozen=True, kw_only=True):
    hidden_size: Count = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok must not exceed num_experts")


class GatedDeltaNet:
    gating: Function = "SILU"  # Of its result.

    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        name = f"{config.layer_name(index)}.linear_attn"
        heads, value_dim = config.linear_num_value_heads, config.linear_value_head_dim
        key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
        rates, bias = (weights.tensor(f"{name}.{each}", heads) for each in ("A_log", "dt_bias"))
        self.net = DeltaNet(key_heads, key_dim, value_dim, rates, bias)
        self.qkv, self.z, self.gates = self.read_projections(weights, name, config.hidden_size)
        shape = (self.qkv.outputs, config.linear_conv_kernel_dim)
        self.convolution = read_convolution(
            weights, f"{name}.conv1d", *shape, bias=False, silu=True
        )
        # Unlike the family's other norms, this one's weight is its whole gain.
        self.norm = (weights.tensor(f"{name}.norm.weight", value_dim), config.rms_norm_eps)
        self.out = weights.linear(heads * value_dim, {f"{name}.out_proj": config.hidden_size})
        # The columns of `out` may be quantised, so tiled heads keep their order, and each is
        # given a copy of its query and key.
        self.copies = heads // key_heads if config.tiled_value_heads else 1
        self.net = replace(self.net, key_heads=self.copies * key_heads)

    def read_projections(self, weights: Checkpoint, name: str, hidden: int) -> list[Matrix]:
        """Read the maps to q, k and v, to z, and to b and a."""
        net, values = self.net, self.net.heads * self.net.value_dim
        parts = (
            {f"{name}.in_proj_qkv": 2 * net.key_heads * net.key_dim + values},
            {f"{name}.in_proj_z": values},
            {f"{name}.in_proj_b": net.heads, f"{name}.in_proj_a": net.heads},
        )
        return [weights.linear(hidden, each) for each in parts]

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        qkv = ops.convolve(ops.linear(x, self.qkv), self.convolution)
        if self.copies > 1:
            qkv = self._with_keys_tiled(ops, qkv)
        mixed = ops.delta_rule(qkv, ops.linear(x, self.gates), self.net)
        normed = ops.group_norm(mixed, self.net.value_dim, *self.norm)
        gated = ops.gate(normed, ops.linear(x, self.z), self.gating)
        return ops.linear(gated, self.out, residual=residual)

    def _with_keys_tiled(self, ops: Ops[T], qkv: T) -> T:
        width = self.net.key_heads * self.net.key_dim // self.copies
        queries, keys = (ops.columns(qkv, first, width) for first in (0, width))
        tiled = reduce(ops.concatenate, [queries] * self.copies + [keys] * (self.copies - 1))
        return ops.concatenate(tiled, ops.columns(qkv, width, self.qkv.outputs - width))


class GatedMixture:
    """Routed experts, and a shared one whose result a sigmoid scales."""

    def __init__(
        self, weights: Checkpoint, config: MoeConfig, index: int, *, normalised: bool = True
    ) -> None:
        name, hidden = f"{config.layer_name(index)}.mlp", config.hidden_size
        shape = (config.num_experts, hidden, config.moe_intermediate_size)
        choice = (config.num_experts_per_tok, Routing(normalised=normalised))
        self.experts = read_experts(weights, name, *shape, *choice)
        inner = config.shared_expert_intermediate_size
        self.shared = GatedMlp(weights, f"{name}.shared_expert", hidden, inner)
        self.gate = weights.linear(hidden, {f"{name}.shared_expert_gate": 1})

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        gate = ops.linear(x, self.gate)
        residual = ops.gate(self.shared(ops, x), gate, "SIGMOID", residual=residual)
        return ops.mix_experts(x, self.experts, residual=residual)


def read_attention(weights: Checkpoint, config: Config, index: int) -> SelfAttention:
    branch = SelfAttention(weights, config, index, head_norms=True, gated=True)
    if rope := branch.attention.rope:
        branch.attention = replace(branch.attention, rope=replace(rope, axes=config.rope_axes))
    return branch


def read_mixer(
    weights: Checkpoint, config: Config, index: int, net: type[GatedDeltaNet] = GatedDeltaNet
) -> Branch:
    return (read_attention if config.attends(index) else net)(weights, config, index)


def read_feed_forward(weights: Checkpoint, config: Config, index: int) -> Branch:
    if isinstance(config, MoeConfig):
        return GatedMixture(weights, config, index)
    return read_mlp(weights, config, index)


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    branches = (read_mixer(weights, config, index), read_feed_forward(weights, config, index))
    return PreNormLayer(weights, config, index, *branches)


def read_mtp(weights: Checkpoint, config: Config, index: int) -> tuple[SelfAttention, Branch]:
    return read_attention(weights, config, index), read_feed_forward(weights, config, index)


class Qwen35(DecoderWithMtp):
    config_type: ClassVar[type[Config]] = Config

    def __init__(self, checkpoint: Checkpoint, config: Config | None = None) -> None:
        config = config or self.config_type.read(checkpoint)
        super().__init__(checkpoint.text_weights(), config, read_layer, QWEN, read_mtp)


class Qwen35Moe(Qwen35):
    config_type = MoeConfig
