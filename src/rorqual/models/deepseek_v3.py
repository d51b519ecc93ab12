"""DeepSeek-V3 and R1: MLA, experts chosen by groups, and one that all tokens share."""

import math
from typing import Any, ClassVar

from rorqual.backends.ops import Attention, Matrix, Mla, Ops, RmsNorm, Routing, T, Tensor
from rorqual.models.blocks import Branch, GatedMlp, Mixture, read_experts, read_mlp
from rorqual.models.config import Allowed, Index, PartialRopeDecoderConfig, with_alias
from rorqual.models.decoder import Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import TILE, flattened, split_heads, transposed
from rorqual.models.mtp import DEEPSEEK, DecoderWithMtp
from rorqual.models.rope import Count, Positive, build_rope, yarn_gain

_LATENT_EPSILON = 1e-6  # Whatever rms_norm_eps says, as in transformers.


class MixtureConfig(PartialRopeDecoderConfig, frozen=True, kw_only=True):
    """The settings of this family's mixture of experts, which GLM and Nemotron-H have too."""

    fixed: ClassVar[Allowed] = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }

    first_k_dense_replace: Index = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Index = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        return with_alias(config, "n_routed_experts", "num_local_experts")

    def __post_init__(self) -> None:
        super().__post_init__()
        size, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or size < 2:
            raise ValueError("n_group must divide n_routed_experts into groups of two or more")
        if self.topk_group > self.n_group or self.num_experts_per_tok > size * self.topk_group:
            raise ValueError("topk_group must be at most n_group, and hold num_experts_per_tok")

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace


class Config(MixtureConfig, frozen=True, kw_only=True):
    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    head_dim: Count | None = 64  # Unused, so the heads need not divide hidden_size.
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_heads != self.num_attention_heads:
            raise ValueError("num_key_value_heads must equal num_attention_heads")
        if self.rotary_size != self.head_size:
            raise ValueError("partial_rotary_factor is not supported; qk_rope_head_dim does that")
        for name in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"):
            if getattr(self, name) % TILE:
                raise ValueError(f"{name} must be a multiple of {TILE}")

    @property
    def head_size(self) -> int:
        """The channels of a head that RoPE applies to."""
        return self.qk_rope_head_dim

    @property
    def attention_scale(self) -> float:
        rope, gain = self.rope, 1.0
        if rope.kind != "default" and rope.mscale_all_dim:
            gain = yarn_gain(rope.factor or 1, rope.mscale_all_dim)
        return gain * gain / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)


class MlaAttention:
    """Multi-head latent attention: a head's key and value are linear maps of one cached row.

    Neither is ever made. The key's map goes backwards onto the query, and the value's is applied
    to the mix of rows.
    """

    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        name, bias = f"{config.layer_name(index)}.self_attn", config.attention_bias
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim

        def norm(module: str, width: int) -> RmsNorm:
            return RmsNorm(weights.tensor(f"{name}.{module}.weight", width), _LATENT_EPSILON)

        def split(module: str, inputs: int, first: int, second: int) -> tuple[Tensor, Tensor]:
            whole = weights.tensor(f"{name}.{module}.weight", heads * (first + second), inputs)
            return split_heads(whole, heads, first)

        self.narrow: tuple[Matrix, RmsNorm] | None = None
        if width := config.q_lora_rank:
            down = weights.linear(hidden, {f"{name}.q_a_proj": width}, bias=bias)
            self.narrow = down, norm("q_a_layernorm", width)
        queries = split("q_b_proj" if width else "q_proj", width or hidden, nope, rope)
        self.nope, self.rope = (Matrix((flattened(each),)) for each in queries)
        self.kv = weights.linear(hidden, {f"{name}.kv_a_proj_with_mqa": rank + rope}, bias=bias)
        if weights.find(f"{name}.k_b_proj.weight"):  # A GGUF file has them as they are applied.
            to_latent = weights.tensor(f"{name}.k_b_proj.weight", heads, rank, nope)
            values = weights.tensor(f"{name}.v_b_proj.weight", heads, value, rank)
        else:
            keys, values = split("kv_b_proj", rank, nope, value)
            to_latent = transposed(keys)
        self.to_latent, self.from_latent = Matrix((to_latent,)), Matrix((values,))
        self.out = weights.linear(heads * value, {f"{name}.o_proj": hidden}, bias=bias)
        self.attention = Attention(
            heads,
            kv_heads=1,
            head_dim=rank + rope,
            scale=config.attention_scale,
            rope=build_rope(config.rope, rope, config.max_position_embeddings),
            mla=Mla(norm("kv_a_layernorm", rank), config.rope_interleave),
        )

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        kv = ops.linear(x, self.kv)
        if self.narrow:
            down, norm = self.narrow
            x = ops.rms_norm(ops.linear(x, down), *norm)
        queries = ops.linear(ops.linear(x, self.nope), self.to_latent)
        mixed = ops.attend_mla(queries, ops.linear(x, self.rope), kv, self.attention)
        return ops.linear(ops.linear(mixed, self.from_latent), self.out, residual=residual)

    def cache(self, ops: Ops[T], x: T) -> None:
        ops.cache(ops.linear(x, self.kv), self.attention)


def read_routing(weights: Checkpoint, config: MixtureConfig, name: str) -> Routing:
    return Routing(
        scores="SIGMOID",
        normalised=config.norm_topk_prob,
        bias=weights.tensor(f"{name}.gate.e_score_correction_bias", config.n_routed_experts),
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def read_feed_forward(weights: Checkpoint, config: MixtureConfig, index: int) -> Branch:
    if config.is_dense(index):
        return read_mlp(weights, config, index)
    name, top_k = f"{config.layer_name(index)}.mlp", config.num_experts_per_tok
    count, hidden, inner = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    routing = read_routing(weights, config, name)
    experts = read_experts(weights, name, count, hidden, inner, top_k, routing)
    width = config.n_shared_experts * inner
    shared = GatedMlp(weights, f"{name}.shared_experts", hidden, width) if width else None
    return Mixture(experts, config.routed_scaling_factor, shared)


def read_branches(weights: Checkpoint, config: Config, index: int) -> tuple[MlaAttention, Branch]:
    return MlaAttention(weights, config, index), read_feed_forward(weights, config, index)


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    return PreNormLayer(weights, config, index, *read_branches(weights, config, index))


class DeepseekV3(DecoderWithMtp):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer, DEEPSEEK, read_branches)
