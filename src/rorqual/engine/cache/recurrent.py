"""The state of recurrent layers, which sums up all earlier tokens and cannot be cut back.

A running sequence has one block, which every step advances. So a hit can begin only at a snapshot:
a copy of that block at the end of a page, which a step writes as it passes there. The end of a
reply is not known ahead, so a reply takes a *rolling* snapshot at each page, and drops the last.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rorqual.backends.step import MOST_TENTATIVE, Chunk, Limits, Step
from rorqual.engine.cache.block_pool import NONE, SnapshotPool
from rorqual.engine.cache.full_context import FullContext
from rorqual.engine.cache.kind import Resume, SnapshotKind
from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.cache.snapshot_points import SnapshotPoints, slack
from rorqual.engine.sequence import Sequence

_ROLLING_PAGES = 8  # Between a prompt's rolling snapshots, for a client that gives up and retries.


@dataclass(slots=True)
class _Table:
    block: int
    points: SnapshotPoints
    rolls_from: int  # From here on, it takes a rolling snapshot at every page.
    seen: int  # The position of its latest snapshot.
    kept: int  # That of its latest snapshot that is not a rolling one.
    writing: dict[int, int] = field(default_factory=dict)  # Blocks, by positions not yet final.
    rolling: list[int] = field(default_factory=list)  # Positions.


class RecurrentState(SnapshotKind):
    part = "recurrent"
    pool: SnapshotPool

    def __init__(self, limits: Limits, context: FullContext, interval: int) -> None:
        self.pool, self.interval = SnapshotPool(limits.recurrent_blocks), interval
        self.tables: dict[Sequence, _Table] = {}
        self._context, self._size = context, limits.page_tokens
        self._slack = slack(self._size)
        self._rolling: set[int] = set()  # The pages whose snapshots nobody has asked to keep.
        context.pool.on_discard += [self.pool.forget, self._rolling.discard]

    def find(self, sequence: Sequence, prefix: PrefixHit, latest: int) -> Resume:
        position = self._newest(prefix.shared[: latest // self._size])
        return Resume(position, position if latest - position < self._slack else latest)

    def blocks_to_begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume) -> int:
        return 1

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        table, end = self.tables[sequence], chunk.start + len(chunk.tokens)
        chunk.recurrent_block = table.block
        chunk.snapshots = {at: b for at, b in table.writing.items() if chunk.start < at <= end}

    def begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume, step: Step) -> None:
        start = resume.position
        sources = list(self.cached(prefix.shared, self.blocks_at(start)).values())
        self._keep(prefix.shared[index] for index in self.blocks_at(start))
        block = self.pool.allocate()  # Even the source will do: copies come first in a step.
        step.recurrent_copies += [(source, block) for source in sources]
        points = SnapshotPoints.of(sequence.request, prefix.length, start, self._size)
        rolls_from = sequence.length - (self._slack if sequence.request.output else self._size // 2)
        self.tables[sequence] = _Table(block, points, rolls_from, seen=start, kept=start)

    def reserve(self, sequence: Sequence, end: int, spare: int) -> int:
        """Find blocks for the snapshots that are due, as far as there are any, and limit drafts."""
        table, size = self.tables[sequence], self._size
        end = min(end, sequence.length + MOST_TENTATIVE - 1)
        for at in range(max(sequence.computed, table.seen) // size * size + size, end + 1, size):
            rolls = at >= table.rolls_from or at % (_ROLLING_PAGES * size) == 0
            if (rolls or self._stays(table, at)) and at not in table.writing:
                if not self.pool.available():
                    break
                table.writing[at] = self.pool.allocate()
        return end

    def branch(self, sequence: Sequence, position: int) -> None:
        self.tables[sequence].points.add_fork(position)

    def commit(self, sequence: Sequence) -> list[range]:
        table, end, saved = self.tables[sequence], sequence.committed, []
        for at in sorted(at for at in table.writing if at <= end):
            page, block = self._page_at(sequence, at), table.writing.pop(at)
            if self.pool.of(page) == NONE:
                self._rolling.add(page)
            self.pool.attach(page, block)
            self.pool.keep([page])
            self.pool.release([block])
            table.seen = at
            if self._stays(table, at):
                self._keep([page])
                table.kept = at
                saved.append(self.blocks_at(at))
            else:
                table.rolling.append(at)
        while len(table.rolling) > 1 and table.rolling[1] <= end - self._size // 2:
            self._drop(sequence, table.rolling.pop(0))
        return saved

    def snapshot(self, sequence: Sequence) -> list[range]:
        """Keep a rolling snapshot, a little before the end, since a client may cut a reply."""
        table, end = self.tables[sequence], sequence.committed
        latest = end - self._size // 2 if sequence.finished else end
        best = max((at for at in table.rolling if table.kept < at <= latest), default=0)
        if end - table.kept < self._slack or not self.held(sequence, self.blocks_at(best)):
            return []
        self._keep([self._page_at(sequence, best)])
        return [self.blocks_at(best)]

    def release(self, sequence: Sequence) -> None:
        table = self.tables.pop(sequence)
        self.pool.release([table.block, *table.writing.values()])
        for at in table.rolling:
            self._drop(sequence, at)

    def blocks_at(self, end: int) -> range:
        return range(self.first_needed(end), end // self._size)

    def first_needed(self, position: int) -> int:
        return max(position // self._size - 1, 0)

    def held(self, sequence: Sequence, indices: Iterable[int]) -> dict[int, int]:
        return self.cached(self._context.tables[sequence].pages, indices)

    def adopt(self, pages: list[int], blocks: Mapping[int, int], end: int) -> None:
        for index, block in blocks.items():
            self.pool.attach(pages[index], block)
        self._keep(pages[index] for index in blocks)

    def last_snapshot(self, pages: list[int]) -> dict[int, int]:
        return self.cached(pages, self.blocks_at(self._newest(pages)))

    def serves(self, pages: list[int]) -> bool:
        return len(pages) * self._size - self._newest(pages) < self._slack

    def forks(self, sequence: Sequence) -> Iterable[int]:
        return self.tables[sequence].points.forks

    def _newest(self, pages: list[int]) -> int:
        """Give the position of the last snapshot that these pages have, or 0."""
        ends = range(len(pages), 0, -1)
        return next((end for end in ends if self.pool.of(pages[end - 1]) != NONE), 0) * self._size

    def _stays(self, table: _Table, position: int) -> bool:
        return position in table.points or position % self.interval == 0

    def _page_at(self, sequence: Sequence, position: int) -> int:
        return self._context.tables[sequence].pages[position // self._size - 1]

    def _keep(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._rolling.discard(page)
            self.pool.keep([page])

    def _drop(self, sequence: Sequence, position: int) -> None:
        if (page := self._page_at(sequence, position)) in self._rolling:
            self._rolling.remove(page)
            self.pool.forget(page)
