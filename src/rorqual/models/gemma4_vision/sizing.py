"""Every image is scaled to about the same number of cells: squares of patches, a token each."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import msgspec
import numpy as np

from rorqual.backends.step import Floats
from rorqual.core.errors import StartupError
from rorqual.core.request import Image
from rorqual.images.decoding import decode
from rorqual.models.config import Epsilon
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count, Positive
from rorqual.models.towers import PixelConfig, Size, check_equal, promises_images, read_processor
from rorqual.models.vision import convert_settings

_COARSE_TOKENS = 70  # The least that the model was trained with.


class CellConfig(msgspec.Struct, frozen=True):
    """The settings that both of the family's towers have."""

    patch_size: Count = 16
    pooling_kernel_size: Count = 3  # The patches along a cell's side.
    rms_norm_eps: Epsilon = 1e-6

    @property
    def longest_side(self) -> int:
        """The most cells in a line that the tower has positions for."""
        raise NotImplementedError


class ProcessorConfig(PixelConfig, frozen=True):
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    image_std: tuple[Positive, Positive, Positive] = (1.0, 1.0, 1.0)
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


@dataclass(frozen=True)
class Sizing:
    config: CellConfig
    processor: ProcessorConfig
    token = "<|image|>"

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, config_type: type[CellConfig], tensors: tuple[str, ...]
    ) -> Self | None:
        if not promises_images(checkpoint, tensors):
            return None
        source = f"{checkpoint.name}: config.json's vision_config"
        config = convert_settings(checkpoint.config["vision_config"], config_type, source)
        given, file = read_processor(checkpoint)
        processor = convert_settings(given, ProcessorConfig, source := f"{checkpoint.name}: {file}")
        check_equal(
            source,
            patch_size=(processor.patch_size, config.patch_size),
            pooling_kernel_size=(processor.pooling_kernel_size, config.pooling_kernel_size),
        )
        if processor.max_soft_tokens > config.longest_side:
            raise StartupError(f"{source}: max_soft_tokens exceeds the vision tower's positions")
        return cls(config, processor)

    @property
    def most_tokens(self) -> int:
        return self.processor.max_soft_tokens

    @property
    def side(self) -> int:
        """A cell's side, in pixels."""
        return self.config.patch_size * self.config.pooling_kernel_size

    def spell(self, image: Image) -> str:
        return f"<|image>{self.token * math.prod(self.cells(image))}<image|>"

    def cells(self, image: Image) -> Size:
        """Fit a grid with transformers' order of arithmetic: a last bit can cost a whole line."""
        width, height, side = image.width, image.height, self.side
        most = _COARSE_TOKENS if image.coarse else self.most_tokens
        scale = math.sqrt(most * side**2 / (width * height))
        across, down = int(scale * width / side), int(scale * height / side)
        if not down:
            return min(width // height, most), 1
        return (across, down) if across else (1, min(height // width, most))

    def pixels(self, image: Image) -> Floats:
        """Give [height, width, 3]."""
        width, height = (count * self.side for count in self.cells(image))
        resized = decode(image.file).resize((width, height), self.processor.resample)
        return self.processor.normalise(np.asarray(resized))
