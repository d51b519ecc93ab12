"""The parts that vision towers share: their processors' settings, and their smallest networks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import Matrix, Network, Ops, T
from rorqual.backends.step import EncoderLoader, EncoderRunner, Floats
from rorqual.core.errors import StartupError
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.safetensors import INDEX
from rorqual.models.rope import Positive
from rorqual.models.vision import read_beside

log = logging.getLogger(__name__)

Size = tuple[int, int]  # Width and height.
MOST_PATCHES = 1 << 16  # The most rows that an encoder runner takes.


class PixelConfig(msgspec.Struct, frozen=True):
    """The settings that all of transformers' image processors have."""

    resample: Literal[0, 1, 2, 3, 4, 5] = 3  # Pillow's filters; 1 is Lanczos, and 3 bicubic.
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: Positive = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        for name in ("do_resize", "do_rescale"):
            if not getattr(self, name):
                raise ValueError(f"{name} = false is not supported")

    def normalise(self, pixels: NDArray[np.uint8]) -> Floats:
        levels = (np.arange(256) * self.rescale_factor).astype(np.float32)
        if not self.do_normalize:
            return levels.take(pixels)
        mean, deviation = np.array([self.image_mean, self.image_std], np.float32)
        tables = ((levels[:, None] - mean) / deviation).T
        return np.stack([table.take(pixels[..., i]) for i, table in enumerate(tables)], axis=-1)


def read_processor(checkpoint: Checkpoint) -> tuple[Any, str]:
    """Read the image processor's settings, which may be empty, and name their file.

    transformers 5 writes them into the whole processor's file.
    """
    if given := read_beside(checkpoint, file := "processor_config.json").get("image_processor"):
        return given, file
    return read_beside(checkpoint, file := "preprocessor_config.json"), file


def promises_images(checkpoint: Checkpoint, tensors: tuple[str, ...]) -> bool:
    """Say, without its weights, whether a checkpoint has a tower and a processor for it.

    Conversions often drop either. `tensors` are the names that may stand for the tower's.
    """
    if not checkpoint.config.get("vision_config") or not read_processor(checkpoint)[0]:
        return False
    names = read_beside(checkpoint, INDEX).get("weight_map")
    return not isinstance(names, dict) or any(each in names for each in tensors)


def note_text_only(checkpoint: Checkpoint) -> None:
    if checkpoint.config.get("vision_config"):
        log.warning(
            "%s reads only text: it lacks its vision tower's weights or preprocessor_config.json",
            checkpoint.name,
        )


def check_equal(source: str, **pairs: tuple[int, int]) -> None:
    """Refuse a processor's setting, the first of a pair, that differs from the tower's."""
    for name, (given, wanted) in pairs.items():
        if given != wanted:
            raise StartupError(f"{source}: {name} is {given}, but the vision tower has {wanted}")


def squares(plane: Floats, side: int) -> Floats:
    """Reshape [height, width, channels] to [squares, side * side, channels], in reading order."""
    height, width, channels = plane.shape
    split = plane.reshape(height // side, side, width // side, side, channels)
    return split.swapaxes(1, 2).reshape(-1, side * side, channels)


def map_rows(runner: EncoderRunner, rows: Floats) -> Floats:
    """Run a network that takes each row by itself. A row's further axes are flattened."""
    [mapped] = runner.run([0] * len(rows), rows.reshape(len(rows), -1))
    return mapped


def load_unrounded(backend: EncoderLoader, network: Network, rows: int) -> EncoderRunner:
    """Load a network that has so little of the work that rounding it would gain nothing."""
    return backend.load_encoder(network, rows, weights="stored")


class LayerNorm:
    def __init__(self, weights: Checkpoint, name: str, width: int, epsilon: float) -> None:
        self.gain = weights.tensor(f"{name}.weight", width)
        self.bias = weights.tensor(f"{name}.bias", width)
        self.epsilon = epsilon

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.layer_norm(x, self.gain, self.bias, self.epsilon)


@dataclass(frozen=True)
class Projection:
    matrix: Matrix

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        return [ops.linear(ops.input_embeddings(self.matrix.inputs), self.matrix)]


@dataclass(frozen=True)
class Table:
    """Rows that the host computes with. As a network, they are checked and digested like others."""

    matrix: Matrix

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        return [ops.embed(self.matrix)]
