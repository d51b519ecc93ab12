"""Where a model's weights lie. It holds no arrays: each back end loads them in its own format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

Dtype = str  # F32, F16, BF16, or one of `blocks.BLOCK_TYPES`.


@runtime_checkable
class InPlace(Protocol):
    """The `read` of a tensor that is its file's bytes as they are. Whatever wraps it is not one."""

    def in_place(self) -> NDArray[Any]:
        """Give the array without a copy, for one pass. A write to the file would reach it."""

    def evict(self) -> None:
        """Have the system drop these bytes from its page cache."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array in a checkpoint, read only when a back end needs it."""

    name: str
    shape: tuple[int, ...]
    dtype: Dtype
    file: Path  # The shard that holds it.
    read: Callable[[], NDArray[Any]]  # For a quantised type, the last axis is of blocks.
    final: bool = False  # Its precision was chosen for serving, so by default it is kept.
    # One of a stack of matrices, where that can be read without the others.
    item: Callable[[int], "Tensor"] | None = None
    map: Callable[[], NDArray[Any]] | None = None  # As `read`, but it stays in its file.
    other_files: tuple[Path, ...] = ()  # Those of what it is joined with, such as its scales.
    offset: int = 0  # Where the bytes that it is made from start in its shard.
    recipe: str = ""  # The settings that its values depend on, beside its files' content.

    @property
    def files(self) -> tuple[Path, ...]:
        return self.file, *self.other_files


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear map: the parts, each [outputs, inputs], stacked along their outputs.

    In a stack of maps, such as experts, every part and bias has one more leading axis. A gated map
    holds all its gate outputs, then as many up outputs.
    """

    parts: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] = ()  # None, or one [outputs] for each part.

    @property
    def experts(self) -> int:
        shape = self.parts[0].shape
        return shape[0] if len(shape) == 3 else 1

    @property
    def outputs(self) -> int:
        return sum(part.shape[-2] for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[-1]


@dataclass(frozen=True)
class Rope:
    """RoPE rotates channels i and i + len(frequencies) by position * frequencies[i] radians."""

    frequencies: tuple[float, ...]  # float32 values, the same on every machine.
    amplitude: float = 1.0
    # The tokens are a grid's cells in reading order, and each one's id is the grid's width. The
    # frequencies then serve twice: for the row, and then for the column.
    planar: bool = False
    # For M-RoPE: which of the three axes of `Chunk.rope_positions` each frequency follows.
    axes: tuple[int, ...] = ()
