"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without RoPE, an MLP or experts."""

from typing import Any, ClassVar

import msgspec

from rorqual.backends.ops import SQUARED_RELU, Experts, Matrix, Ops, T
from rorqual.models.blocks import Branch, SelfAttention, read_norm, read_stack
from rorqual.models.config import Allowed, Epsilon, StateSide, Taps, with_alias
from rorqual.models.decoder import Decoder
from rorqual.models.deepseek_v3 import MixtureConfig, read_routing
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.mamba import (
    NO_LIMITS,
    MambaMixer,
    MambaSettings,
    StepLimits,
    read_layer_types,
    read_step_limits,
)
from rorqual.models.rope import Count, Positive

_KINDS = {"M": "linear_attention", "E": "moe", "*": "full_attention", "-": "mlp"}
_OLDER_SETTINGS = {
    "head_dim": "attention_head_dim",
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}
_NAMES = {"embed_tokens": "embeddings", "model.norm.": "model.norm_f.", "self_attn": "mixer"}


class Config(MixtureConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "n_shared_experts": (1,),
    }
    layer_kinds: ClassVar[set[str]] = set(_KINDS.values())

    vocab_size: Count = 131072
    intermediate_size: Count = 21504
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    rms_norm_eps: Epsilon = msgspec.field(default=1e-5, name="layer_norm_epsilon")
    mlp_bias: bool = False
    mamba_num_heads: Count = 128
    mamba_head_dim: StateSide = 64
    n_groups: Count = 8
    ssm_state_size: StateSide = 128
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: StepLimits = NO_LIMITS
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        """As in transformers, the kinds of layers say how many there are."""
        for name, older in _OLDER_SETTINGS.items():
            config = with_alias(config, name, older)
        if not (kinds := read_layer_types(config)):
            pattern = config.get("hybrid_override_pattern", "ME*-")
            if not isinstance(pattern, str) or not pattern or set(pattern) - _KINDS.keys():
                raise ValueError(f"hybrid_override_pattern must be a string of {' '.join(_KINDS)}")
            kinds = [_KINDS[letter] for letter in pattern]
        return super().arrange(config) | {
            "layer_types": kinds,
            "num_hidden_layers": len(kinds) if isinstance(kinds, list) else 1,
            "time_step_limit": read_step_limits(config.get("time_step_limit")),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("n_groups must divide mamba_num_heads")

    @property
    def mamba(self) -> MambaSettings:
        return MambaSettings(
            heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
            step_limits=self.time_step_limit,
        )

    def rope_of(self, layer: int) -> None:
        return None


class Mlp:
    """An MLP without a gate."""

    def __init__(self, weights: Checkpoint, config: Config, name: str, inner: int) -> None:
        hidden, bias = config.hidden_size, config.mlp_bias
        self.up = weights.linear(hidden, {f"{name}.up_proj": inner}, bias=bias)
        self.down = weights.linear(inner, {f"{name}.down_proj": hidden}, bias=bias)

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        return ops.linear(ops.activate(x, self.up, SQUARED_RELU), self.down, residual=residual)


class Mixture:
    """A shared MLP, and routed ones that may work in a narrower, latent space."""

    def __init__(self, weights: Checkpoint, config: Config, name: str) -> None:
        hidden, count = config.hidden_size, config.n_routed_experts
        width, inner = config.moe_latent_size or hidden, config.moe_intermediate_size
        self.scale = config.routed_scaling_factor
        self.experts = Experts(
            router=weights.linear(hidden, {f"{name}.gate": count}),
            gate_up=Matrix((read_stack(weights, name, "up_proj", count, inner, width),)),
            down=Matrix((read_stack(weights, name, "down_proj", count, width, inner),)),
            top_k=config.num_experts_per_tok,
            routing=read_routing(weights, config, name),
            activation=SQUARED_RELU,
            gated=False,
        )
        shared = config.moe_shared_expert_intermediate_size
        self.shared = Mlp(weights, config, f"{name}.shared_experts", shared)
        self.latent: tuple[Matrix, Matrix] | None = None
        if config.moe_latent_size:
            self.latent = (
                weights.linear(hidden, {f"{name}.fc1_latent_proj": width}, bias=config.mlp_bias),
                weights.linear(width, {f"{name}.fc2_latent_proj": hidden}, bias=config.mlp_bias),
            )

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        residual = self.shared(ops, x, residual)
        if not self.latent:
            return ops.mix_experts(x, self.experts, scale=self.scale, residual=residual)
        narrow, widen = self.latent
        mixed = ops.mix_experts(ops.linear(x, narrow), self.experts, scale=self.scale, routed_by=x)
        return ops.linear(mixed, widen, residual=residual)


class Layer:
    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        assert config.layer_types
        name = f"{config.layer_name(index)}.mixer"
        self.norm = read_norm(weights, config, f"{config.layer_name(index)}.norm")
        self.mixer: Branch
        match config.layer_types[index]:
            case "linear_attention":
                self.mixer = MambaMixer(weights, config, name, config.mamba)
            case "full_attention":
                self.mixer = SelfAttention(weights, config, index)
            case "moe":
                self.mixer = Mixture(weights, config, name)
            case _:
                self.mixer = Mlp(weights, config, name, config.intermediate_size)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.mixer(ops, ops.rms_norm(x, *self.norm), x)


class NemotronH(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = Config.read(checkpoint)
        root = "model." if checkpoint.find("model.norm_f.weight") else "backbone."
        super().__init__(checkpoint.renamed(_NAMES | {"model.": root}), config, Layer)
