"""An image is fitted to a grid of patches. Squares of patches, or cells, become its tokens."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
import numpy as np

from rorqual.backends.step import Floats
from rorqual.core.errors import StartupError
from rorqual.core.request import Image
from rorqual.images.decoding import decode
from rorqual.models.config import Index
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count, Theta
from rorqual.models.towers import MOST_PATCHES, Size
from rorqual.models.vision import convert_settings, read_beside

_GREY, _BICUBIC = 127, 3


class VisionConfig(msgspec.Struct, frozen=True):
    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    intermediate_size: Count
    patch_size: Count
    rope_theta: Theta
    downsample_ratio: Count  # The patches along a cell's side.
    max_image_tokens: Annotated[int, msgspec.Meta(ge=4)]
    min_pixels: Index
    max_wh_ratio: None = None

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("hidden_size must be a multiple of 4 times num_attention_heads")
        if self.most_patches > MOST_PATCHES:
            raise ValueError(f"max_image_tokens must not allow over {MOST_PATCHES} patches")

    @property
    def most_patches(self) -> int:
        return self.max_image_tokens * self.downsample_ratio**2


class _Settings(msgspec.Struct):
    vision_config: VisionConfig
    image_token_id: Index


@dataclass(frozen=True)
class Sizing:
    config: VisionConfig
    token: str

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self | None:
        if not checkpoint.config.get("vision_config") or _tower_was_dropped(checkpoint):
            return None
        settings = convert_settings(checkpoint.config, _Settings, f"{checkpoint.name}: config.json")
        match read_beside(checkpoint, "tokenizer.json"):
            case {"added_tokens": list(added)}:
                for each in added:
                    match each:
                        case {"id": settings.image_token_id, "content": str(token)}:
                            return cls(settings.vision_config, token)
        raise StartupError(
            f"{checkpoint.name}: image_token_id is {settings.image_token_id}, "
            "which is no special token of tokenizer.json"
        )

    def spell(self, image: Image) -> str:
        return self.token * self._tokens(self.grid(image))

    def grid(self, image: Image) -> Size:
        """Give the grid in patches. A coarse image has the least area that the model takes."""
        config, width, height = self.config, image.width, image.height
        if width * height < config.min_pixels or (image.coarse and config.min_pixels):
            scale = math.sqrt(config.min_pixels / (width * height))
            width, height = max(1, int(width * scale)), max(1, int(height * scale))
        grid = math.ceil(width / config.patch_size), math.ceil(height / config.patch_size)
        fits = self._tokens(grid) <= config.max_image_tokens
        return grid if fits else self._largest_grid(width, height)

    def pixels(self, image: Image) -> Floats:
        """Give [height, width, 3], from -1 to 1. The image keeps its shape, centred on grey."""
        width, height = (side * self.config.patch_size for side in self.grid(image))
        if image.width / image.height > width / height:
            across, down = width, max(1, round(image.height / image.width * width))
        else:
            across, down = max(1, round(image.width / image.height * height)), height
        left, top = round((width - across) / 2), round((height - down) / 2)
        canvas = np.full((height, width, 3), _GREY, np.float32)
        fitted = decode(image.file).resize((across, down), _BICUBIC)
        canvas[top : top + down, left : left + across] = np.asarray(fitted)
        return canvas / np.float32(127.5) - np.float32(1)

    def _tokens(self, grid: Size) -> int:
        """Count an image's tokens: one for each cell and each line's end, and two around them."""
        across, down = (math.ceil(side / self.config.downsample_ratio) for side in grid)
        return down * (across + 1) + 2

    def _largest_grid(self, width: int, height: int) -> Size:
        """Fit a grid with the publisher's order of arithmetic: a last bit can cost a whole line."""
        ratio, patch = self.config.downsample_ratio, self.config.patch_size
        room, tallness = self.config.max_image_tokens - 2, height / width
        across = math.sqrt(room / tallness + 0.25) - 0.5  # In cells, with which it fills the room.
        down = across * tallness
        if across < 1:
            return ratio, room // 2 * ratio
        if down < 1:
            return (room - 1) * ratio, ratio
        scale = min(int(across) * ratio * patch / width, int(down) * ratio * patch / height)
        return max(1, int(width * scale / patch)), max(1, int(height * scale / patch))


def _tower_was_dropped(checkpoint: Checkpoint) -> bool:
    """Say, from the index alone, whether a conversion kept the tower's settings but no weights."""
    names = read_beside(checkpoint, "model.safetensors.index.json").get("weight_map")
    return isinstance(names, dict) and not any(name.startswith("vision.") for name in names)
