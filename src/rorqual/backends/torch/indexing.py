"""Lays a batch out as arrays. The host computes every index, so it never waits for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.ops import Attention, LastRows, Rope
from rorqual.backends.sparse import Ngrams
from rorqual.backends.step import Chunk
from rorqual.backends.torch import planning
from rorqual.backends.torch.batch import Batch, BatchShape
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.contract import Kernels
from rorqual.backends.torch.engram import NgramTable
from rorqual.backends.torch.operands import PADDING, HeadShape, PlanLimits, Span
from rorqual.backends.tracer import Graph, RowSet, find, states_of

Arrays = dict[str, NDArray[Any]]


class PlanKey(NamedTuple):
    """All that the plan of a layer's attention depends on. Layers that are alike share one."""

    shape: HeadShape
    window: int | None
    selection: tuple[int, int] | None  # The size and the count of the blocks that a row selects.
    rows: int

    @classmethod
    def of(cls, attention: Attention, selection: tuple[int, int] | None, rows: int) -> "PlanKey":
        dim = attention.head_dim
        values = attention.mla.norm.gain.shape[0] if attention.mla else dim
        shape = HeadShape(attention.heads, attention.kv_heads, dim, values)
        return cls(shape, attention.window, selection, rows)

    def limits(self, kernels: Kernels, pages: int) -> PlanLimits:
        """Give the limits of its plan, for block tables of so many pages."""
        tokens, items, slots = kernels.plan_limits(self.shape, self.rows)
        spans = planning.count_spans(pages * PAGE_TOKENS)
        slots = min(slots, self.rows * spans) if spans > 1 else 0
        return PlanLimits(1 if self.selection else tokens, items if slots else 0, slots)


class Indexing:
    """Computes a batch's block tables and indices, with its rows in the order of `RowSet`."""

    def __init__(self, cache: Cache, kernels: Kernels, graph: Graph, sets: list[RowSet]) -> None:
        self._cache, self._kernels = cache, kernels
        self.ngram_tables = [NgramTable(each) for each in find(Ngrams, graph)]
        self._windows = sorted({state.window for state in states_of(graph) if state.window})
        # Unlike the other arrays, these have only the batch's own size.
        self.tables = ["block tables", *["window tables"] * bool(self._windows)]
        self._has_axes = any(rope.axes for rope in find(Rope, graph))
        self._delays = bool(find(LastRows, graph))
        self._received = dict(node.arguments for node in graph if node.name == "receive")
        self._sends = any(node.name == "send" for node in graph)
        self._pages, self._window_pages = _Tables(cache.spare), _Tables(cache.window_spare)
        self._plans: set[PlanKey] = set()  # With a `RowSet` for its rows.
        selections = {}
        for node, rows in zip(graph, sets, strict=True):
            if node.name == "select_blocks":
                _, index, count = node.arguments
                selections[node.results[0]] = (index.size, count)
            elif node.name in ("attend", "attend_cached", "attend_mla", "attend_selected"):
                selection = next(filter(None, map(selections.get, node.values)), None)
                self._plans.add(PlanKey.of(find(Attention, node)[0], selection, rows))

    def lay_out(self, batch: Batch, shape: BatchShape) -> Arrays:
        """Give the batch's arrays, padded to a shape. Padding is in the chunk after the last."""
        chunks, cache, order = batch.chunks, self._cache, batch.order
        by_row, whole = self._in_order_of_chunks(batch, shape)
        for rough in self._plans:
            key = rough._replace(rows=shape.counts[rough.rows])
            whole |= self._planned(key, batch, by_row, shape) if key.rows else {}
        fillers = {"chunks": len(chunks), "image rows": PADDING, "snapshots": -1, "step rows": -1}
        fillers |= dict.fromkeys(("pages", "pages before", "last rows' pages"), cache.spare)
        fillers["window pages"] = cache.window_spare
        rows = shape.counts[RowSet.ALL]
        arrays: Arrays = {
            name: _padded(each[order], rows, fillers.get(name, 0)) for name, each in by_row.items()
        }
        whole |= {"order": _padded(order.argsort(), rows), "read order": np.arange(rows)}
        arrays |= {name: each.astype(np.int32, copy=False) for name, each in whole.items()}
        if batch.has_images:
            embeddings = [row for chunk in chunks for row in chunk.embeddings.values()]
            arrays["embeddings"] = np.array(embeddings, np.float32)
        for table in self.ngram_tables:
            arrays[table.name] = found = np.zeros((rows, table.width), np.float32)
            if chunks:
                found[: len(order)] = np.concatenate([table.rows(c) for c in chunks])[order]
        for index, width in self._received.items():
            arrays[f"received {index}"] = found = np.zeros((rows, width), np.float32)
            if batch.received:
                found[: len(order)] = batch.received[index].reshape(-1, width)[batch.first + order]
        return arrays

    def _in_order_of_chunks(self, batch: Batch, shape: BatchShape) -> tuple[Arrays, Arrays]:
        """Give the arrays that have an element for each row, and the others."""
        chunks, cache, rows, firsts = batch.chunks, self._cache, batch.rows, batch.firsts
        own = np.arange(len(chunks)).repeat(batch.lengths)
        facts = [
            fact
            for c in chunks
            for fact in (c.start, c.attention_start, c.kept, c.bidirectional, c.decoder_start)
        ]
        start, attention_start, kept, bidirectional, decoder_start = (
            np.fromiter(facts, int).reshape(-1, 5)[own].T
        )
        length, positions = batch.lengths[own], batch.positions
        numbers = np.full(rows, -1)
        if batch.has_images:
            embedded = [firsts[i] + at for i, c in enumerate(chunks) for at in c.embeddings]
            numbers[embedded] = np.arange(len(embedded))

        width = batch.shape.pages
        table = self._pages.of([chunk.pages for chunk in chunks], width)
        tables = {"block tables": table}
        by_row = {
            "tokens": np.array(batch.tokens, int),
            "positions": positions,
            "offsets": positions % PAGE_TOKENS,
            "pages": np.where(positions < kept, cache.spare, table[own, positions // PAGE_TOKENS]),
            "chunks": own,
            "image rows": numbers,
            "attention starts": attention_start,
            "late begins": np.minimum(decoder_start, positions),
            "begins 0": np.where(bidirectional, attention_start, 0),
            "ends": np.where(bidirectional, start + length, positions + 1),
        }
        if self._windows:
            lists = [chunk.window_pages for chunk in chunks]
            tables["window tables"] = self._window_pages.of(lists, width)
            by_row["window pages"] = tables["window tables"][own, positions // PAGE_TOKENS]
            by_row["window ends"] = ends = by_row["ends"].copy()
            for number, chunk in enumerate(chunks):
                for first, after in chunk.image_spans:
                    ends[(own == number) & (first <= positions) & (positions < after)] = after
        for window in self._windows:
            first_key = np.where(bidirectional, start, positions + 1) - window
            by_row[f"begins {window}"] = np.maximum(attention_start, first_key)
        for size, count in {key.selection for key in self._plans if key.selection}:
            finished, rest = np.divmod(positions + 1, size)
            by_row[f"ends {size, count}"] = finished.clip(max=count) * size + rest
        if self._has_axes:
            by_row["rope positions"] = axes = positions[:, None].repeat(3, 1)
            for first, chunk in zip(firsts, chunks, strict=True):
                if chunk.rope_positions:
                    axes[first : first + len(chunk.tokens)] = chunk.rope_positions
        if self._delays:
            earlier = batch.order.argsort()[np.arange(rows) - 1]
            by_row["rows before"] = np.where(positions > start, earlier, -1)
            by_row["pages before"] = table[own, np.maximum(positions - 1, 0) // PAGE_TOKENS]
            end = np.minimum(start + length, (positions // PAGE_TOKENS + 1) * PAGE_TOKENS)
            is_last = positions >= end - LastRows.count
            by_row["last rows' pages"] = np.where(is_last, by_row["pages"], cache.spare)
        if self._sends:
            by_row["step rows"] = batch.first + np.arange(rows)
        if cache.has_recurrent:
            tables["spans"], by_row["snapshots"] = recurrent_spans(chunks, shape.chunks + 1)
        return by_row, tables

    def _planned(self, key: PlanKey, batch: Batch, by_row: Arrays, shape: BatchShape) -> Arrays:
        """Plan attention for all rows or, in a layer that caches nothing, for those read."""
        is_whole = key.rows == shape.counts[RowSet.ALL]
        rows = np.arange(batch.rows) if is_whole else np.array(batch.reads, int)
        begins, ends = (by_row[name][rows] for name in range_names(key.window, key.selection))
        limits = key.limits(self._kernels, shape.pages)
        work, slots = planning.plan(np.bincount(by_row["chunks"][rows]), begins, ends, limits)
        return {
            f"work {key}": _padded(work, planning.most_items(key.rows, shape.chunks, limits)),
            f"slots {key}": _padded(slots[batch.order] if is_whole else slots, key.rows),
        }


def range_names(window: int | None, selection: tuple[int, int] | None) -> tuple[str, str]:
    """Name the arrays that say where each row's keys begin and end."""
    ends = f"ends {selection}" if selection else "window ends" if window else "ends"
    return f"begins {window or 0}", ends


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
            snapshots[first + at - start - 1] = block
        first += len(chunk.tokens)
    return table, snapshots


class _Tables:
    """Makes block tables. It converts only the pages that are new since the last step."""

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._table = np.empty((0, 0), np.int32)
        self._rows: list[_Row] = []

    def of(self, lists: list[Sequence[int]], width: int) -> NDArray[np.int32]:
        """Give a table that lasts until the next call."""
        known = self._rows.copy()
        if self._table.shape != (len(lists) + 1, width):
            self._table = np.full((len(lists) + 1, width), self._spare, np.int32)
            self._rows = [_NO_PAGES] * len(lists)
        table, rows, by_last = self._table, self._rows, dict[tuple[int, ...], _Row]()
        for at, given in enumerate(lists):
            if given is rows[at].pages:  # The engine brings the same tuple until they change.
                continue
            pages, old = tuple(given), rows[at]
            if not old.pages or not old.begins(pages):  # It may have been in another row.
                by_last = by_last or {each.pages[-1:]: each for each in known}
                old = by_last.get(pages[-1:]) or by_last.get(pages[-2:-1], _NO_PAGES)
                old = old if old.begins(pages) else _NO_PAGES
            rows[at] = row = old.grown_to(pages)
            table[at, : len(pages)], table[at, len(pages) :] = row.array[:width], self._spare
        return table


class _Row(NamedTuple):
    pages: tuple[int, ...]
    array: NDArray[np.int32]

    def begins(self, pages: tuple[int, ...]) -> bool:
        return pages is self.pages or pages[: len(self.pages)] == self.pages

    def grown_to(self, pages: tuple[int, ...]) -> "_Row":
        new = pages[len(self.pages) :]
        return _Row(pages, np.concatenate([self.array, new], dtype=np.int32) if new else self.array)


_NO_PAGES = _Row((), np.zeros(0, np.int32))


def _padded(array: NDArray[Any], length: int, filler: int = 0) -> NDArray[np.int32]:
    if len(array) == length:
        return array.astype(np.int32, copy=False)
    whole = np.empty((length, *array.shape[1:]), np.int32)
    whole[: len(array)], whole[len(array) :] = array, filler
    return whole
