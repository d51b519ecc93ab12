"""Pinned pages: blocks of the cache that other threads copy to or from, while steps run."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from rorqual.backends.step import Backend, Part, Sweeping
from rorqual.core.request import Scope
from rorqual.engine.cache.kind import SnapshotKind
from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.cache.state import ModelState
from rorqual.store.store import Geometry, Store

Snapshots = Mapping[SnapshotKind, dict[int, int]]  # Each kind's blocks, by their indices.


class PinnedPages:
    """A prefix's pages from its start, and blocks of snapshots, held for one transfer.

    The engine can take them back at any time, even from a tier that hangs. So other threads touch
    them only for the length of one copy, and never during I/O.
    """

    def __init__(self, backend: Backend, pages: list[int], snapshots: Snapshots) -> None:
        self.pages, self.snapshots = pages, snapshots
        self.revoked = False
        self._backend = backend
        self._by_part = {kind.part: blocks for kind, blocks in snapshots.items()}
        self._changed = threading.Condition()
        self._copying = 0

    def read(self, part: Part, first: int, end: int) -> list[memoryview] | None:
        """Copy out the blocks with these indices, unless they have been taken back."""
        with self._access() as allowed:
            return (
                self._backend.export_pages(self._ids(part, first, end), part) if allowed else None
            )

    def write(self, part: Part, first: int, end: int, sections: Sequence[memoryview]) -> bool:
        with self._access() as allowed:
            if allowed:
                self._backend.import_pages(self._ids(part, first, end), sections, part)
            return allowed

    def write_layers(
        self, backend: Sweeping, first: int, end: int, layer: int, sections: Sequence[memoryview]
    ) -> bool:
        with self._access() as allowed:
            if allowed:
                backend.import_layers(self.pages[first:end], layer, sections)
            return allowed

    def renumber(self, part: Part, old: int, new: int) -> None:
        """Have an empty block of a snapshot stand for another index."""
        with self._access() as allowed:
            if allowed:
                self._by_part[part][new] = self._by_part[part].pop(old)

    def lack_drafts(self, first: int, end: int) -> None:
        with self._access() as allowed:
            if allowed:
                self._backend.lack_drafts(self.pages[first:end])

    def revoke(self) -> None:
        """Allow no more copies, and wait for those that have begun."""
        with self._changed:
            self.revoked = True
            self._changed.wait_for(lambda: not self._copying)

    def _ids(self, part: Part, first: int, end: int) -> list[int]:
        blocks = self._by_part.get(part)
        return self.pages[first:end] if blocks is None else [blocks[i] for i in range(first, end)]

    @contextmanager
    def _access(self) -> Iterator[bool]:
        with self._changed:
            allowed = not self.revoked
            self._copying += 1 if allowed else 0
        try:
            yield allowed
        finally:
            with self._changed:
                self._copying -= 1 if allowed else 0
                self._changed.notify_all()


class TransferContext:
    """What all transfers share. `wake` rouses the engine's thread, from any other."""

    def __init__(
        self, store: Store, backend: Backend, state: ModelState, wake: Callable[[], None]
    ) -> None:
        self.store, self.backend, self.state, self.wake = store, backend, state, wake
        self.pool, self.page_tokens = state.prefix_cache, state.prefix_cache.page_tokens
        sparse = {kind.part for kind in state.snapshot_kinds}
        self.geometries = {
            part: Geometry(info.id, self.page_tokens, info.page_bytes, part in sparse)
            for part, info in backend.parts.items()
        }
        self.pinned: set[PinnedPages] = set()
        self._new: list[Callable[[], None]] = []
        self._behind_step: list[Callable[[], None]] = []

    def pin(self, pages: list[int], snapshots: Snapshots, start: Callable[[], None]) -> PinnedPages:
        """Hold blocks for a transfer. `start` is called once no launched step uses them."""
        self.pool.hold(pages)
        for kind, blocks in snapshots.items():
            kind.pool.hold(blocks.values())
        self.pinned.add(pinned := PinnedPages(self.backend, pages, snapshots))
        self._new.append(start)
        return pinned

    def unpin(self, pinned: PinnedPages) -> None:
        pinned.revoke()
        self.pinned.remove(pinned)
        for kind, blocks in pinned.snapshots.items():
            kind.pool.release(blocks.values())
        self.pool.release(pinned.pages)

    def step_settled(self, another_is_running: bool) -> None:
        ready, self._behind_step, self._new = self._behind_step, self._new, []
        if not another_is_running:
            ready, self._behind_step = ready + self._behind_step, []
        for start in ready:
            start()

    def watch(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            future.add_done_callback(lambda _: self.wake())


class Destination:
    """Room for the rest of a prefix, and for snapshots at its end, as they come from elsewhere."""

    def __init__(
        self,
        context: TransferContext,
        scope: Scope,
        tokens: list[int],
        prefix: PrefixHit,
        wanted: Mapping[SnapshotKind, Iterable[int]],
        start: Callable[[], None],
    ) -> None:
        """Pin what is cached of `tokens`, and allocate the rest and the wanted blocks."""
        self._context, self.scope, self.tokens = context, scope, tokens
        count = -(-len(tokens) // context.page_tokens)
        pages = prefix.shared[:count]
        cached = {kind: kind.cached(pages, indices) for kind, indices in wanted.items()}
        self.first = len(pages)  # The first page that is empty.
        self.empty = {kind: [i for i in wanted[kind] if i not in cached[kind]] for kind in wanted}
        self.pinned = context.pin(pages, cached, start)
        pages += [context.pool.allocate() for _ in range(self.first, count)]
        for kind, indices in self.empty.items():
            cached[kind].update({index: kind.pool.allocate() for index in indices})

    def extend(self, tokens: list[int]) -> None:
        """Allocate the pages for a longer prefix too."""
        self.tokens, pages = tokens, self.pinned.pages
        count = -(-len(tokens) // self._context.page_tokens)
        pages += [self._context.pool.allocate() for _ in range(len(pages), count)]

    def takes(self, part: Part, index: int) -> bool:
        """Claim an empty block for one that arrives. A sender's snapshot may be an earlier one."""
        kind = next(kind for kind in self.empty if kind.part == part)
        if index in (empty := self.empty[kind]):
            empty.remove(index)
        elif empty and 0 <= index < empty[-1] and index not in self.pinned.snapshots[kind]:
            self.pinned.renumber(part, empty.pop(), index)
        else:
            return False
        return True

    def close(self, end: int = 0, arrived: Mapping[Part, Iterable[int]] | None = None) -> None:
        """Cache what has arrived: the tokens before `end`, and these blocks of snapshots."""
        pinned, size = self.pinned, self._context.page_tokens
        pinned.revoke()
        if end > self.first * size:
            self._context.pool.publish(
                self.scope, pinned.pages, self.tokens, self.first * size, end
            )
        end = max(end, self.first * size)
        for kind, blocks in pinned.snapshots.items():
            indices = (arrived or {}).get(kind.part, ())
            kind.adopt(pinned.pages, {i: blocks[i] for i in indices if i < end // size}, end)
        self._context.unpin(pinned)
