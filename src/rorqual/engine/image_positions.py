"""What a prompt's images do to the positions of its tokens, and to where its chunks may end."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class _Grid(NamedTuple):
    first: int
    end: int
    columns: int
    origin: int  # The position of its top left corner, on every axis.
    lag: int  # How far the positions of the text after it lie behind that text's places.


class RopePositions:
    """The positions of M-RoPE, as (time, row, column).

    Text has one position on all axes. An image's tokens lie on a grid from the next position on,
    so the image uses up only as many positions as its longer side has tokens.
    """

    def __init__(self, images: Iterable[tuple[Sequence[int], int]]) -> None:
        """Each image is the places of its tokens, and the columns of its grid."""
        self._grids, lag = list[_Grid](), 0
        for places, columns in images:
            origin, count = places[0] - lag, len(places)
            lag += count - max(columns, count // columns)
            self._grids.append(_Grid(places[0], places[0] + count, columns, origin, lag))
        self._firsts = [grid.first for grid in self._grids]

    def between(self, start: int, end: int) -> list[tuple[int, int, int]]:
        """Give the positions of some tokens, or none if no image has moved them."""
        moved = self._firsts and end > self._firsts[0]
        return [self.at(place) for place in range(start, end)] if moved else []

    def at(self, place: int) -> tuple[int, int, int]:
        if not (earlier := bisect_right(self._firsts, place)):
            return place, place, place
        first, end, columns, origin, lag = self._grids[earlier - 1]
        if place >= end:
            return place - lag, place - lag, place - lag
        row, column = divmod(place - first, columns)
        return origin, origin + row, origin + column


class Spans:
    """Runs of tokens that see those after them in the run, so that no chunk can end inside one.

    A chunk may begin inside one. The tokens before it were then computed with the whole run.
    """

    def __init__(self, runs: Iterable[Sequence[int]]) -> None:
        self._spans = [(places[0], places[-1] + 1) for places in runs]
        self._ends = [end for _, end in self._spans]

    def around(self, end: int) -> tuple[int, int]:
        """Give the nearest places where a chunk can end: at `end` or before, and at it or after."""
        at = bisect_right(self._ends, end)
        return self._spans[at] if at < len(self._spans) and self._spans[at][0] < end else (end, end)

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        """Give the spans that a chunk of these tokens has a part of."""
        return self._spans[bisect_right(self._ends, start) : bisect_right(self._ends, end)]
