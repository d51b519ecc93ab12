"""The dense Granites of 3 and 4.1: Llama, with a multiplier on each path."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rorqual.models.blocks import SelfAttention, read_mlp
from rorqual.models.config import DecoderConfig
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Positive


class Multipliers(DecoderConfig, frozen=True, kw_only=True):
    """What all Granite families share."""

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class Config(Multipliers, frozen=True, kw_only=True):
    mlp_bias: bool = False


C = TypeVar("C", bound=Multipliers)


class ScaledDecoder(Decoder):
    def __init__(
        self, weights: Checkpoint, config: C, read_layer: Callable[[Checkpoint, C, int], Layer]
    ) -> None:
        super().__init__(weights, config, read_layer)
        self.embedding_scale = config.embedding_multiplier
        self.logit_scale = 1 / config.logits_scaling


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    attention = SelfAttention(weights, config, index, scale=config.attention_multiplier)
    mlp = read_mlp(weights, config, index, bias=config.mlp_bias)
    branches = (partial(each, scale=config.residual_multiplier) for each in (attention, mlp))
    return PreNormLayer(weights, config, index, *branches)


class Granite(ScaledDecoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
