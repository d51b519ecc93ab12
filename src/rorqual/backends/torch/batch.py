"""The chunks of one forward pass, and how they are cut when memory is short."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


class Batch:
    """Chunks, with their rows end to end."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        reads: Sequence[int],
        received: Sequence[Floats] = (),
        first: int = 0,
    ) -> None:
        self.chunks = chunks
        self.reads = reads  # Rows, counted over the chunks, in rising order.
        self.received = received  # As in `Step`, with the rows of the whole step.
        self.first = first  # Its first row, if it is a piece of a step.
        self.tokens = [token for chunk in chunks for token in chunk.tokens]
        self.rows = rows = len(self.tokens)
        self.has_images = any(chunk.embeddings for chunk in chunks)
        self.lengths = lengths = np.array([len(chunk.tokens) for chunk in chunks], np.intp)
        self.firsts = lengths.cumsum() - lengths  # Each chunk's first row.
        starts = np.array([chunk.start for chunk in chunks], np.intp)
        self.positions = (starts - self.firsts).repeat(lengths) + np.arange(rows)

        is_early = self.positions < np.array([c.decoder_start for c in chunks]).repeat(lengths)
        sets = np.where(is_early, RowSet.ALL.value, RowSet.LATE.value)
        sets[list(reads)] = RowSet.READ.value
        counts = (len(reads), int(np.count_nonzero(sets < RowSet.ALL.value)), rows)
        self.order = sets.argsort(kind="stable")  # Its rows, in the order of `RowSet`.
        pages = int(self.positions.max(initial=0)) // PAGE_TOKENS + 1
        self.shape = BatchShape(counts, len(chunks), pages)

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
