"""Stretches of time, such as those in which workers were busy."""

from array import array

import numpy as np
from numpy.typing import NDArray


class Spans:
    def __init__(self) -> None:
        self._starts, self._ends = array("d"), array("d")

    def add(self, start: float, end: float) -> None:
        self._starts.append(start)
        self._ends.append(end)

    @property
    def seconds(self) -> float:
        return float(np.subtract(self._ends, self._starts).sum())

    def most_at_once(self) -> int:
        ended = np.searchsorted(np.sort(self._ends), np.sort(self._starts), side="right")
        return int((np.arange(1, len(ended) + 1) - ended).max(initial=0))

    def mean_between(self, edges: NDArray[np.float64]) -> NDArray[np.float64]:
        """Count how many are open, on average, from each edge to the next."""

        def since(timestamps: "array[float]") -> NDArray[np.float64]:
            ordered = np.sort(timestamps)
            passed = np.searchsorted(ordered, edges)
            return np.asarray(passed * edges - np.append(0.0, ordered.cumsum())[passed])

        return np.diff(since(self._starts) - since(self._ends)) / np.diff(edges)
