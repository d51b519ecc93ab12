"""A simulated worker's KV cache: the engine's own prefix cache, holding block ids for tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rorqual.backends.step import Chunk, Step
from rorqual.engine.cache.full_context import BlockTable
from rorqual.engine.cache.prefix_cache import PrefixCache
from rorqual.engine.connector.loader import NEGLIGIBLE
from rorqual.tools.simulator.sequence import SimulatedSequence
from rorqual.tools.simulator.world import PageKey, World


@dataclass(frozen=True, slots=True)
class SimulatedHit:
    start: int
    covered: int
    pages: int
    shared: list[int]


class SimulatedCache:
    """This is the `KvCache` that a simulated worker gives the scheduler.

    Loads from the store and from other workers take turns on one link. As in the engine, a load
    only fills memory, and is passed over if computing is quicker.
    """

    def __init__(self, world: World, worker: int, wake: Callable[[], None]) -> None:
        self._world, self._worker, self._wake = world, worker, wake
        self.page_tokens = world.index.page_tokens
        self._pool = PrefixCache(world.limits.pages, world.index.page_blocks)
        self._pool.on_discard.append(self._forget)
        self._keys: dict[int, PageKey] = {}
        self._tables: dict[SimulatedSequence, BlockTable] = {}
        self._link_free_at = 0.0
        self._loading: dict[SimulatedSequence, bool] = {}  # False once it has ended.
        self._saved: dict[SimulatedSequence, int] = {}  # Records.

    def find(self, sequence: SimulatedSequence) -> SimulatedHit:
        limit = sequence.hit_limit
        hit = self._pool.match(
            sequence.scope, sequence.request.blocks, sequence.blocks_in(limit + 1)
        )
        start = min(hit.length * sequence.block_tokens, limit)
        pages = self._missing(sequence.length, hit.shared) + self._pool.count_idle(hit.shared)
        return SimulatedHit(start, start, pages, hit.shared)

    def fits(
        self, sequence: SimulatedSequence, hit: SimulatedHit, promised: int, spare: int
    ) -> bool:
        return hit.pages + promised + spare <= self._pool.available()

    def is_fetching(self, sequence: SimulatedSequence) -> bool:
        return self._loading.get(sequence, False)

    def is_saving(self) -> bool:
        return False

    def has_room(self, sequence: SimulatedSequence) -> bool:
        return self._missing(sequence.length, self._tables[sequence].pages) <= 0

    def pages(self, sequence: SimulatedSequence) -> list[int]:
        return self._tables[sequence].pages

    def describe(self, sequence: SimulatedSequence, chunk: Chunk) -> None:
        """No back end reads a simulated chunk."""

    def fetch(self, sequence: SimulatedSequence, hit: SimulatedHit) -> None:
        if sequence in self._loading:
            return
        world, request, now = self._world, sequence.request, self._world.clock.now
        stored = world.store.find(now, request.arrival.space, request.blocks) * world.block_tokens
        end = min(max(stored, request.found), sequence.hit_limit + 1)
        if min(end, sequence.hit_limit) <= hit.start:
            return
        done_at = max(now, self._link_free_at) + world.costs.loading(hit.start, end)
        if done_at - now <= max(world.costs.computing(hit.start, end), NEGLIGIBLE):
            self._link_free_at, self._loading[sequence] = done_at, True
            world.loaded_tokens += end - hit.start
            table = BlockTable(self._take(hit, end), hit.start)
            world.clock.at(done_at, partial(self._finish_load, sequence, table, end))

    def give_up_slow_saves(self) -> None:
        """Simulated saves take no time."""

    def begin(self, sequence: SimulatedSequence, hit: SimulatedHit, step: Step) -> None:
        self._tables[sequence] = BlockTable(self._take(hit, sequence.length), hit.start)

    def reserve(self, sequence: SimulatedSequence, end: int, spare: int = 0) -> int:
        pages = self._tables[sequence].pages
        while len(pages) * self.page_tokens < sequence.length:
            if self._pool.available() <= spare:
                return sequence.computed
            pages.append(self._pool.allocate())
        return end

    def branch(self, sequence: SimulatedSequence, position: int) -> None:
        """Snapshots are not simulated."""

    def commit(self, sequence: SimulatedSequence) -> None:
        table, end = self._tables[sequence], min(sequence.computed, sequence.known)
        if table.published >= end:
            return
        self._publish(sequence, table, end)
        size = self._world.store.record_blocks * sequence.block_tokens
        saved = self._saved.get(sequence, (sequence.cached or 0) // size)
        if not sequence.awaits_token and end // size > saved:  # Each record is saved as it fills.
            self._saved[sequence] = end // size
            self._save(sequence, end // size * size, None)

    def release(self, sequence: SimulatedSequence) -> None:
        self._loading.pop(sequence, None)
        self._saved.pop(sequence, None)
        table = self._tables.pop(sequence, BlockTable([], 0))
        reused = (sequence.cached or 0) // sequence.block_tokens
        self._save(sequence, table.published, reused if sequence.finished else None)
        self._pool.release(table.pages)

    def forget_all(self) -> None:
        """Take this worker's pages out of the fleet's index."""
        for page in list(self._keys):
            self._forget(page)

    def _missing(self, tokens: int, pages: list[int]) -> int:
        return -(-tokens // self.page_tokens) - len(pages)

    def _take(self, hit: SimulatedHit, tokens: int) -> list[int]:
        self._pool.hold(hit.shared)
        missing = self._missing(tokens, hit.shared)
        return hit.shared + [self._pool.allocate() for _ in range(missing)]

    def _finish_load(self, sequence: SimulatedSequence, table: BlockTable, end: int) -> None:
        self._publish(sequence, table, end)
        self._pool.release(table.pages)
        if sequence in self._loading:
            self._loading[sequence] = False
        self._wake()

    def _publish(self, sequence: SimulatedSequence, table: BlockTable, end: int) -> None:
        start, table.published = table.published, end
        first, last = start // sequence.block_tokens, sequence.blocks_in(end)
        if sequence.blocks_in(start) == last:
            return
        blocks, page_index = sequence.request.blocks, self._world.index
        self._pool.publish(sequence.scope, table.pages, blocks, first, last)
        size, space = page_index.page_blocks, sequence.request.arrival.space
        for index in range(first // size, last // size):
            key = self._keys[table.pages[index]] = (space, blocks[(index + 1) * size - 1])
            page_index.add(key, self._worker)

    def _save(self, sequence: SimulatedSequence, tokens: int, reused: int | None) -> None:
        request, world = sequence.request, self._world
        blocks = request.blocks[: tokens // sequence.block_tokens]
        world.store.save(world.clock.now, request.arrival.space, blocks, reused)

    def _forget(self, page: int) -> None:
        if key := self._keys.pop(page, None):
            self._world.index.remove(key, self._worker)
