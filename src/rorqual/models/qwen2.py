"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from rorqual.models.config import Index, WindowedConfig
from rorqual.models.decoder import Decoder, read_dense_layer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count


class QwenConfig(WindowedConfig, frozen=True, kw_only=True):
    """What all Qwen families share."""

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    max_window_layers: Index = 28

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config if config.get("use_sliding_window") else config | {"sliding_window": None}

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Config(QwenConfig, frozen=True, kw_only=True):
    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Accept configs that spell out the three biases. The output never has one."""
        return super().arrange(config) | {"attention_bias": False}

    @property
    def qkv_bias(self) -> bool:
        return True


class Qwen2(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_dense_layer)
