"""Rescales the channels between a layer norm and a linear map, so that 8 bits lose less.

A norm's result has a few channels that are many times larger than the rest, and that the map weighs
lightly. They would set the step of their whole block. Scaling each channel by the length of its
weights moves that size into the map, as SmoothQuant does, but needs no data to calibrate on.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from rorqual.backends.ops import Matrix, Tensor
from rorqual.backends.step import Floats
from rorqual.models.loaders.tensors import as_floats
from rorqual.models.towers import LayerNorm

_MOST_RATIO = 16  # Of a channel's scale to the median.


def smoothed(norm: LayerNorm, matrix: Matrix) -> tuple[LayerNorm, Matrix]:
    """Give a norm and a map that compute the same together."""

    @cache
    def scales() -> Floats:
        # Sums go row by row, so that no CPU rounds them otherwise.
        squares = sum(np.square(as_floats(part.read(), part)).sum(0) for part in matrix.parts)
        lengths = np.sqrt(squares)
        usual = np.median(lengths) or 1
        return np.asarray(np.clip(lengths / usual, 1 / _MOST_RATIO, _MOST_RATIO), np.float32)

    def scaled(tensor: Tensor, by: Callable[[Floats, Floats], Floats]) -> Tensor:
        return replace(
            tensor,
            dtype="F32",
            read=lambda: by(as_floats(tensor.read(), tensor), scales()),
            item=None,
            map=None,
            other_files=tuple(dict.fromkeys(file for part in matrix.parts for file in part.files)),
            recipe=f"{tensor.recipe} smoothed",
        )

    twin = copy.copy(norm)
    twin.gain, twin.bias = scaled(norm.gain, np.multiply), scaled(norm.bias, np.multiply)
    return twin, Matrix(tuple(scaled(part, np.divide) for part in matrix.parts), matrix.biases)
