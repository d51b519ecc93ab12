"""The chunks of one forward pass, and how they are cut when memory is short."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.step import Chunk, Floats
from rorqual.backends.tracer import RowSet


class BatchShape(NamedTuple):
    """The sizes from which those of all a pass's arrays follow."""

    counts: tuple[int, int, int]  # Of rows, by `RowSet`.
    chunks: int
    pages: int  # Of the longest block table.

    def holds(self, other: "BatchShape") -> bool:
        """Say if padding can give another this shape. It cannot part late rows from the rest."""
        (reads, _, rows), (least_reads, late, least_rows) = self.counts, other.counts
        has_rows = late == least_rows <= rows and least_reads <= reads
        return has_rows and other.chunks <= self.chunks and other.pages <= self.pages


@dataclass(frozen=True)
class Batch:
    chunks: Sequence[Chunk]
    reads: Sequence[int]  # Rows, counted over the chunks, in rising order.
    received: Sequence[Floats] = ()  # As in `Step`, with the rows of the whole step.
    first: int = 0  # Its first row, if it is a piece of a step.

    @cached_property
    def lengths(self) -> NDArray[np.intp]:
        return np.array([len(chunk.tokens) for chunk in self.chunks], np.intp)

    @cached_property
    def firsts(self) -> NDArray[np.intp]:
        """Each chunk's first row."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def order(self) -> tuple[NDArray[np.intp], tuple[int, int, int]]:
        """Its rows in the order of `RowSet`, and the count of each set."""
        late_from = self.firsts + [c.decoder_start - c.start for c in self.chunks]
        is_early = np.arange(self.rows) < late_from.repeat(self.lengths)
        sets = np.where(is_early, RowSet.ALL, RowSet.LATE)
        sets[list(self.reads)] = RowSet.READ
        counts = (len(self.reads), int((sets < RowSet.ALL).sum()), len(sets))
        return np.argsort(sets, kind="stable"), counts

    @cached_property
    def shape(self) -> BatchShape:
        end = max((chunk.start + len(chunk.tokens) for chunk in self.chunks), default=1)
        return BatchShape(self.order[1], len(self.chunks), -(-end // PAGE_TOKENS))

    def halves(self) -> tuple["Batch", "Batch"] | None:
        """Split it into two batches that compute the same, if that can be done."""
        if len(self.chunks) > 1:
            middle = len(self.chunks) // 2
            first, second = self.chunks[:middle], self.chunks[middle:]
        elif at := _where_to_cut(self.chunks[0]):
            first, second = ([part] for part in self.chunks[0].cut(at))
        else:
            return None
        cut = sum(len(chunk.tokens) for chunk in first)
        return (
            Batch(first, [row for row in self.reads if row < cut], self.received, self.first),
            Batch(
                second,
                [row - cut for row in self.reads if row >= cut],
                self.received,
                self.first + cut,
            ),
        )


NOTHING = Batch((), ())


def _where_to_cut(chunk: Chunk) -> int:
    """Find the place nearest its middle that parts no tokens which see each other, or give 0."""
    count = len(chunk.tokens)
    places = filter(chunk.can_cut, range(1, count))
    return min(places, key=lambda at: abs(at - count // 2), default=0)
