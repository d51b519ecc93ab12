"""GGUF's quantised types: how their blocks lie in a file, and the numbers that they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Numbers:
    """The parts of some blocks, with the blocks' axes first. No value is rounded."""

    codes: Array  # Unsigned, one byte for each weight.
    scales: tuple[Array, ...]  # float16, one of each for a block: the scale, then any minimum.
    steps: Array | None = None  # [..., 8, 2]: two small integers for each 32 weights.


@dataclass(frozen=True)
class BlockType:
    weights: int
    dtype: np.dtype[Any]
    split: Callable[[Array], Numbers]


def _fields(data: Array, width: int, run: int) -> Array:
    """Each `run` bytes give their lowest `width` bits, then the next lowest, and so on."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields: Array = (runs >> shifts) & np.uint8(2**width - 1)
    return fields.reshape(*data.shape[:-1], -1)


def _split_8(blocks: Array) -> Numbers:
    return Numbers(blocks["signed"] ^ 0x80, (blocks["scale"],))


def _split_4(blocks: Array) -> Numbers:
    return Numbers(_fields(blocks["low"], 4, 16), (blocks["scale"],))


def _split_5(blocks: Array) -> Numbers:
    codes = _fields(blocks["low"], 4, 16) | _fields(blocks["high"], 1, 1) << 4
    return Numbers(codes, (blocks["scale"],))


def _split_shifted(blocks: Array) -> Numbers:
    codes = _fields(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes |= _fields(blocks["high"], 1, 32) << 4
    # Eight bytes hold the first four 6-bit scales and minimums, and in their spare bits the tops
    # of the last four, whose nibbles follow.
    first, nibbles = blocks["steps"][..., :8], _fields(blocks["steps"][..., 8:], 4, 4)
    halves = [each.reshape(*blocks.shape, 2, 4) for each in (first & 63, nibbles | first >> 6 << 4)]
    steps = np.concatenate(halves, axis=-1).swapaxes(-1, -2)
    return Numbers(codes, (blocks["scale"], blocks["min"]), steps)


def _split_6(blocks: Array) -> Numbers:
    codes = _fields(blocks["low"], 4, 64) | _fields(blocks["high"], 2, 32) << 4
    return Numbers(codes, (blocks["scale"],), blocks["steps"].reshape(*blocks.shape, 8, 2))


def _layout(**sizes: int | None) -> np.dtype[Any]:
    """Fields of so many bytes. None is a float16."""
    return np.dtype([(name, "u1", size) if size else (name, "<f2") for name, size in sizes.items()])


BLOCK_TYPES = {
    "Q8_0": BlockType(32, _layout(scale=None, signed=32), _split_8),
    "Q5_0": BlockType(32, _layout(scale=None, high=4, low=16), _split_5),
    "Q4_0": BlockType(32, _layout(scale=None, low=16), _split_4),
    "IQ4_NL": BlockType(32, _layout(scale=None, low=16), _split_4),
    "Q4_K": BlockType(256, _layout(scale=None, min=None, steps=12, low=128), _split_shifted),
    "Q5_K": BlockType(
        256, _layout(scale=None, min=None, steps=12, high=32, low=128), _split_shifted
    ),
    "Q6_K": BlockType(256, _layout(low=128, high=64, steps=16, scale=None), _split_6),
}
