"""Writes behind the engine. Pages are their own buffer: they stay held until they are written."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from rorqual.backends.step import Part
from rorqual.engine.connector.context import TransferContext
from rorqual.engine.sequence import Sequence

PATIENCE = 1.0  # Seconds that requests which need the pages wait for a write.


class _Save:
    """The blocks are a sequence's first, with every part of their pages, or else a snapshot's."""

    def __init__(
        self,
        dock: TransferContext,
        sequence: Sequence,
        blocks: range,
        reused: int | None,
        part: Part = "kv",
    ) -> None:
        self._dock, self._request, self._reused = dock, sequence.request, reused
        self.tenant = sequence.request.scope.tenant
        self._first = blocks.start
        self._tokens = sequence.tokens[: blocks.stop * dock.pool.page_tokens]
        self.writes: list[Future[None]] | None = None
        self.deadline = float("inf")
        if part == "window":
            dock.windows.pool.hold(pages := sequence.window_pages[blocks.start : blocks.stop])
        else:
            dock.pool.hold(pages := sequence.pages[: blocks.stop])
        self._parts = [each for each in dock.geometries if (each == "window") == (part == "window")]
        self.loan = dock.lend(pages, self._start, part)

    @property
    def done(self) -> bool:
        return self.writes is not None and all(write.done() for write in self.writes)

    def _start(self) -> None:
        if self.loan.revoked:
            return
        dock, scope, retention = self._dock, self._request.scope, self._request.retention
        self.deadline = time.monotonic() + PATIENCE
        self.writes = []
        for part in self._parts:
            source, geometry = partial(self.loan.read, part), dock.geometries[part]
            self.writes += dock.store.save(
                geometry, scope, self._tokens, source, retention, self._reused, self._first
            )
        dock.watch(self.writes)
        dock.wake()  # There may be no writes to wait for.


class Saver:
    def __init__(self, dock: TransferContext) -> None:
        self._dock = dock
        self._saves: list[_Save] = []
        self._saved: dict[Sequence, int] = {}  # Blocks, of running sequences.

    def advanced(self, sequence: Sequence) -> None:
        """Save each segment as it fills, so that a long prompt survives a crash half way."""
        block, segment = self._dock.pool.page_tokens, self._dock.geometries["kv"].segment
        blocks = sequence.published // block // segment * segment
        if blocks > self._saved.get(sequence, (sequence.cached or 0) // block):
            self._saved[sequence] = blocks
            self._save(sequence, blocks, reused=None)

    def leaves(self, sequence: Sequence) -> None:
        block = self._dock.pool.page_tokens
        reused = (sequence.cached or 0) // block if sequence.finished else None
        self._saved.pop(sequence, None)
        self._save(sequence, sequence.published // block, reused)

    def snapped(self, sequence: Sequence, blocks: range) -> None:
        if self._dock.store:
            was_hit = blocks.stop * self._dock.pool.page_tokens <= (sequence.cached or 0)
            self._saves.append(_Save(self._dock, sequence, blocks, was_hit * len(blocks), "window"))

    def frees_pages_soon(self) -> bool:
        """Pages are short, so writes that have had their time are given up."""
        for save in self._saves:
            if time.monotonic() > save.deadline:
                save.writes = []
        return bool(self._saves)

    def poll(self) -> None:
        self._end([save for save in self._saves if save.done])

    def erase(self, selects: Callable[[str], bool]) -> None:
        self._end([save for save in self._saves if selects(save.tenant)])

    def _end(self, saves: list[_Save]) -> None:
        for save in saves:
            self._saves.remove(save)
            self._dock.take_back(save.loan)

    def _save(self, sequence: Sequence, blocks: int, reused: int | None) -> None:
        if blocks and self._dock.store:
            self._saves.append(_Save(self._dock, sequence, range(blocks), reused))
