"""A worker's way to the store and to other workers. It stands for the engine's transfers."""

from collections.abc import Callable
from functools import partial

from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.cache.sliding_window import Start
from rorqual.engine.connector.loader import NEGLIGIBLE
from rorqual.tools.simulator.memory import Memory
from rorqual.tools.simulator.sequence import SimulatedSequence
from rorqual.tools.simulator.world import World


class Link:
    """Loads take turns on it. As in the engine, one only fills memory, and may be passed over."""

    def __init__(self, world: World, memory: Memory, wake: Callable[[], None]) -> None:
        self._world, self._memory, self._wake = world, memory, wake
        self._free_at = 0.0
        self._loading: dict[SimulatedSequence, bool] = {}  # False once it has ended.
        self._saved: dict[SimulatedSequence, int] = {}

    def delays(self, sequence: SimulatedSequence, hit: PrefixHit, start: Start) -> bool:
        if sequence in self._loading:
            return self._loading[sequence]
        world, text, now = self._world, sequence.text, self._world.clock.now
        stored = world.store.find(now, text.space, text.blocks) * text.block_tokens
        end = min(max(stored, sequence.call.found), sequence.hit_limit + 1)
        if min(end, sequence.hit_limit) <= hit.length:
            return False
        done_at = max(now, self._free_at) + world.costs.loading(hit.length, end)
        if done_at - now > max(world.costs.computing(hit.length, end), NEGLIGIBLE):
            return False
        self._free_at, self._loading[sequence] = done_at, True
        world.loaded_tokens += end - hit.length
        self._memory.hold(hit.shared)
        missing = -(-end // self._memory.page_tokens) - len(hit.shared)
        pages = hit.shared + [self._memory.allocate() for _ in range(missing)]
        world.clock.at(done_at, partial(self._land, sequence, pages, hit.length, end))
        return True

    def advanced(self, sequence: SimulatedSequence) -> None:
        """Each record is saved as it fills."""
        size = self._world.store.record_blocks * sequence.text.block_tokens
        records = sequence.published // size
        if not sequence.drawing and records > self._saved.get(
            sequence, (sequence.cached or 0) // size
        ):
            self._saved[sequence] = records
            self._save(sequence, records * size, None)

    def leaves(self, sequence: SimulatedSequence) -> None:
        self._loading.pop(sequence, None)
        self._saved.pop(sequence, None)
        reused = (sequence.cached or 0) // sequence.text.block_tokens
        self._save(sequence, sequence.published, reused if sequence.finished else None)

    def frees_pages_soon(self) -> bool:
        return False

    def _land(self, sequence: SimulatedSequence, pages: list[int], start: int, end: int) -> None:
        self._memory.publish(sequence.request.scope, pages, sequence.text, start, end)
        self._memory.release(pages)
        if sequence in self._loading:
            self._loading[sequence] = False
        self._wake()

    def _save(self, sequence: SimulatedSequence, tokens: int, reused: int | None) -> None:
        text, world = sequence.text, self._world
        blocks = text.blocks[: tokens // text.block_tokens]
        world.store.save(world.clock.now, text.space, blocks, reused)
