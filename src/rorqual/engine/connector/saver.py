"""The saver writes behind the engine. Pages are their own buffer, and stay pinned until written."""

import time
from collections.abc import Callable

from rorqual.backends.step import Part
from rorqual.engine.cache.kind import SnapshotKind, StateKind
from rorqual.engine.connector.pinned import TransferContext
from rorqual.engine.sequence import Sequence
from rorqual.store.store import Write

PATIENCE = 1.0  # Seconds that requests which need the pages wait for a write.


class _Save:
    """One write of a run of blocks, of which the first `reused` were a hit."""

    def __init__(
        self,
        context: TransferContext,
        kind: StateKind,
        sequence: Sequence,
        blocks: range,
        reused: int | None,
    ) -> None:
        self._context, self.request, self._reused = context, sequence.request, reused
        self._first, self._tokens = (
            blocks.start,
            sequence.tokens[: blocks.stop * context.page_tokens],
        )
        self.writes: list[Write] = []
        self.given_up = False
        self.deadline = float("inf")
        if isinstance(kind, SnapshotKind):
            self._parts = [kind.part]
            self.pinned = context.pin([], {kind: kind.held(sequence, blocks)}, self._start)
        else:
            self._parts = [each.part for each in context.state.paged_kinds]
            pages = context.state.context.tables[sequence].pages[: blocks.stop]
            self.pinned = context.pin(pages, {}, self._start)

    @property
    def done(self) -> bool:
        began = self.deadline < float("inf")
        return self.given_up or (began and all(write.done() for write in self.writes))

    def _start(self) -> None:
        if not self.pinned.revoked:
            self.deadline = time.monotonic() + PATIENCE
            self.writes += [write for part in self._parts for write in self._write(part)]
            self._context.watch(self.writes)
            self._context.wake()  # There may be no writes to wait for.

    def _write(self, part: Part) -> list[Write]:
        def read(first: int, end: int) -> list[memoryview] | None:
            return self.pinned.read(part, self._first + first, self._first + end)

        geometry, request = self._context.geometries[part], self.request
        return self._context.store.save(
            geometry,
            request.scope,
            self._tokens,
            read,
            request.retention,
            self._reused,
            self._first,
        )


class Saver:
    """The one way from the cache to the store, for every kind of state."""

    def __init__(self, context: TransferContext) -> None:
        self._context = context
        self._saves: list[_Save] = []
        self._saved: dict[Sequence, int] = {}  # Full-context pages, of running sequences.

    def save(
        self, kind: StateKind, sequence: Sequence, blocks: range, *, leaving: bool = False
    ) -> list[Write]:
        """Save blocks that the sequence holds. While it runs, its pages go a record at a time.

        The list that it returns gets the writes, once they begin.
        """
        context = self._context
        if not context.store:
            return []
        hit = (sequence.cached or 0) // context.page_tokens
        reused = None
        if isinstance(kind, SnapshotKind):
            reused = len(blocks) if blocks.stop <= hit else 0
        elif leaving:
            self._saved.pop(sequence, None)
            reused = hit if sequence.finished else None
        else:  # So that a long prompt survives a crash half way.
            blocks = range(blocks.stop - blocks.stop % context.geometries[kind.part].segment)
            if blocks.stop <= self._saved.get(sequence, hit):
                return []
            self._saved[sequence] = blocks.stop
        if not blocks:
            return []
        self._saves.append(_Save(context, kind, sequence, blocks, reused))
        return self._saves[-1].writes

    def is_busy(self) -> bool:
        """Say whether pages are pinned here, which will come back."""
        return bool(self._saves)

    def give_up_slow(self) -> None:
        """Stop waiting for writes that have had their time, since pages are short."""
        for save in self._saves:
            if time.monotonic() > save.deadline:
                save.given_up = True

    def poll(self) -> None:
        self._end([save for save in self._saves if save.done])

    def erase(self, selects: Callable[[str], bool]) -> None:
        self._end([save for save in self._saves if selects(save.request.tenant)])

    def _end(self, saves: list[_Save]) -> None:
        for save in saves:
            self._saves.remove(save)
            self._context.unpin(save.pinned)
