"""GLM-4.5 to 4.7: GQA with RoPE on half of each head, and DeepSeek-V3's mixture of experts."""

from rorqual.models.blocks import Branch, SelfAttention
from rorqual.models.config import Epsilon, Index
from rorqual.models.decoder import Layer, PreNormLayer
from rorqual.models.deepseek_v3 import MixtureConfig, read_feed_forward
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.mtp import DEEPSEEK, DecoderWithMtp
from rorqual.models.rope import Count, Fraction, Positive


class Config(MixtureConfig, frozen=True, kw_only=True):
    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: Count = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Epsilon = 1e-5
    partial_rotary_factor: Fraction = 0.5
    use_qk_norm: bool = False
    first_k_dense_replace: Index = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0

    @property
    def out_bias(self) -> bool:
        return False


def read_branches(weights: Checkpoint, config: Config, index: int) -> tuple[SelfAttention, Branch]:
    attention = SelfAttention(weights, config, index, head_norms=config.use_qk_norm)
    return attention, read_feed_forward(weights, config, index)


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    return PreNormLayer(weights, config, index, *read_branches(weights, config, index))


class Glm4Moe(DecoderWithMtp):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer, DEEPSEEK, read_branches)
