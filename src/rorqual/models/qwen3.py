"""Qwen3: Llama with a norm on each head's query and key."""

from functools import partial

from rorqual.models.decoder import Decoder, read_dense_layer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.qwen2 import QwenConfig
from rorqual.models.rope import Count


class Config(QwenConfig, frozen=True, kw_only=True):
    head_dim: Count | None = 128


class Qwen3(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        read_layer = partial(read_dense_layer, head_norms=True)
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
