"""GLM-4.7-Flash: DeepSeek-V3's layers, in other sizes."""

from typing import Literal

from rorqual.models import deepseek_v3
from rorqual.models.config import Epsilon, Index
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.mtp import DEEPSEEK, DecoderWithMtp
from rorqual.models.rope import Count, Positive


class Config(deepseek_v3.Config, frozen=True, kw_only=True):
    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: Count = 47
    num_attention_heads: Count = 20
    max_position_embeddings: Count = 202752
    rms_norm_eps: Epsilon = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    first_k_dense_replace: Index = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None  # Newer, in place of the last.
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mlp_layer_types and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types must have one entry for each of num_hidden_layers")

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer : layer + 1] == ["dense"]  # Not the MTP head's.
        return super().is_dense(layer)


class Glm4MoeLite(DecoderWithMtp):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = Config.read(checkpoint)
        super().__init__(
            checkpoint, config, deepseek_v3.read_layer, DEEPSEEK, deepseek_v3.read_branches
        )
