"""The settings of the tower and of its image processor. Names and defaults are transformers'."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from rorqual.core.errors import StartupError
from rorqual.models.config import Epsilon
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count
from rorqual.models.towers import PixelConfig, read_processor
from rorqual.models.vision import convert_settings


class VisionConfig(msgspec.Struct, frozen=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    @property
    def grid(self) -> int:
        """The patches along a tile's side."""
        return self.image_size // self.patch_size


class Config(msgspec.Struct, frozen=True):
    text_config: dict[str, Any]
    vision_config: VisionConfig = VisionConfig()
    scale_factor: Count = 2  # A row stands for a square of patches with this side.
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if (kind := self.text_config.get("model_type", "llama")) != "llama":
            raise ValueError(f"text_config.model_type = {kind!r:.60} is not supported")
        if not self.vision_config.grid or self.vision_config.grid % self.scale_factor:
            raise ValueError("scale_factor must divide the patches along a side of image_size")

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        return convert_settings(checkpoint.config, cls, f"{checkpoint.name}: config.json")


class Edge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Annotated[int, Meta(ge=1, le=4096)]


class ProcessorConfig(PixelConfig, frozen=True):
    size: Edge = Edge(4 * 364)  # Of the whole image.
    max_image_size: Edge = Edge(364)  # Of a tile.
    resample: Literal[0, 1, 2, 3, 4, 5] = 1
    do_image_splitting: bool = True

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        given, file = read_processor(checkpoint)
        if not given:
            raise StartupError(f"{checkpoint.name} lacks {file}, which says how to size images")
        return convert_settings(given, cls, f"{checkpoint.name}: {file}")
