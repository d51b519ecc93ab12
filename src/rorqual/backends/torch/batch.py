"""The chunks of one forward pass, and how they are cut when memory is short."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.step import LOOKBACK, Chunk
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
            first, second = ([part] for part in _cut(self.chunks[0], at))
        else:
            return None
        cut = sum(len(chunk.tokens) for chunk in first)
        return (
            Batch(first, [row for row in self.reads if row < cut]),
            Batch(second, [row - cut for row in self.reads if row >= cut]),
        )


NOTHING = Batch((), ())


def _where_to_cut(chunk: Chunk) -> int:
    """Find the place nearest its middle that parts no tokens which see each other, or give 0."""
    count, spans = len(chunk.tokens), chunk.image_spans
    places = (at for at in range(1, count) if not any(a < chunk.start + at < b for a, b in spans))
    return 0 if chunk.bidirectional else min(places, key=lambda at: abs(at - count // 2), default=0)


def _cut(chunk: Chunk, at: int) -> tuple[Chunk, Chunk]:
    ids = [-1 if i in chunk.embeddings else token for i, token in enumerate(chunk.tokens[:at])]
    early = {i: row for i, row in chunk.embeddings.items() if i < at}
    late = {i - at: row for i, row in chunk.embeddings.items() if i >= at}
    rest = replace(chunk, tokens=chunk.tokens[at:], start=chunk.start + at, embeddings=late)
    rest.before = [*chunk.before, *ids][-LOOKBACK:]
    # A cut among the tentative tokens leaves the earlier ones in the log, and still tentative.
    rest.pending = logged = max(chunk.tentative - len(rest.tokens), 0)
    first = replace(chunk, tokens=chunk.tokens[:at], embeddings=early, tentative=logged)
    first.rope_positions, rest.rope_positions = chunk.rope_positions[:at], chunk.rope_positions[at:]
    return first, rest
