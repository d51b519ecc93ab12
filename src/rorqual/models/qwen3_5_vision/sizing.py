"""An image is stretched a little to fit whole cells, which are squares of patches, a token each."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import msgspec
import numpy as np

from rorqual.backends.step import Floats
from rorqual.core.errors import StartupError
from rorqual.core.request import Image
from rorqual.images.decoding import decode
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count, Positive, Theta
from rorqual.models.towers import (
    MOST_PATCHES,
    PixelConfig,
    Size,
    check_equal,
    promises_images,
    read_processor,
    squares,
)
from rorqual.models.vision import convert_settings

FIRST_TENSOR = "model.visual.patch_embed.proj.weight"
# Checkpoints allow 16,384, and the tower's work grows with the square of that.
_MOST_TOKENS = 1280
_COARSE_TOKENS = 256


class AxialRope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Theta = 10000.0


class VisionConfig(msgspec.Struct, frozen=True):
    depth: Count = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    num_heads: Count = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    spatial_merge_size: Count = 2  # The patches along a cell's side.
    temporal_patch_size: Count = 2  # An image counts as so many equal frames of a video.
    num_position_embeddings: Count = 2304
    rope_parameters: AxialRope | None = None
    deepstack_visual_indexes: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.deepstack_visual_indexes:
            raise ValueError("deepstack_visual_indexes is not supported")
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size must be a multiple of 4 times num_heads")


class _Settings(msgspec.Struct):
    vision_config: VisionConfig


class Areas(msgspec.Struct, frozen=True):
    """The least and the most pixels of an image, whatever their names suggest."""

    shortest_edge: Count = 56 * 56
    longest_edge: Count = 28 * 28 * 1280


class ProcessorConfig(PixelConfig, frozen=True):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    size: Areas | None = None
    min_pixels: Count | None = None  # These two overrule `size`.
    max_pixels: Count | None = None
    patch_size: Count = 14
    merge_size: Count = 2
    temporal_patch_size: Count = 2


@dataclass(frozen=True)
class Sizing:
    config: VisionConfig
    processor: ProcessorConfig
    token = "<|image_pad|>"

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self | None:
        if not promises_images(checkpoint, (FIRST_TENSOR,)):
            return None
        settings = convert_settings(checkpoint.config, _Settings, f"{checkpoint.name}: config.json")
        config, (given, file) = settings.vision_config, read_processor(checkpoint)
        processor = convert_settings(given, ProcessorConfig, source := f"{checkpoint.name}: {file}")
        check_equal(
            source,
            patch_size=(processor.patch_size, config.patch_size),
            merge_size=(processor.merge_size, config.spatial_merge_size),
            temporal_patch_size=(processor.temporal_patch_size, config.temporal_patch_size),
        )
        sizing = cls(config, processor)
        if not 0 < sizing.most_patches <= MOST_PATCHES:
            raise StartupError(
                f"{source}: max_pixels or size must allow from one token to {MOST_PATCHES} patches"
            )
        return sizing

    @property
    def most_tokens(self) -> int:
        return self._most_pixels // self._side**2

    @property
    def most_patches(self) -> int:
        return self.most_tokens * self.config.spatial_merge_size**2

    def spell(self, image: Image) -> str:
        return self.token * math.prod(self.cells(image))

    def cells(self, image: Image) -> Size:
        """Fit a grid with transformers' order of arithmetic: a last bit can cost a whole line."""
        side, sides, area = self._side, (image.width, image.height), image.width * image.height
        most = self._most_pixels
        if image.coarse:
            most = min(most, _COARSE_TOKENS * side**2)
        least = min(self.processor.min_pixels or self._areas.shortest_edge, most)
        across, down = (round(each / side) for each in sides)
        if across * down * side**2 > most:
            across, down = (max(int(each / math.sqrt(area / most) / side), 1) for each in sides)
        elif across * down * side**2 < least:
            across, down = (math.ceil(each * math.sqrt(least / area) / side) for each in sides)
        # A strip that had to be widened to one cell is shortened in return.
        room = most // side**2
        if across >= down:
            return min(across, room // down), down
        return across, min(down, room // across)

    def patches(self, image: Image) -> Floats:
        """Give [down, across, (channel, y, x)]."""
        width, height = (count * self._side for count in self.cells(image))
        pixels = np.asarray(decode(image.file).resize((width, height), self.processor.resample))
        patch = self.config.patch_size
        cut = squares(self.processor.normalise(pixels), patch)
        return cut.swapaxes(1, 2).reshape(height // patch, width // patch, -1)

    @property
    def _side(self) -> int:
        """A cell's side, in pixels."""
        return self.config.patch_size * self.config.spatial_merge_size

    @property
    def _areas(self) -> Areas:
        return self.processor.size or Areas()

    @property
    def _most_pixels(self) -> int:
        usual = min(self._areas.longest_edge, _MOST_TOKENS * self._side**2)
        return self.processor.max_pixels or usual
