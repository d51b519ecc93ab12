"""Lays a step out as arrays. The host computes every index, so it never waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.ops import LastRows, Rope
from rorqual.backends.step import LOOKBACK, Chunk
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.engram import NgramTable
from rorqual.backends.torch.operands import TILE_TOKENS, Span
from rorqual.backends.tracer import Graph, RowSet, find, states_of

_ROW_STEP = 16
_LEAST_TABLE = 8


class BatchShape(NamedTuple):
    """The sizes that the host reads while it queues a pass, besides the arrays' shapes."""

    counts: tuple[int, int, int]  # By `RowSet`.
    longest: int  # No chunk has more tokens.


@dataclass(frozen=True)
class Batch:
    chunks: Sequence[Chunk]
    reads: Sequence[int]  # Rows, counted over the chunks, in rising order.

    @property
    def rows(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)

    def order(self) -> tuple[NDArray[np.intp], tuple[int, int, int]]:
        """Give its rows in the order of `RowSet`, and the count of each set."""
        lengths = [len(chunk.tokens) for chunk in self.chunks]
        late_from = np.cumsum([0, *lengths[:-1]]) + [c.decoder_start - c.start for c in self.chunks]
        sets = np.where(np.arange(self.rows) < late_from.repeat(lengths), RowSet.ALL, RowSet.LATE)
        sets[list(self.reads)] = RowSet.READ
        counts = (len(self.reads), int((sets < RowSet.ALL).sum()), len(sets))
        return np.argsort(sets, kind="stable"), counts

    def rehearsal(self, cache: Cache) -> "Batch":
        """Give the same batch on the spare blocks, where running it leaves no trace."""
        block = cache.recurrent_spare
        chunks = [
            replace(chunk, pages=(), window_pages=(), recurrent_block=block, snapshots={})
            for chunk in self.chunks
        ]
        return Batch(chunks, self.reads)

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


class Indexing:
    """Computes a batch's block tables and indices, with its rows in the order of `RowSet`."""

    def __init__(self, cache: Cache, graph: Graph, tables: Sequence[NgramTable]) -> None:
        self._cache, self._tables = cache, tables
        self._windows = sorted({state.window for state in states_of(graph) if state.window})
        self._has_axes = any(rope.axes for rope in find(Rope, graph))
        self._delays = bool(find(LastRows, graph))

    def lay_out(self, batch: Batch, rounded: bool) -> tuple[BatchShape, dict[str, NDArray[Any]]]:
        """Give the batch's arrays, padded to a shape that a CUDA graph reuses if `rounded`."""
        chunks, reads, cache = list(batch.chunks), list(batch.reads), self._cache
        longest = max(len(chunk.tokens) for chunk in chunks)
        width = max(_pages_of(chunk) for chunk in chunks)
        if rounded:
            rows = min(_power_of_two(len(reads)), len(reads) + -len(reads) % _ROW_STEP)
            spare = Chunk([0], 0, [cache.spare], [cache.window_spare])
            spare.recurrent_block = cache.recurrent_spare
            chunks += [spare] * (rows - len(reads))
            reads, longest = list(range(rows)), _power_of_two(longest)
            width = max(_power_of_two(width), _LEAST_TABLE)

        lengths = [len(chunk.tokens) for chunk in chunks]
        rows, firsts = sum(lengths), np.cumsum([0, *lengths[:-1]])
        own = np.repeat(np.arange(len(chunks)), lengths)
        facts = [
            (c.start, len(c.tokens), c.attention_start, c.kept, c.bidirectional, c.decoder_start)
            for c in chunks
        ]
        start, length, attention_start, kept, bidirectional, decoder_start = np.array(facts)[own].T
        positions = start + np.arange(rows) - firsts[own]
        order, counts = Batch(chunks, reads).order()

        embeddings = [
            (first + index, row)
            for first, chunk in zip(firsts, chunks, strict=True)
            for index, row in chunk.embeddings.items()
        ]
        numbers = np.full(rows, -1)
        numbers[[place for place, _ in embeddings]] = np.arange(len(embeddings))
        height = rows if rounded else len(chunks)
        tables = {"block tables": _table([c.pages for c in chunks], height, width, cache.spare)}
        pages = tables["block tables"][own, positions // PAGE_TOKENS]
        by_row = {
            "tokens": np.concatenate([chunk.tokens for chunk in chunks]),
            "positions": positions,
            "offsets": positions % PAGE_TOKENS,
            "pages": np.where(positions < kept, cache.spare, pages),
            "chunks": own,
            "image rows": numbers,
            "attention starts": attention_start,
            "late begins": np.minimum(decoder_start, positions),
            "begins 0": np.where(bidirectional, attention_start, 0),
            "ends": np.where(bidirectional, start + length, positions + 1),
        }
        if self._windows:
            lists = [chunk.window_pages for chunk in chunks]
            tables["window tables"] = _table(lists, height, width, cache.window_spare)
            by_row["window pages"] = tables["window tables"][own, positions // PAGE_TOKENS]
            by_row["window ends"] = ends = by_row["ends"].copy()
            for number, chunk in enumerate(chunks):
                for first, after in chunk.image_spans:
                    ends[(own == number) & (first <= positions) & (positions < after)] = after
        for window in self._windows:
            first_key = np.where(bidirectional, start, positions + 1) - window
            by_row[f"begins {window}"] = np.maximum(attention_start, first_key)
        if self._has_axes:
            by_row["rope positions"] = axes = positions[:, None].repeat(3, 1)
            for first, chunk in zip(firsts, chunks, strict=True):
                if chunk.rope_positions:
                    axes[first : first + len(chunk.tokens)] = chunk.rope_positions
        if self._delays:
            earlier = np.argsort(order)[np.arange(rows) - 1]
            by_row["rows before"] = np.where(positions > start, earlier, -1)
            page_before = np.maximum(positions - 1, 0) // PAGE_TOKENS
            by_row["pages before"] = tables["block tables"][own, page_before]
            end = np.minimum(start + length, (positions // PAGE_TOKENS + 1) * PAGE_TOKENS)
            is_last = positions >= end - LastRows.count
            by_row["last rows' pages"] = np.where(is_last, by_row["pages"], cache.spare)
        if cache.has_recurrent:
            tables["spans"], by_row["snapshots"] = recurrent_spans(chunks, height)

        tiles = tile_bounds(lengths)
        tiles += [(0, 0)] * (rows - len(tiles) if rounded else 0)
        indices = {name: each[order] for name, each in by_row.items()}
        indices |= tables | {"order": np.argsort(order), "tiles": np.array(tiles)}
        if 0 < len(reads) < rows:  # For attention that caches nothing.
            read_tiles = tile_bounds(np.bincount(own[reads]).tolist())
            indices |= {"read order": np.arange(len(reads)), "read tiles": np.array(read_tiles)}
        arrays: dict[str, NDArray[Any]] = {
            name: each.astype(np.int32, copy=False) for name, each in indices.items()
        }
        if embeddings:
            arrays["embeddings"] = np.array([row for _, row in embeddings], np.float32)
        for table in self._tables:
            arrays[table.name] = np.concatenate([table.rows(c) for c in chunks])[order]
        return BatchShape(counts, longest), arrays


def tile_bounds(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Give the first row and the count of each tile, for chunks of these lengths."""
    return [
        (end - count + at, min(TILE_TOKENS, count - at))
        for end, count in zip(accumulate(lengths), lengths, strict=True)
        for at in range(0, count, TILE_TOKENS)
    ]


def recurrent_spans(
    chunks: Sequence[Chunk], height: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Give the `table` and the `snapshots` of `Spans`, with the rows in their chunks' order."""
    table, first = np.zeros((height, len(Span._fields)), np.int32), 0
    snapshots = np.full(sum(len(chunk.tokens) for chunk in chunks), -1, np.int32)
    for row, chunk in zip(table, chunks, strict=False):
        start, end = chunk.start, chunk.start + len(chunk.tokens)
        base, settled = start - chunk.pending, end - chunk.tentative
        row[:] = Span(chunk.recurrent_block, first, base, start, settled, end)
        for at, block in chunk.snapshots.items():
            if start < at <= end:  # Others belong to the rest of a chunk that was cut.
                snapshots[first + at - start - 1] = block
        first += len(chunk.tokens)
    return table, snapshots


def _pages_of(chunk: Chunk) -> int:
    return -(-(chunk.start + len(chunk.tokens)) // PAGE_TOKENS)


def _table(lists: list[Sequence[int]], height: int, width: int, spare: int) -> NDArray[np.int32]:
    table = np.full((height, width), spare, np.int32)
    for row, pages in zip(table, lists, strict=False):
        row[: len(pages)] = pages[:width]
    return table


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
