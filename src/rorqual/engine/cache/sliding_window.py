"""The state of layers with a sliding window.

Such layers have pages of their own, which a sequence holds only for its last tokens. A window page
is found through the full-context page of the same tokens. Most are freed as the window moves on;
those of a snapshot stay cached. A hit that finds none computes them again, exactly.

Under decoder replay, a request makes its decoder's windows from the last tokens of its own prompt.
So it starts no later than those, and snapshots reach back that much further.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rorqual.backends.step import Chunk, Limits, Step
from rorqual.engine.cache.block_pool import NONE, SnapshotPool
from rorqual.engine.cache.full_context import FullContext
from rorqual.engine.cache.kind import Resume, SnapshotKind
from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class _Resume(Resume):
    exact_from: int = 0  # If it begins with empty windows: where their pages become exact.
    shared: tuple[int, ...] = ()  # The snapshot's pages, which end at its first page.
    copy_source: int = NONE


@dataclass(slots=True)
class _Table:
    pages: list[int]  # From the sequence's start, with NONE for those out of sight.
    first: int  # The first page that it holds.
    exact: int  # The first page that others may use.
    seen: int  # Tokens for which pages are attached, and snapshots taken.
    attention_start: int  # Where it began, if it had nothing before that.
    points: set[int]  # Where it takes a snapshot.
    forks: set[int]  # Those of them that are for other conversations.


class SlidingWindow(SnapshotKind):
    part = "window"
    pool: SnapshotPool

    def __init__(self, limits: Limits, context: FullContext, interval: int) -> None:
        self.pool = SnapshotPool(limits.window_pages)
        self.tables: dict[Sequence, _Table] = {}
        self.interval = max(1 << (8 * limits.window_back).bit_length(), interval)
        self._context, self._size = context, limits.page_tokens
        self._back, self._reach = limits.window_back, limits.window_reach
        self._replayed, self._approximate = limits.replayed, limits.approximate
        context.pool.on_discard.append(self.pool.forget)

    def find(self, sequence: Sequence, prefix: PrefixHit, latest: int) -> Resume:
        """Find the latest snapshot, unless starting with empty windows is quicker."""
        length, size = prefix.length, self._size
        latest = min(latest, self._decoder_start(sequence)) if self._replayed else latest
        if self._approximate:
            position = min(max(length - self._replayed, 0), latest)
            return _Resume(position, position, exact_from=sys.maxsize)
        goal = position = length if length <= latest else latest - latest % size
        exact_from = min(self._first_kept(length), self.first_needed(goal)) * size
        afresh = max(exact_from - self._reach, 0) // size * size
        partial = prefix.copy_source if goal == length else None
        source = NONE if partial is None else self.pool.of(partial)
        if source == NONE:
            position -= position % size
        while position > afresh:
            first = self.first_needed(position)
            pages = [self.pool.of(page) for page in prefix.shared[first : position // size]]
            if NONE not in pages:
                return _Resume(position, goal, 0, tuple(pages), source)
            position, source = (first + pages.index(NONE)) * size, NONE
        return _Resume(afresh, goal, exact_from if afresh else 0)

    def blocks_to_begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume) -> int:
        assert isinstance(resume, _Resume)
        fresh = self._first_end(sequence, resume) - resume.position // self._size
        return fresh + self.pool.count_idle(resume.shared)

    def has_room(self, sequence: Sequence) -> bool:
        return len(self.tables[sequence].pages) * self._size >= sequence.computed + sequence.least

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        table = self.tables[sequence]
        chunk.window_pages, chunk.attention_start = table.pages.copy(), table.attention_start
        chunk.decoder_start = self._decoder_start(sequence)

    def begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume, step: Step) -> None:
        assert isinstance(resume, _Resume)
        at = resume.position // self._size
        first = at - len(resume.shared)
        self.pool.hold(resume.shared)
        request = sequence.request
        hints = (request.shared_prefix, request.stable_prefix or 0)
        table = self.tables[sequence] = _Table(
            pages=[NONE] * first + list(resume.shared),
            first=first,
            exact=max(first, resume.exact_from // self._size),
            seen=resume.position - 1,
            attention_start=resume.position if resume.exact_from else 0,
            points={prefix.length, len(request.prompt), *hints},  # Requests branch at these.
            forks={prefix.length} if resume.position < resume.goal - self._size else set(),
        )
        self.reserve(sequence, self._first_end(sequence, resume) * self._size, 0)
        if resume.copy_source != NONE:
            step.window_copies.append((resume.copy_source, table.pages[at]))

    def reserve(self, sequence: Sequence, end: int, spare: int) -> int:
        pages = self.tables[sequence].pages
        while len(pages) * self._size < end and self.pool.available() > spare:
            pages.append(self.pool.allocate())
        return min(end, len(pages) * self._size)

    def branch(self, sequence: Sequence, position: int) -> None:
        self.tables[sequence].points.add(position)
        self.tables[sequence].forks.add(position)

    def commit(self, sequence: Sequence) -> list[range]:
        """Share what the sequence has computed, and take the snapshots that are due."""
        table, context = self.tables[sequence], self._context.tables[sequence]
        size, seen, end = self._size, table.seen, sequence.committed
        # While windows are rebuilt, a full-context page may hold more tokens than its window page.
        end_page = end // size if end < context.published else -(-end // size)
        for index in range(max(seen // size, table.exact), end_page):
            self.pool.attach(context.pages[index], table.pages[index])
        intervals = range((seen // self.interval + 1) * self.interval, end + 1, self.interval)
        points = sorted({*intervals, *(point for point in table.points if seen < point <= end)})
        table.seen = end
        return [blocks for point in points if (blocks := self._snapshot_at(sequence, point))]

    def trim(self, sequence: Sequence) -> None:
        table = self.tables[sequence]
        self._release_before(table, self._first_kept(table.seen))

    def snapshot(self, sequence: Sequence) -> list[range]:
        return [self._snapshot_at(sequence, self.tables[sequence].seen)]

    def release(self, sequence: Sequence) -> None:
        table = self.tables.pop(sequence)
        self._release_before(table, len(table.pages))

    def blocks_at(self, end: int) -> range:
        return range(self._first_kept(end), end // self._size)

    def first_needed(self, position: int) -> int:
        return max(position - self._back, 0) // self._size

    def last_snapshot(self, pages: list[int]) -> dict[int, int]:
        return self.cached(pages, self.blocks_at(len(pages) * self._size))

    def serves(self, pages: list[int]) -> bool:
        return len(self.last_snapshot(pages)) == len(self.blocks_at(len(pages) * self._size))

    def forks(self, sequence: Sequence) -> Iterable[int]:
        return self.tables[sequence].forks

    def held(self, sequence: Sequence, indices: Iterable[int]) -> dict[int, int]:
        return {index: self.tables[sequence].pages[index] for index in indices}

    def adopt(self, pages: list[int], blocks: Mapping[int, int], end: int) -> None:
        for index, block in blocks.items():
            self.pool.attach(pages[index], block)
        self.pool.keep(pages[index] for index in self.blocks_at(end))

    def _decoder_start(self, sequence: Sequence) -> int:
        """Under replay, the first token that runs the decoder. A scored prompt needs it for all."""
        replays = self._replayed and not sequence.request.score_prompt
        return max(len(sequence.request.prompt) - self._replayed, 0) if replays else 0

    def _first_kept(self, point: int) -> int:
        """A snapshot reaches back a page further, as a follow-up often changes the last tokens."""
        return self.first_needed((point // self._size - 1) * self._size - self._replayed)

    def _first_end(self, sequence: Sequence, resume: _Resume) -> int:
        """It begins with about as many pages as it will need, so that not too many are admitted."""
        whole, at = -(-sequence.length // self._size), resume.position // self._size
        window = at - len(resume.shared) + self._back // self._size + 3
        return min(whole, max(window, -(-sequence.chunk_end(resume.position) // self._size)))

    def _snapshot_at(self, sequence: Sequence, point: int) -> range:
        """Keep the window at this point, and return its full pages if they are worth saving."""
        table, pages = self.tables[sequence], self._context.tables[sequence].pages
        first, end = max(self._first_kept(point), table.first, table.exact), point // self._size
        if point <= 0 or first > self.first_needed(point):
            return range(0)
        # These pages may have had the window pages of a twin, which has since moved on.
        for index in range(first, end):
            self.pool.attach(pages[index], table.pages[index])
        self.pool.keep(pages[first : -(-point // self._size)])
        return range(first, end) if first <= self.first_needed(end * self._size) else range(0)

    def _release_before(self, table: _Table, end: int) -> None:
        if table.first < end:
            self.pool.release(table.pages[table.first : end])
            table.pages[table.first : end] = [NONE] * (end - table.first)
            table.first = end
