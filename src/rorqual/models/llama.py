"""Llama 1 to 3, and the models that share their layout, such as SmolLM2."""

from rorqual.models.blocks import SelfAttention, read_mlp
from rorqual.models.config import DecoderConfig
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint


class Config(DecoderConfig, frozen=True, kw_only=True):
    mlp_bias: bool = False


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    attention = SelfAttention(weights, config, index)
    mlp = read_mlp(weights, config, index, bias=config.mlp_bias)
    return PreNormLayer(weights, config, index, attention, mlp)


class Llama(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
