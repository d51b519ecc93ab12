"""Qwen3: Llama with a norm on each head's query and key."""

from rorqual.models.blocks import SelfAttention, read_mlp
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.qwen2 import QwenConfig
from rorqual.models.rope import Count


class Config(QwenConfig, frozen=True, kw_only=True):
    head_dim: Count | None = 128


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    attention = SelfAttention(weights, config, index, head_norms=True)
    return PreNormLayer(weights, config, index, attention, read_mlp(weights, config, index))


class Qwen3(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
