"""Act-order: GPTQ may scatter the inputs that share a scale all along a row.

Such a matrix is described as floats, so whatever rearranges it is right. A product that takes it
as it is gathers its inputs group by group instead, and multiplies them by packed blocks.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rorqual.backends.blocks import Array, widen
from rorqual.backends.weights import Matrix, Tensor

_SLAB_ROWS = 256  # Widened at once.

# Several graphs may use one matrix, which a back end should load only once.
_sorted: WeakKeyDictionary[Matrix, tuple[Tensor, Matrix] | None] = WeakKeyDictionary()


@dataclass(frozen=True)
class ActOrder:
    """The `read` of such a tensor. A tensor that is derived from it has another."""

    blocks: Tensor  # With its columns sorted by group.
    order: Tensor  # The input of each of those columns.
    floats: np.dtype[Any]

    def __call__(self) -> Array:
        blocks, places = self.blocks.read(), self.order.read().argsort()
        result = np.empty(self.blocks.shape, self.floats)
        for first in range(0, len(blocks), _SLAB_ROWS):
            slab = slice(first, first + _SLAB_ROWS)
            result[slab] = widen(blocks[slab], self.blocks.dtype).take(places, axis=1)
        return result


def sorted_by_group(w: Matrix) -> tuple[Tensor, Matrix] | None:
    """Give the order in which to gather a map's inputs and its blocks, if its parts share one."""
    reads = [part.read for part in w.parts if isinstance(part.read, ActOrder)]
    if len(reads) == len(w.parts) and w not in _sorted:
        first, *others = (each.order.read() for each in reads)
        blocks = Matrix(tuple(each.blocks for each in reads), w.biases)
        agree = all(np.array_equal(first, each) for each in others)
        _sorted[w] = (reads[0].order, blocks) if agree else None
    return _sorted.get(w)
