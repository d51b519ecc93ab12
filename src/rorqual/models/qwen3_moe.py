"""Qwen3-MoE: Qwen3's attention, and routed experts in most layers or all."""

from typing import Any

from rorqual.backends.ops import Routing
from rorqual.models.blocks import Mixture, SelfAttention, read_experts, read_mlp
from rorqual.models.config import Index, with_alias
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.qwen2 import QwenConfig
from rorqual.models.rope import Count


class Config(QwenConfig, frozen=True, kw_only=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    moe_intermediate_size: Count = 768
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Index] | None = None

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        return with_alias(super().arrange(config), "num_experts", "num_local_experts")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok must not exceed num_experts")
        if self.sliding_window and "full_attention" in (self.layer_types or ()):
            raise ValueError("layer_types is not supported: with use_sliding_window, all slide")

    def slides_by_default(self, layer: int) -> bool:
        """Unlike the dense families, whatever max_window_layers says."""
        return True


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    attention = SelfAttention(weights, config, index, head_norms=True)
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return PreNormLayer(weights, config, index, attention, read_mlp(weights, config, index))
    shape = (config.num_experts, config.hidden_size, config.moe_intermediate_size)
    choice = (config.num_experts_per_tok, Routing(normalised=config.norm_topk_prob))
    experts = read_experts(weights, f"{config.layer_name(index)}.mlp", *shape, *choice)
    return PreNormLayer(weights, config, index, attention, Mixture(experts))


class Qwen3Moe(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
