"""What an operation sees of a step: its first so many rows, and their places in the cache."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.ops import RmsNorm, Rope
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.contract import Kernels
from rorqual.backends.torch.operands import Norm, Sight, Slots
from rorqual.backends.torch.weights import Weights


class View:
    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        cache: Cache,
        inputs: Mapping[str, Tensor],
        rows: int,
        longest: int,
        late: bool,
    ) -> None:
        self._kernels, self._weights, self._cache = kernels, weights, cache
        self._inputs, self._rows, self._longest, self._late = inputs, rows, longest, late
        self._angles: dict[tuple[Rope, int], Tensor] = {}

    def _each(self, name: str) -> Tensor:
        """What the step holds under this name for each row."""
        return self._inputs[name][: self._rows]

    def _slots(self, window: int | None) -> Slots:
        return Slots(self._each("window pages" if window else "pages"), self._each("offsets"))

    def _sight(self, window: int | None) -> Sight:
        tables = self._inputs["window tables" if window else "tables"]
        begins = self._each(f"begins {window or 0}")
        if self._late:
            begins = begins.maximum(self._each("late begins"))
        reach = window + self._longest if window else tables.shape[1] * PAGE_TOKENS
        return Sight(tables, self._each("chunks"), begins, self._each("ends"), reach)

    def _norm(self, norm: RmsNorm) -> Norm:
        return Norm(self._weights.vector(norm.gain), norm.epsilon)

    def _turns(self, rope: Rope, every: int = 1) -> Tensor:
        """Cosines and then sines, for the first position of each row's group of `every`."""
        if (rope, every) not in self._angles:
            places = [self._each("positions")]
            if every > 1:
                places = [places[0] // every * every]
            if rope.planar:
                width = self._each("tokens").clamp(min=1)
                places = [places[0] // width, places[0] % width]
            rates = self._weights.constant(rope, lambda: np.array(rope.frequencies, np.float32))
            angles = torch.cat([each[:, None].float() * rates for each in places], 1)
            self._angles[rope, every] = torch.cat([angles.cos(), angles.sin()], 1) * rope.amplitude
        return self._angles[rope, every]
