"""Ministral 3 and Devstral 2: Mistral, whose attention sharpens beyond the original context."""

from dataclasses import replace
from typing import Any

from rorqual.models import mistral
from rorqual.models.blocks import SelfAttention, read_mlp
from rorqual.models.config import Epsilon
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count, RopeConfig, Weight

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Rope(RopeConfig, frozen=True, kw_only=True):
    llama_4_scaling_beta: Weight = 0.0
    max_position_embeddings: Count | None = None  # Only descriptive.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.llama_4_scaling_beta and not self.original_max_position_embeddings:
            raise ValueError("llama_4_scaling_beta needs original_max_position_embeddings")


class Config(mistral.Config, frozen=True, kw_only=True):
    vocab_size: Count = 131072
    num_hidden_layers: Count = 34
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = None
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        stated = config.get("rope_parameters") or config.get("rope_scaling")
        return config if stated else config | {"rope_parameters": _DEFAULT_ROPE}

    @property
    def position_scale(self) -> tuple[float, int] | None:
        for rope in (self.rope_scaling, self.rope_parameters):
            if rope and rope.llama_4_scaling_beta and rope.original_max_position_embeddings:
                return rope.llama_4_scaling_beta, rope.original_max_position_embeddings
        return None


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    mixer = SelfAttention(weights, config, index)
    mixer.attention = replace(mixer.attention, position_scale=config.position_scale)
    return PreNormLayer(weights, config, index, mixer, read_mlp(weights, config, index))


class Ministral3(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
