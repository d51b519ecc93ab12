"""Mistral: Llama's layers, which may see only a window."""

from typing import ClassVar

from rorqual.models.config import Allowed, WindowedConfig
from rorqual.models.decoder import Decoder, read_dense_layer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count


class Config(WindowedConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {"attention_bias": (False,)}

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072


class Mistral(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_dense_layer)
