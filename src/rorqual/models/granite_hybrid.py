"""Granite 4.0: Mamba-2 or attention, then an MLP with or without routed experts beside it."""

from functools import partial
from typing import Any, ClassVar, Literal

from rorqual.models import granite_moe
from rorqual.models.blocks import Branch, GatedMlp, Mixture, SelfAttention
from rorqual.models.config import Allowed, Index, StateSide, Taps
from rorqual.models.decoder import Layer, PreNormLayer
from rorqual.models.granite import ScaledDecoder
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.mamba import (
    NO_LIMITS,
    MambaMixer,
    MambaSettings,
    StepLimits,
    read_layer_types,
    read_step_limits,
)
from rorqual.models.rope import Count, RopeConfig


class Config(granite_moe.Config, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {"normalization_function": ("rmsnorm",)}
    layer_kinds: ClassVar[set[str]] = {"full_attention", "linear_attention"}

    num_local_experts: Index = 8
    num_experts_per_tok: Index = 2
    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    mamba_n_heads: Count = 128
    mamba_d_head: StateSide | Literal["auto"] = "auto"
    mamba_expand: Count = 2
    mamba_n_groups: Count = 1
    mamba_d_state: StateSide = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits = NO_LIMITS

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        limits = read_step_limits(config.get("time_step_limit"))
        config = config | {"layer_types": read_layer_types(config), "time_step_limit": limits}
        is_dense = config.get("num_local_experts") == 0
        return config | {"num_experts_per_tok": 0} if is_dense else config

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_local_experts and not self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok must be at least 1")
        if self.mamba.heads * self.mamba.head_dim != self.mamba_expand * self.hidden_size:
            raise ValueError("mamba_n_heads * mamba_d_head must equal mamba_expand * hidden_size")
        if self.mamba_n_heads % self.mamba_n_groups:
            raise ValueError("mamba_n_groups must divide mamba_n_heads")

    @property
    def mamba(self) -> MambaSettings:
        implied = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return MambaSettings(
            heads=self.mamba_n_heads,
            head_dim=self.mamba_d_head if isinstance(self.mamba_d_head, int) else implied,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            conv_bias=self.mamba_conv_bias,
            projection_bias=self.mamba_proj_bias,
            step_limits=self.time_step_limit,
        )

    def rope_of(self, layer: int) -> RopeConfig | None:
        return self.rope if self.position_embedding_type == "rope" else None


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    name, scale = config.layer_name(index), config.residual_multiplier
    mixer: SelfAttention | MambaMixer
    if config.layer_types and config.layer_types[index] == "full_attention":
        mixer = SelfAttention(weights, config, index, scale=config.attention_multiplier)
    else:
        mixer = MambaMixer(weights, config, f"{name}.mamba", config.mamba)
    widths = (config.hidden_size, config.shared_intermediate_size)
    maps = (*granite_moe.input_maps(weights, f"{name}.shared_mlp"), "output_linear")
    shared = GatedMlp(weights, f"{name}.shared_mlp", *widths, modules=maps)
    mlp: Branch = partial(shared, scale=scale)
    if config.num_local_experts:
        mlp = Mixture(granite_moe.read_routed(weights, config, index), scale, mlp)
    return PreNormLayer(weights, config, index, partial(mixer, scale=scale), mlp)


class GraniteHybrid(ScaledDecoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
