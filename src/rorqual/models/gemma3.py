"""Gemma 3's text model: five windowed layers to each global one, and norms around each branch."""

import math
from typing import ClassVar

from rorqual.backends.ops import GELU
from rorqual.models.blocks import SelfAttention, read_mlp
from rorqual.models.config import Allowed, TwoRopesConfig
from rorqual.models.decoder import Decoder, Layer, SandwichLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count, Positive


class Config(TwoRopesConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = dict.fromkeys(
        ("hidden_activation", "hidden_act"), ("gelu_pytorch_tanh",)
    )
    gains_omit_one = True

    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    scale = 1 / math.sqrt(config.query_pre_attn_scalar)
    attention = SelfAttention(weights, config, index, scale=scale, head_norms=True)
    mlp = read_mlp(weights, config, index, activation=GELU)
    return SandwichLayer(weights, config, index, attention, mlp)


class Gemma3(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, config := Config.read(checkpoint), read_layer)
        self.embedding_scale = math.sqrt(config.hidden_size)
