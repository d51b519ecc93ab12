"""Writes behind the engine. Pages are their own buffer: they stay held until they are written."""

import time
from array import array
from concurrent.futures import Future

from rorqual.engine.sequence import Sequence
from rorqual.engine.transfers.dock import Dock

PATIENCE = 1.0  # Seconds that requests which need the pages wait for a write.


class _Save:
    def __init__(self, dock: Dock, sequence: Sequence, blocks: int, reused: int | None) -> None:
        self._dock, self._request, self._reused = dock, sequence.request, reused
        self._tokens = array("I", sequence.tokens[: blocks * dock.pool.page_tokens])
        self.writes: list[Future[None]] | None = None
        self.deadline = float("inf")
        dock.pool.hold(pages := sequence.pages[:blocks])
        self.loan = dock.lend(pages, self._start)

    @property
    def done(self) -> bool:
        return self.writes is not None and all(write.done() for write in self.writes)

    def _start(self) -> None:
        dock, scope, retention = self._dock, self._request.scope, self._request.retention
        self.deadline = time.monotonic() + PATIENCE
        self.writes = dock.store.save(
            dock.geometry, scope, self._tokens, self.loan.read, retention, self._reused
        )
        dock.watch(self.writes)
        dock.wake()  # There may be no writes to wait for.


class Saver:
    def __init__(self, dock: Dock) -> None:
        self._dock = dock
        self._saves: list[_Save] = []
        self._saved: dict[Sequence, int] = {}  # Blocks, of running sequences.

    def advanced(self, sequence: Sequence) -> None:
        """Save each segment as it fills, so that a long prompt survives a crash half way."""
        block, segment = self._dock.pool.page_tokens, self._dock.geometry.segment
        blocks = sequence.published // block // segment * segment
        if blocks > self._saved.get(sequence, (sequence.cached or 0) // block):
            self._saved[sequence] = blocks
            self._save(sequence, blocks, reused=None)

    def leaves(self, sequence: Sequence) -> None:
        block = self._dock.pool.page_tokens
        reused = (sequence.cached or 0) // block if sequence.finished else None
        self._saved.pop(sequence, None)
        self._save(sequence, sequence.published // block, reused)

    def frees_pages_soon(self) -> bool:
        """Pages are short, so writes that have had their time are given up."""
        for save in self._saves:
            if time.monotonic() > save.deadline:
                save.writes = []
        return bool(self._saves)

    def poll(self) -> None:
        for save in [save for save in self._saves if save.done]:
            self._saves.remove(save)
            self._dock.take_back(save.loan)

    def _save(self, sequence: Sequence, blocks: int, reused: int | None) -> None:
        if blocks and self._dock.store:
            self._saves.append(_Save(self._dock, sequence, blocks, reused))
