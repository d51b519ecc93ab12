"""Hits in the store, loaded while other requests run.

A load only fills the prefix cache. The sequence that asked for it then starts like any other, with
a hit in memory, so a load that fails or is given up leaves nothing to repair.
"""

import time
from array import array
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby, takewhile

from rorqual.engine.cost import CostModel
from rorqual.engine.pages import Match
from rorqual.engine.sequence import Sequence
from rorqual.engine.transfers.dock import Dock
from rorqual.store.shelf import Extent
from rorqual.store.store import Lookup

NEGLIGIBLE = 0.25  # Seconds. Estimates are too rough to refuse a load that is quicker than this.
LEAST_PATIENCE = 1.0  # Seconds, for a look-up or a load that has begun.


class _Load:
    def __init__(
        self, dock: Dock, sequence: Sequence, hit: Match, extents: list[Extent], patience: float
    ) -> None:
        self._dock, self._extents, self._patience = dock, extents, patience
        self._scope, self._hit = sequence.request.scope, hit
        self._tokens = sequence.tokens[: extents[-1].end * dock.pool.page_tokens]
        self._reads: list[Future[bool]] = []
        self._deadline = float("inf")
        self.reached = hit.length  # Tokens in memory, once it has ended.
        self.failed = False
        dock.pool.hold(hit.shared)
        fresh = [dock.pool.allocate() for _ in range(len(hit.shared), extents[-1].end)]
        self._loan = dock.lend(hit.shared + fresh, self._start)

    @property
    def gained(self) -> int:
        return self.reached - self._hit.length

    def brings(self, sequence: Sequence, block: int) -> bool:
        end = (block + 1) * self._dock.pool.page_tokens
        return self._scope == sequence.request.scope and self._tokens[:end] == sequence.tokens[:end]

    def try_to_end(self) -> bool:
        done = bool(self._reads) and all(read.done() for read in self._reads)
        if not done and time.monotonic() < self._deadline:
            return False
        pool = self._dock.pool
        landed = self._extents[: len(list(takewhile(_succeeded, self._reads)))]
        for extent in landed:
            end = extent.end * pool.page_tokens
            pool.publish(self._scope, self._loan.pages, self._tokens, self.reached, end)
            self._dock.store.count_hit(extent, end - self.reached)
            self.reached = end
        self.failed = done and len(landed) < len(self._extents)
        if not done:
            self._extents[-1].shelf.faults.report("slow", "a load took longer than computing would")
        for read in self._reads:
            read.cancel()
        self._dock.take_back(self._loan)
        return True

    def _start(self) -> None:
        self._deadline = time.monotonic() + self._patience
        first = len(self._hit.shared)
        for extent in self._extents:
            place = partial(self._loan.write, first, extent.end)
            self._reads.append(self._dock.store.load(extent, first, place))
            first = extent.end
        self._dock.watch(self._reads)


@dataclass(eq=False)
class _Search:
    lookup: Lookup
    tries: int = 1
    deadline: float | None = None  # Set when the sequence's turn comes.
    load: _Load | None = None
    gained: int = 0  # By earlier tries.


class Loader:
    def __init__(self, dock: Dock, cost: CostModel) -> None:
        self.memory_hits = 0  # Tokens.
        self._dock, self._cost = dock, cost
        self._block = dock.pool.page_tokens
        self._searches: dict[Sequence, _Search] = {}
        self._loads: list[_Load] = []

    def expect(self, sequence: Sequence) -> None:
        """Start a new sequence's look-up ahead of its turn. Any thread may call this."""
        if self._dock.store and sequence.hit_limit >= self._block:
            self._search(sequence)

    def delays(self, sequence: Sequence, hit: Match) -> bool:
        lacks_a_block = len(hit.shared) < sequence.hit_limit // self._block
        if lacks_a_block and self._dock.store and self._awaits_store(sequence, hit):
            return True
        search = self._searches.pop(sequence, None)
        self.memory_hits += max(hit.length - (_gained(search) if search else 0), 0)
        return False

    def leaves(self, sequence: Sequence) -> None:
        self._searches.pop(sequence, None)

    def poll(self) -> None:
        self._loads = [load for load in self._loads if not load.try_to_end()]

    def _awaits_store(self, sequence: Sequence, hit: Match) -> bool:
        if any(load.brings(sequence, len(hit.shared)) for load in self._loads):
            return True
        search = self._searches.get(sequence)
        if search is None or self._should_repeat(search, hit):
            search = self._search(sequence)
        if search.load:
            return False
        if search.deadline is None:
            computing = self._computing(hit.length, sequence.hit_limit)
            search.deadline = time.monotonic() + max(computing, LEAST_PATIENCE)
        if not search.lookup.done.done() and time.monotonic() < search.deadline:
            return True
        if extents := self._worth_loading(search.lookup.extents, hit):
            computing = self._computing(hit.length, extents[-1].end * self._block)
            search.load = _Load(self._dock, sequence, hit, extents, max(computing, LEAST_PATIENCE))
            self._loads.append(search.load)
        return bool(extents)

    def _should_repeat(self, search: _Search, hit: Match) -> bool:
        if load := search.load:
            # Another tier may have a sound copy of a damaged record, and running sequences may
            # have taken what was loaded.
            lost = load.failed or hit.length < load.reached
            return lost and search.tries <= len(self._dock.store)
        return search.deadline is None and self._dock.store.wrote_since(search.lookup)

    def _search(self, sequence: Sequence) -> _Search:
        dock, tokens = self._dock, array("I", sequence.tokens[: sequence.hit_limit])
        patience = max(self._computing(0, len(tokens)), NEGLIGIBLE)
        search = _Search(
            dock.store.look_up(dock.geometry, sequence.request.scope, tokens, patience)
        )
        if (earlier := self._searches.get(sequence)) and earlier.load:
            search.tries, search.gained = earlier.tries + 1, _gained(earlier)
        self._searches[sequence] = search
        dock.watch([search.lookup.done])
        return search

    def _worth_loading(self, extents: list[Extent], hit: Match) -> list[Extent]:
        chosen: list[Extent] = []
        start, useful = hit.length, (extent for extent in extents if extent.end > len(hit.shared))
        for shelf, group in groupby(useful, lambda extent: extent.shelf):
            of_one_tier = list(group)
            end = of_one_tier[-1].end * self._block
            loading = self._dock.store.seconds_to_load(of_one_tier)
            if loading > max(self._computing(start, end), NEGLIGIBLE):
                shelf.faults.report("slow", "computing is quicker than loading")
                break
            chosen, start = chosen + of_one_tier, end
        return chosen

    def _computing(self, start: int, end: int) -> float:
        return self._cost.chunk(end - start, start)


def _gained(search: _Search) -> int:
    return search.gained + (search.load.gained if search.load else 0)


def _succeeded(read: Future[bool]) -> bool:
    return read.done() and not read.exception() and read.result()
