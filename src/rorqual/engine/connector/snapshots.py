"""Window pages from the store, for a hit that has found no recent snapshot in memory.

As with other loads, this only fills the cache, and a failure leaves nothing to repair.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.cache.sliding_window import NONE, Start
from rorqual.engine.connector.context import TransferContext
from rorqual.engine.connector.loader import LEAST_PATIENCE, NEGLIGIBLE, succeeded
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Sequence
from rorqual.store.store import Lookup
from rorqual.store.tier_io import Extent


class _Load:
    def __init__(
        self,
        dock: TransferContext,
        tenant: str,
        hit: PrefixHit,
        extents: list[Extent],
        patience: float,
    ) -> None:
        """Each extent is one block, whose ordinary page is in the hit."""
        self._dock, self.tenant, self._patience = dock, tenant, patience
        self._pages = hit.shared[: extents[-1].end]  # Only leaves are evicted, so all are held.
        self._snapshot = self._pages[extents[0].first :]
        pool = dock.windows.pool
        self._extents = [each for each in extents if pool.of(self._pages[each.first]) == NONE]
        self._present = [slot for page in self._snapshot if (slot := pool.of(page)) != NONE]
        self._reads: list[Future[bool]] | None = None
        self._deadline = float("inf")
        dock.pool.hold(self._pages)
        pool.hold(self._present)
        self._loan = dock.lend([pool.allocate() for _ in self._extents], self._start, "window")

    def brings(self, hit: PrefixHit) -> bool:
        return hit.shared[len(self._pages) - 1 : len(self._pages)] == self._pages[-1:]

    def try_to_end(self) -> bool:
        done = self._reads is not None and all(read.done() for read in self._reads)
        if not done and time.monotonic() < self._deadline:
            return False
        pool = self._dock.windows.pool
        for extent, slot, read in zip(
            self._extents, self._loan.pages, self._reads or (), strict=True
        ):
            if succeeded(read):
                pool.attach(self._pages[extent.first], slot)
        if not done:
            self._extents[-1].tier_io.faults.report(
                "slow", "a load took longer than computing would"
            )
        pool.keep(self._snapshot)
        self.close()
        return True

    def close(self) -> None:
        for read in self._reads or ():
            read.cancel()
        self._dock.windows.pool.release(self._present)
        self._dock.take_back(self._loan)
        self._dock.pool.release(self._pages)

    def _start(self) -> None:
        if self._loan.revoked:
            return
        self._deadline = time.monotonic() + self._patience
        self._reads = [
            self._dock.store.load(
                extent, extent.first, partial(self._loan.write, "window", i, i + 1)
            )
            for i, extent in enumerate(self._extents)
        ]
        self._dock.watch(self._reads)
        self._dock.wake()  # There may be no reads to wait for.


@dataclass(slots=True)
class _Search:
    lookup: Lookup
    deadline: float
    settled: bool = False


class SnapshotLoader:
    def __init__(self, dock: TransferContext, cost: CostModel) -> None:
        self._dock, self._cost = dock, cost
        self._block = dock.pool.page_tokens
        self._searches: dict[Sequence, _Search] = {}
        self._loads: list[_Load] = []

    def delays(self, sequence: Sequence, hit: PrefixHit, found: Start) -> bool:
        dock, start, goal = self._dock, found.position, found.goal - found.goal % self._block
        if not dock.store or start >= goal:
            return False
        if any(load.brings(hit) for load in self._loads):
            return True
        search = self._searches.get(sequence) or self._search(sequence, start, goal)
        if search.settled:
            return False
        if not search.lookup.done.done() and time.monotonic() < search.deadline:
            return True
        search.settled, extents = True, search.lookup.extents
        if not extents or not start < extents[-1].end * self._block <= goal:
            return False
        computing = self._cost.chunk(extents[-1].end * self._block - start, start)
        if dock.store.seconds_to_load(extents) > max(computing, NEGLIGIBLE):
            extents[0].tier_io.faults.report("slow", "computing is quicker than loading")
            return False
        if dock.windows.pool.available() < len(extents):
            return False
        tenant, patience = sequence.request.scope.tenant, max(computing, LEAST_PATIENCE)
        self._loads.append(_Load(dock, tenant, hit, extents, patience))
        return True

    def forget(self, sequence: Sequence) -> None:
        self._searches.pop(sequence, None)

    def poll(self) -> None:
        self._loads = [load for load in self._loads if not load.try_to_end()]

    def erase(self, selects: Callable[[str], bool]) -> None:
        for load in [load for load in self._loads if selects(load.tenant)]:
            self._loads.remove(load)
            load.close()

    def _search(self, sequence: Sequence, start: int, goal: int) -> _Search:
        dock, tokens = self._dock, sequence.tokens[:goal]
        computing = self._cost.chunk(len(tokens) - start, start)
        lookup = dock.store.look_up_last(
            dock.geometries["window"],
            sequence.request.scope,
            tokens,
            max(computing, NEGLIGIBLE),
            needs=lambda end: dock.windows.first_needed(end * self._block),
            after=start // self._block,
        )
        dock.watch([lookup.done])
        search = _Search(lookup, time.monotonic() + max(computing, LEAST_PATIENCE))
        return self._searches.setdefault(sequence, search)
