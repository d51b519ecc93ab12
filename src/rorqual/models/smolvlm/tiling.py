"""An image is stretched over a grid of square tiles, and then shown whole in one more."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rorqual.core.errors import StartupError
from rorqual.core.request import Image
from rorqual.images.decoding import decode
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.smolvlm.config import Config, ProcessorConfig
from rorqual.models.towers import Size

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True)
class Tiling:
    processor: ProcessorConfig
    tile_rows: int  # That the encoder gives for one tile.
    token = "<image>"

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config, processor = Config.read(checkpoint), ProcessorConfig.read(checkpoint)
        if processor.max_image_size.longest_edge != config.vision_config.image_size:
            raise StartupError(
                f"{checkpoint.name}: a max_image_size other than the tower's image_size "
                "is not supported"
            )
        return cls(processor, (config.vision_config.grid // config.scale_factor) ** 2)

    def spell(self, image: Image) -> str:
        rows = self.token * self.tile_rows
        across, down = self._grid(image)
        lines = [
            "".join(f"{_AROUND}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(across)) + "\n"
            for y in range(down if across * down > 1 else 0)
        ]
        return "\n".join(filter(None, ("".join(lines), f"{_AROUND}{_WHOLE}{rows}{_AROUND}")))

    def tiles(self, image: Image) -> Iterator[NDArray[np.uint8]]:
        """Cut it into [side, side, 3] tiles. Each step resamples, so none can be left out."""
        side, resample = self._side, self.processor.resample
        across, down = self._grid(image)
        pixels = decode(image.file).resize(self._fitted(image), resample)
        pixels = pixels.resize((across * side, down * side), resample)
        if across * down > 1:
            for strip in np.split(np.asarray(pixels), down):
                yield from np.split(strip, across, axis=1)
        yield np.asarray(pixels.resize((side, side), resample))

    @property
    def _side(self) -> int:
        return self.processor.max_image_size.longest_edge

    def _fitted(self, image: Image) -> Size:
        """Give the size with the longer side at its set length, and the other even."""
        long = self.processor.size.longest_edge
        width, height = _scaled((image.width, image.height), long)
        if image.width >= image.height:
            return long, max(1, height + height % 2)
        return max(1, width + width % 2), long

    def _grid(self, image: Image) -> Size:
        if image.coarse or not self.processor.do_image_splitting:
            return 1, 1
        fitted, side = self._fitted(image), self._side
        width, height = _scaled(fitted, math.ceil(max(fitted) / side) * side)
        return max(1, math.ceil(width / side)), max(1, math.ceil(height / side))


def _scaled(size: Size, long: int) -> Size:
    """Scale a size with transformers' rounding, since one pixel can mean another row of tiles."""
    width, height = size
    aspect = width / height
    return (long, int(long / aspect)) if width >= height else (int(long * aspect), long)
