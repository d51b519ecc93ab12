"""The loader brings hits from the store into memory, while other requests run.

A sequence's pages are loaded first, and then each kind's snapshot at their end. The sequence then
starts like any other, with a hit in memory. An idle engine gives it a `HeadStart` meanwhile.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile

from rorqual.backends.step import Part
from rorqual.engine.cache.kind import SnapshotKind, StateKind
from rorqual.engine.cache.state import CacheHit
from rorqual.engine.connector.head_start import HeadStart
from rorqual.engine.connector.pinned import Destination, TransferContext
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Sequence
from rorqual.store.store import Lookup
from rorqual.store.tier_io import Extent

NEGLIGIBLE = 0.25  # Seconds. Estimates are too rough to refuse a load that is quicker than this.
LEAST_PATIENCE = 1.0  # Seconds, for a look-up or a load that has begun.


class _Stripe:
    """The reads of the same layers from each record. `wake` is called once, when all have ended."""

    def __init__(self, reads: list[Future[bool]], wake: Callable[[], None]) -> None:
        self.reads, self._wake = reads, wake
        self._left, self._lock = len(reads), threading.Lock()
        for read in reads:
            read.add_done_callback(self._count)

    @property
    def done(self) -> bool:
        return not self._left

    def landed(self) -> int:
        """Count the leading records that have arrived sound."""
        return len(list(takewhile(_succeeded, self.reads)))

    def _count(self, _: Future[bool]) -> None:
        with self._lock:
            self._left -= 1
        if self.done:
            self._wake()


class _Load:
    """The reading of one kind's records, with those of the kinds that lie in the same pages."""

    def __init__(
        self,
        context: TransferContext,
        kind: StateKind,
        sequence: Sequence,
        hit: CacheHit,
        found: Mapping[Part, list[Extent]],
        patience: float,
        head_start: HeadStart | None,
    ) -> None:
        self._context, self.kind, self._patience = context, kind, patience
        self.head_start = head_start
        extents, self._is_snapshot = found[kind.part], isinstance(kind, SnapshotKind)
        tokens = sequence.tokens[: extents[-1].end * context.page_tokens]
        wanted = {kind: [each.first for each in extents]} if isinstance(kind, SnapshotKind) else {}
        scope = sequence.request.scope
        self.destination = to = Destination(context, scope, tokens, hit.prefix, wanted, self._start)
        if isinstance(kind, SnapshotKind):
            self._extents = {kind.part: [each for each in extents if each.first in to.empty[kind]]}
        else:
            self._extents = {
                p: _within(each, to.first, extents[-1].end) for p, each in found.items()
            }
        self._stripes: dict[Part, list[_Stripe]] = {}
        self._swept = 0  # Stripes.
        self._deadline = float("inf")
        self.reached = hit.start if self._is_snapshot else hit.prefix.length  # Tokens.
        self.gained = self.computed = 0
        self.failed = False

    def brings(self, sequence: Sequence, start: int) -> bool:
        """Say whether it will help another sequence, which has the tokens before `start`."""
        to, size = self.destination, self._context.page_tokens
        end = len(to.tokens) if self._is_snapshot else (start // size + 1) * size
        return to.scope == sequence.request.scope and to.tokens[:end] == sequence.tokens[:end]

    def is_over(self) -> bool:
        done = all(each.done for stripes in self._stripes.values() for each in stripes)
        if self.head_start and 0 < self._swept < len(self.head_start.stripes) - 1:
            done = False  # All the rest at once would keep another request waiting.
        return (bool(self._stripes) and done) or time.monotonic() >= self._deadline

    def compute_ahead(self, cost: CostModel, seconds: float) -> None:
        """Take the head start through the next stripe, if that has arrived."""
        head_start, stripes = self.head_start, self._stripes.get(self.kind.part, [])[self._swept :]
        if not (head_start and stripes and stripes[0].done):
            return
        is_sound = stripes[0].landed() == len(stripes[0].reads)
        if is_sound and not self._swept:
            head_start.begin(self.destination, cost, seconds)
        if is_sound and head_start.tokens:
            self._swept += 1
            head_start.advance(self._swept)
            self._context.wake()  # The next may be there already.
        else:
            self.head_start = None

    def finish(self) -> None:
        """Cache what has been read."""
        to, part = self.destination, self.kind.part
        to.pinned.revoke()
        done = all(each.done for each in self._stripes[part])
        landed = self._landed(part)
        self.failed = done and len(landed) < len(self._extents[part])
        if not done:
            complaint = "a load took longer than computing would"
            self._extents[part][-1].tier_io.faults.report("slow", complaint)
        if self._is_snapshot:
            self.reached = len(to.tokens)
            self.close(0, [each.first for each in landed])
            return
        for kind in self._context.state.paged_kinds:
            if kind.optional:
                first = max((each.end for each in self._landed(kind.part)), default=to.first)
                self._context.backend.lack_drafts(to.pinned.pages[first:])
        for extent in landed:
            gain = extent.end * self._context.page_tokens - self.reached
            self._context.store.count_hit(extent, gain)
            self.reached, self.gained = self.reached + gain, self.gained + gain
        if self.head_start and self._swept and len(landed) == len(self._extents[part]):
            self.head_start.finish()
            self.computed = len(self.head_start.tokens)
        self.close(self.reached + self.computed if landed else 0, [])

    def close(self, end: int, blocks: list[int]) -> None:
        for stripes in self._stripes.values():
            for read in (read for each in stripes for read in each.reads):
                read.cancel()
        self.destination.close(end, {self.kind.part: blocks})

    def _landed(self, part: Part) -> list[Extent]:
        return self._extents[part][: min(each.landed() for each in self._stripes[part])]

    def _start(self) -> None:
        if not self.destination.pinned.revoked:
            self._deadline = time.monotonic() + self._patience
            self._stripes = {part: self._read(part) for part in self._extents}
            self._context.wake()  # There may be no reads to wait for.

    def _read(self, part: Part) -> list[_Stripe]:
        store, wake, pinned = self._context.store, self._context.wake, self.destination.pinned
        runs, first = [], 0 if self._is_snapshot else self.destination.first
        for extent in self._extents[part]:
            runs.append((extent, max(first, extent.first)))  # Records may overlap.
            first = extent.end
        if not (self.head_start and part == self.kind.part):
            reads = [store.load(e, at, partial(pinned.write, part, at, e.end)) for e, at in runs]
            return [_Stripe(reads, wake)]
        write = partial(pinned.write_layers, self.head_start.backend)
        loaders = [store.layer_loader(e, at, partial(write, at, e.end)) for e, at in runs]
        return [_Stripe([load(each) for load in loaders], wake) for each in self.head_start.stripes]


@dataclass(eq=False)
class _Search:
    """One sequence's attempts to find and load one kind."""

    lookups: dict[Part, Lookup]
    tries: int = 1
    deadline: float | None = None  # Set when the sequence's turn comes.
    load: _Load | None = None
    refused: bool = False  # What the store has is not worth loading.
    gained_earlier: int = 0

    @property
    def gained(self) -> int:
        return self.gained_earlier + (self.load.gained + self.load.computed if self.load else 0)


class Loader:
    """The one way from the store to the cache, for every kind of state."""

    def __init__(self, context: TransferContext, cost: CostModel) -> None:
        self._context, self._cost, self._size = context, cost, context.page_tokens
        self._searches: dict[Sequence, dict[StateKind, _Search]] = {}
        self._loads: list[_Load] = []
        self._fetching: set[Sequence] = set()
        self.computed_tokens = 0  # In head starts.

    def expect(self, sequence: Sequence) -> None:
        """Start a new sequence's look-up ahead of its turn. Any thread may call this."""
        if self._context.store and sequence.hit_limit >= self._size:
            self._search(self._context.state.context, sequence, 0, sequence.hit_limit)

    def fetch(self, sequence: Sequence, hit: CacheHit) -> None:
        """Take the next step in getting what the store has beyond this hit."""
        state, size = self._context.state, self._size
        gaps: list[tuple[StateKind, int, int]] = []
        if len(hit.prefix.shared) < sequence.hit_limit // size:
            gaps.append((state.context, hit.prefix.length, sequence.hit_limit))
        for kind in reversed(state.snapshot_kinds):  # A window is sought where the state is found.
            if (start := hit.resumes[kind].position) < (goal := hit.goal - hit.goal % size):
                gaps.append((kind, start, goal))
        store = self._context.store
        if store.erasures.must_wait(sequence.tenant) or (
            store and any(self._pursue(sequence, hit, *gap) for gap in gaps)
        ):
            self._fetching.add(sequence)
        else:
            self._fetching.discard(sequence)

    def is_fetching(self, sequence: Sequence) -> bool:
        """Say whether, as of its last `fetch`, a longer hit may still come."""
        return sequence in self._fetching

    def forget(self, sequence: Sequence) -> int:
        """Drop the sequence's searches, and return the tokens that were brought for it."""
        self._fetching.discard(sequence)
        for load in self._loads:
            if load.head_start and load.head_start.sequence is sequence:
                load.head_start = None
        return sum(search.gained for search in self._searches.pop(sequence, {}).values())

    def poll(self) -> None:
        for load in [load for load in self._loads if load.is_over()]:
            self._loads.remove(load)
            load.finish()
            self.computed_tokens += load.computed

    def compute_ahead(self, seconds: float) -> None:
        """Use a moment without steps for a head start, which takes about `seconds` at most."""
        for load in self._loads:
            load.compute_ahead(self._cost, seconds)

    def give_way(self) -> None:
        """Drop any head start, since a step is to be launched."""
        for load in self._loads:
            load.head_start = None

    def erase(self, selects: Callable[[str], bool]) -> None:
        for load in [load for load in self._loads if selects(load.destination.scope.tenant)]:
            self._loads.remove(load)
            load.close(0, [])

    def _pursue(
        self, sequence: Sequence, hit: CacheHit, kind: StateKind, start: int, goal: int
    ) -> bool:
        """Look up or load a kind's state for these tokens. Return whether that is under way."""
        if any(load.kind is kind and load.brings(sequence, start) for load in self._loads):
            return True
        search = self._searches.get(sequence, {}).get(kind)
        if search is None or self._should_repeat(kind, search, start):
            search = self._search(kind, sequence, start, goal)
        if search.load or search.refused:
            return False
        if search.deadline is None:
            search.deadline = time.monotonic() + max(self._computing(start, goal), LEAST_PATIENCE)
        answered = all(each.done.done() for each in search.lookups.values())
        if not answered and time.monotonic() < search.deadline:
            return True
        found = {part: lookup.extents for part, lookup in search.lookups.items()}
        found[kind.part] = extents = self._worth_loading(kind, found[kind.part], start, goal)
        if extents:
            patience = max(self._computing(start, extents[-1].end * self._size), LEAST_PATIENCE)
            head_start = None
            if not self._loads:  # There can be only one.
                head_start = HeadStart.of(self._context, self._cost, sequence, extents)
            search.load = _Load(self._context, kind, sequence, hit, found, patience, head_start)
            self._loads.append(search.load)
        search.refused = not extents and isinstance(kind, SnapshotKind)
        return bool(extents)

    def _should_repeat(self, kind: StateKind, search: _Search, start: int) -> bool:
        if load := search.load:
            # Another tier may have a sound copy of a damaged record, and running sequences may
            # have taken what was loaded.
            lost = load.failed or start < load.reached
            return lost and search.tries <= len(self._context.store)
        lookup = search.lookups[kind.part]
        return search.deadline is None and self._context.store.wrote_since(lookup)

    def _search(self, kind: StateKind, sequence: Sequence, start: int, goal: int) -> _Search:
        context, size = self._context, self._size
        store, scope, tokens = context.store, sequence.request.scope, sequence.tokens[:goal]
        if isinstance(kind, SnapshotKind):
            patience = max(self._computing(start, goal), NEGLIGIBLE)
            lookups = {
                kind.part: store.look_up_last(
                    context.geometries[kind.part],
                    scope,
                    tokens,
                    patience,
                    needs=lambda end: kind.first_needed(end * size),
                    after=start // size,
                )
            }
        else:
            patience = max(self._computing(0, goal), NEGLIGIBLE)
            lookups = {
                each.part: store.look_up(context.geometries[each.part], scope, tokens, patience)
                for each in context.state.paged_kinds
            }
        searches, search = self._searches.setdefault(sequence, {}), _Search(lookups)
        if (earlier := searches.get(kind)) and earlier.load:
            search.tries, search.gained_earlier = earlier.tries + 1, earlier.gained
        searches[kind] = search
        context.watch(lookup.done for lookup in lookups.values())
        return search

    def _worth_loading(
        self, kind: StateKind, extents: list[Extent], start: int, goal: int
    ) -> list[Extent]:
        """Choose the records that are quicker to load than to compute, tier by tier."""
        if not isinstance(kind, SnapshotKind):
            extents = [extent for extent in extents if extent.end > start // self._size]
        elif extents and not (
            start < extents[-1].end * self._size <= goal and len(extents) <= kind.pool.available()
        ):
            return []
        chosen: list[Extent] = []
        for tier, group in groupby(extents, lambda extent: extent.tier_io):
            of_one_tier = list(group)
            end = of_one_tier[-1].end * self._size
            loading = self._context.store.seconds_to_load(of_one_tier)
            if loading > max(self._computing(start, end), NEGLIGIBLE):
                tier.faults.report("slow", "computing is quicker than loading")
                break
            chosen, start = chosen + of_one_tier, end
        return chosen

    def _computing(self, start: int, end: int) -> float:
        return self._cost.chunk(end - start, start)


def _within(extents: list[Extent], first: int, end: int) -> list[Extent]:
    overlapping = (each for each in extents if each.end > first and each.first < end)
    return [replace(each, keys=each.keys[: end - each.first]) for each in overlapping]


def _succeeded(read: Future[bool]) -> bool:
    return read.done() and not read.exception() and read.result()
