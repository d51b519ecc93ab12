"""The state of layers with a sliding window. It has no clock, thread or tensor.

Such layers have pages of their own, which a sequence holds only for its last tokens. A window page
is found through the ordinary page of the same tokens. Most are freed as the window moves on; those
of a snapshot stay cached. A hit that finds none computes them again, exactly.

Under replay, a request makes its decoder's windows from the last tokens of its own prompt, so it
starts no later than those, and snapshots reach back that much further.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rorqual.backends.step import Limits, Step
from rorqual.engine.cache.block_pool import BlockPool
from rorqual.engine.cache.prefix_cache import PrefixCache, PrefixHit
from rorqual.engine.sequence import Sequence

NONE = -1  # In place of a window page that is out of sight.


class WindowPool(BlockPool):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._kept: set[int] = set()
        self._by_page: dict[int, int] = {}
        self._owners: dict[int, int] = {}  # The reverse.

    def of(self, page: int) -> int:
        return self._by_page.get(page, NONE)

    def attach(self, page: int, slot: int) -> None:
        """If the page has one already, that has the same bits."""
        if page not in self._by_page and slot not in self._owners:
            self._by_page[page], self._owners[slot] = slot, page

    def keep(self, pages: Iterable[int]) -> None:
        for page in pages:
            if (slot := self.of(page)) != NONE:
                self._kept.add(slot)
                if slot in self._idle:
                    self._idle.move_to_end(slot)

    def forget(self, page: int) -> None:
        """The ordinary page is gone."""
        if (slot := self.of(page)) in self._idle:
            self._discard(slot)
        else:
            self._unlist(slot)

    def _is_worth_keeping(self, slot: int) -> bool:
        return slot in self._kept

    def _unlist(self, slot: int) -> None:
        if slot in self._owners:
            del self._by_page[self._owners.pop(slot)]
            self._kept.discard(slot)


@dataclass(frozen=True, slots=True)
class Start:
    """Where a sequence with some hit begins to compute."""

    position: int
    goal: int  # Where it would begin if it had every snapshot.
    exact_from: int = 0  # If it begins with empty windows: where their pages become exact.
    slots: tuple[int, ...] = ()  # Those that it shares, which end at its first page.
    copy_source: int = NONE


@dataclass(slots=True)
class _Trail:
    first: int  # The first page that it holds.
    exact: int  # The first page that others may use.
    seen: int  # Tokens for which pages are attached, and snapshots taken.
    points: set[int] = field(default_factory=set)  # Where it takes a snapshot.


class Windows:
    """Without window pages, it asks for nothing and lets every hit stand."""

    def __init__(
        self, limits: Limits, pages: PrefixCache, snapped: Callable[[Sequence, range], None]
    ) -> None:
        """`snapped` is told the full pages of each snapshot, while the sequence holds them."""
        self.pool = WindowPool(limits.window_pages)
        self.interval = max(1 << (8 * limits.window_back).bit_length(), 32 * limits.page_tokens)
        self._size = limits.page_tokens
        self._back, self._reach = limits.window_back, limits.window_reach
        self._replayed, self._approximate = limits.replayed, limits.approximate
        self._snapped = snapped
        self._trails: dict[Sequence, _Trail] = {}
        pages.discarded = self.pool.forget

    def __bool__(self) -> bool:
        return self.pool.capacity > 0

    def start_for(self, sequence: Sequence, hit: PrefixHit) -> Start:
        """The latest snapshot within the hit, unless starting with empty windows is quicker."""
        if not self:
            return Start(hit.length, hit.length)
        latest = self._late_from(sequence) if self._replayed else hit.length
        if self._approximate:
            position = min(max(hit.length - self._replayed, 0), latest)
            return Start(position, position, exact_from=sys.maxsize)
        goal = position = hit.length if hit.length <= latest else latest - latest % self._size
        exact_from = min(self._first_kept(hit.length), self.first_needed(goal)) * self._size
        afresh = max(exact_from - self._reach, 0) // self._size * self._size
        donor = (
            self.pool.of(hit.copy_source)
            if hit.copy_source is not None and goal == hit.length
            else NONE
        )
        if donor == NONE:
            position -= position % self._size
        while position > afresh:
            first = self.first_needed(position)
            slots = [self.pool.of(page) for page in hit.shared[first : position // self._size]]
            if NONE not in slots:
                return Start(position, goal, 0, tuple(slots), donor)
            position, donor = (first + slots.index(NONE)) * self._size, NONE
        return Start(afresh, goal, exact_from if afresh else 0)

    def first_needed(self, position: int) -> int:
        """The first page that the token at this position sees."""
        return max(position - self._back, 0) // self._size

    def kept_blocks(self, end: int) -> range:
        """The full pages of a snapshot at this position."""
        return range(self._first_kept(end), end // self._size) if self else range(0)

    def fits(self, sequence: Sequence, start: Start, spare: int) -> bool:
        fresh = self._first_end(sequence, start) - start.position // self._size
        return not self or fresh + spare <= self.pool.available(sparing=start.slots)

    def begin(self, sequence: Sequence, hit: PrefixHit, start: Start, step: Step) -> None:
        if not self:
            return
        at = start.position // self._size
        first = at - len(start.slots)
        self.pool.hold(start.slots)
        sequence.window_pages = [NONE] * first + list(start.slots)
        sequence.horizon = start.position if start.exact_from else 0
        sequence.late_from = self._late_from(sequence)
        self.cover(sequence, self._first_end(sequence, start) * self._size)
        if start.copy_source != NONE:
            step.window_copies.append((start.copy_source, sequence.window_pages[at]))
        # Requests branch where a hit ends.
        points = {hit.length, len(sequence.request.prompt)}
        exact = max(first, start.exact_from // self._size)
        self._trails[sequence] = _Trail(first, exact, start.position - 1, points)

    def branches(self, sequence: Sequence, position: int) -> None:
        if self:
            self._trails[sequence].points.add(position)

    def cover(self, sequence: Sequence, end: int, spare: int = 0) -> int:
        """Give it pages for the tokens before `end`, as far as there are any. Says how far."""
        pages = sequence.window_pages
        while self and len(pages) * self._size < end:
            if self.pool.available() <= spare:
                return len(pages) * self._size
            pages.append(self.pool.allocate())
        return end

    def advanced(self, sequence: Sequence) -> None:
        """Share what it has computed, take the snapshots that are due, and let the rest go."""
        if not (trail := self._trails.get(sequence)):
            return
        size, end = self._size, min(sequence.computed, sequence.known)
        # While windows are rebuilt, an ordinary page may hold more tokens than its window page.
        end_page = end // size if end < sequence.published else -(-end // size)
        for index in range(max(trail.seen // size, trail.exact), end_page):
            self.pool.attach(sequence.pages[index], sequence.window_pages[index])
        intervals = range((trail.seen // self.interval + 1) * self.interval, end + 1, self.interval)
        for point in sorted({*intervals, *(p for p in trail.points if trail.seen < p <= end)}):
            self._snapshot(sequence, trail, point)
        trail.seen = end
        self._release(sequence, trail, self._first_kept(end))

    def leave(self, sequence: Sequence) -> None:
        if trail := self._trails.pop(sequence, None):
            self._snapshot(sequence, trail, trail.seen)
            self._release(sequence, trail, len(sequence.window_pages))
            sequence.window_pages = []

    def _late_from(self, sequence: Sequence) -> int:
        """A prompt's own log-probabilities need the decoder for every token."""
        replays = self._replayed and not sequence.request.score_prompt
        return max(len(sequence.request.prompt) - self._replayed, 0) if replays else 0

    def _first_kept(self, point: int) -> int:
        """A snapshot reaches back a page further, as a follow-up often changes the last tokens."""
        return self.first_needed((point // self._size - 1) * self._size - self._replayed)

    def _first_end(self, sequence: Sequence, start: Start) -> int:
        """It begins with about as many pages as it will need, so that not too many are admitted."""
        whole = -(-len(sequence.tokens) // self._size)
        window = start.position // self._size - len(start.slots) + self._back // self._size + 3
        return min(whole, max(window, start.position // self._size + 1))

    def _snapshot(self, sequence: Sequence, trail: _Trail, point: int) -> None:
        first = max(self._first_kept(point), trail.first, trail.exact)
        if point > 0 and first <= self.first_needed(point):
            # These pages may have had the window pages of a twin, which has since moved on.
            for index in range(first, point // self._size):
                self.pool.attach(sequence.pages[index], sequence.window_pages[index])
            self.pool.keep(sequence.pages[first : -(-point // self._size)])
            end = point // self._size
            if first < end and first <= self.first_needed(end * self._size):
                self._snapped(sequence, range(first, end))

    def _release(self, sequence: Sequence, trail: _Trail, end: int) -> None:
        if trail.first < end:
            self.pool.release(sequence.window_pages[trail.first : end])
            sequence.window_pages[trail.first : end] = [NONE] * (end - trail.first)
            trail.first = end
