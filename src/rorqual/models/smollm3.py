"""SmolLM3: Llama without RoPE in every fourth layer."""

from typing import Any, Literal

from rorqual.models.blocks import SelfAttention, read_mlp
from rorqual.models.config import WindowedConfig
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count, Positive, RopeConfig


class Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    mlp_bias: bool = False
    rope_theta: Positive = 2e6
    no_rope_layers: list[Literal[0, 1]] | None = None  # Despite the name, 1 stands for RoPE.
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Count | None = None

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config if config.get("use_sliding_window") else config | {"sliding_window": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each of num_hidden_layers")

    def slides_by_default(self, layer: int) -> bool:
        return self.rope_of(layer) is None

    def rope_of(self, layer: int) -> RopeConfig | None:
        if self.no_rope_layers:
            return self.rope if self.no_rope_layers[layer] else None
        return self.rope if (layer + 1) % self.no_rope_layer_interval else None


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    attention = SelfAttention(weights, config, index)
    mlp = read_mlp(weights, config, index, bias=config.mlp_bias)
    return PreNormLayer(weights, config, index, attention, mlp)


class SmolLm3(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
