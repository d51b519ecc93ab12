"""Hits in the store, loaded while other requests run.

A load only fills the prefix cache. The sequence that asked for it then starts like any other, with
a hit in memory, so a load that fails or is given up leaves nothing to repair.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile

from rorqual.backends.step import Part
from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.connector.context import TransferContext
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Sequence
from rorqual.store.store import Lookup
from rorqual.store.tier_io import Extent

NEGLIGIBLE = 0.25  # Seconds. Estimates are too rough to refuse a load that is quicker than this.
LEAST_PATIENCE = 1.0  # Seconds, for a look-up or a load that has begun.


class _Load:
    def __init__(
        self,
        dock: TransferContext,
        sequence: Sequence,
        hit: PrefixHit,
        extents: list[Extent],
        draft_extents: list[Extent],
        patience: float,
    ) -> None:
        self._dock, self._extents, self._patience = dock, extents, patience
        self.scope, self._hit = sequence.request.scope, hit
        self._tokens = sequence.tokens[: extents[-1].end * dock.pool.page_tokens]
        self._draft_extents = _within(draft_extents, len(hit.shared), extents[-1].end)
        self._reads: list[Future[bool]] = []
        self._draft_reads: list[Future[bool]] = []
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
        return self.scope == sequence.request.scope and self._tokens[:end] == sequence.tokens[:end]

    def try_to_end(self) -> bool:
        done = bool(self._reads) and all(read.done() for read in self._reads)
        whole = done and all(read.done() for read in self._draft_reads)
        if not whole and time.monotonic() < self._deadline:
            return False
        self._loan.revoke()
        pool = self._dock.pool
        if "draft" in self._dock.geometries:
            drafted = self._draft_extents[: len(list(takewhile(succeeded, self._draft_reads)))]
            first = drafted[-1].end if drafted else len(self._hit.shared)
            self._dock.backend.lack_drafts(self._loan.pages[first:])
        landed = self._extents[: len(list(takewhile(succeeded, self._reads)))]
        for extent in landed:
            end = extent.end * pool.page_tokens
            pool.publish(self.scope, self._loan.pages, self._tokens, self.reached, end)
            self._dock.store.count_hit(extent, end - self.reached)
            self.reached = end
        self.failed = done and len(landed) < len(self._extents)
        if not done:
            self._extents[-1].tier_io.faults.report(
                "slow", "a load took longer than computing would"
            )
        self.close()
        return True

    def close(self) -> None:
        for read in self._reads + self._draft_reads:
            read.cancel()
        self._dock.take_back(self._loan)

    def _start(self) -> None:
        if self._loan.revoked:
            return
        self._deadline = time.monotonic() + self._patience
        self._reads = self._read("kv", self._extents)
        self._draft_reads = self._read("draft", self._draft_extents)

    def _read(self, part: Part, extents: list[Extent]) -> list[Future[bool]]:
        reads, first = [], len(self._hit.shared)
        for extent in extents:
            place = partial(self._loan.write, part, first, extent.end)
            reads.append(self._dock.store.load(extent, first, place))
            first = extent.end
        self._dock.watch(reads)
        return reads


@dataclass(eq=False)
class _Search:
    lookup: Lookup
    draft_lookup: Lookup | None
    tries: int = 1
    deadline: float | None = None  # Set when the sequence's turn comes.
    load: _Load | None = None
    gained: int = 0  # By earlier tries.


class Loader:
    def __init__(self, dock: TransferContext, cost: CostModel) -> None:
        self._dock, self._cost = dock, cost
        self._block = dock.pool.page_tokens
        self._searches: dict[Sequence, _Search] = {}
        self._loads: list[_Load] = []

    def expect(self, sequence: Sequence) -> None:
        """Start a new sequence's look-up ahead of its turn. Any thread may call this."""
        if self._dock.store and sequence.hit_limit >= self._block:
            self._search(sequence)

    def delays(self, sequence: Sequence, hit: PrefixHit) -> bool:
        lacks_a_block = len(hit.shared) < sequence.hit_limit // self._block
        return lacks_a_block and bool(self._dock.store) and self._awaits_store(sequence, hit)

    def forget(self, sequence: Sequence) -> int:
        """Gives the tokens that were loaded for it."""
        search = self._searches.pop(sequence, None)
        return _gained(search) if search else 0

    def poll(self) -> None:
        self._loads = [load for load in self._loads if not load.try_to_end()]

    def erase(self, selects: Callable[[str], bool]) -> None:
        for load in [load for load in self._loads if selects(load.scope.tenant)]:
            self._loads.remove(load)
            load.close()

    def _awaits_store(self, sequence: Sequence, hit: PrefixHit) -> bool:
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
        lookups = (search.lookup, search.draft_lookup or search.lookup)
        if not all(each.done.done() for each in lookups) and time.monotonic() < search.deadline:
            return True
        if extents := self._worth_loading(search.lookup.extents, hit):
            computing = self._computing(hit.length, extents[-1].end * self._block)
            drafts = search.draft_lookup.extents if search.draft_lookup else []
            patience = max(computing, LEAST_PATIENCE)
            search.load = _Load(self._dock, sequence, hit, extents, drafts, patience)
            self._loads.append(search.load)
        return bool(extents)

    def _should_repeat(self, search: _Search, hit: PrefixHit) -> bool:
        if load := search.load:
            # Another tier may have a sound copy of a damaged record, and running sequences may
            # have taken what was loaded.
            lost = load.failed or hit.length < load.reached
            return lost and search.tries <= len(self._dock.store)
        return search.deadline is None and self._dock.store.wrote_since(search.lookup)

    def _search(self, sequence: Sequence) -> _Search:
        dock, tokens = self._dock, sequence.tokens[: sequence.hit_limit]
        patience = max(self._computing(0, len(tokens)), NEGLIGIBLE)
        lookups = {
            part: dock.store.look_up(geometry, sequence.request.scope, tokens, patience)
            for part, geometry in dock.geometries.items()
            if part != "window"
        }
        search = _Search(lookups["kv"], lookups.get("draft"))
        if (earlier := self._searches.get(sequence)) and earlier.load:
            search.tries, search.gained = earlier.tries + 1, _gained(earlier)
        self._searches[sequence] = search
        dock.watch(lookup.done for lookup in lookups.values())
        return search

    def _worth_loading(self, extents: list[Extent], hit: PrefixHit) -> list[Extent]:
        chosen: list[Extent] = []
        start, useful = hit.length, (extent for extent in extents if extent.end > len(hit.shared))
        for tier_io, group in groupby(useful, lambda extent: extent.tier_io):
            of_one_tier = list(group)
            end = of_one_tier[-1].end * self._block
            loading = self._dock.store.seconds_to_load(of_one_tier)
            if loading > max(self._computing(start, end), NEGLIGIBLE):
                tier_io.faults.report("slow", "computing is quicker than loading")
                break
            chosen, start = chosen + of_one_tier, end
        return chosen

    def _computing(self, start: int, end: int) -> float:
        return self._cost.chunk(end - start, start)


def _within(extents: list[Extent], first: int, end: int) -> list[Extent]:
    overlapping = (each for each in extents if each.end > first and each.first < end)
    return [replace(each, keys=each.keys[: end - each.first]) for each in overlapping]


def _gained(search: _Search) -> int:
    return search.gained + (search.load.gained if search.load else 0)


def succeeded(read: Future[bool]) -> bool:
    return read.done() and not read.exception() and read.result()
