"""The KV cache manager: the scheduler's one way to all kinds of state, and to the store."""

from rorqual.backends.step import Chunk, Step
from rorqual.engine.cache.kind import SnapshotKind, StateKind
from rorqual.engine.cache.state import CacheHit, ModelState
from rorqual.engine.cache.thinning import Thinning
from rorqual.engine.connector.loader import Loader
from rorqual.engine.connector.saver import Saver
from rorqual.engine.sequence import Sequence


class CacheManager:
    """The scheduler's `KvCache`, whose methods are described there."""

    def __init__(self, state: ModelState, loader: Loader, saver: Saver, thinning: Thinning) -> None:
        self.memory_hits = 0  # Tokens.
        self._state, self._kinds = state, state.kinds
        self._loader, self._saver, self._thinning = loader, saver, thinning

    def find(self, sequence: Sequence) -> CacheHit:
        return self._state.find(sequence)

    def fits(self, sequence: Sequence, hit: CacheHit, promised: int, spare: int) -> bool:
        return hit.pages + promised + spare <= self._state.prefix_cache.available() and all(
            kind.blocks_to_begin(sequence, hit.prefix, hit.resumes[kind]) + spare
            <= kind.pool.available()
            for kind in self._state.snapshot_kinds
        )

    def is_fetching(self, sequence: Sequence) -> bool:
        return self._loader.is_fetching(sequence)

    def is_saving(self) -> bool:
        return self._saver.is_busy()

    def has_room(self, sequence: Sequence) -> bool:
        for kind in self._kinds:  # noqa: SIM110 (a generator would triple the time)
            if not kind.has_room(sequence):
                return False
        return True

    def pages(self, sequence: Sequence) -> list[int]:
        return self._state.context.tables[sequence].pages

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        for kind in self._kinds:
            kind.describe(sequence, chunk)

    def fetch(self, sequence: Sequence, hit: CacheHit) -> None:
        self._loader.fetch(sequence, hit)

    def give_up_slow_saves(self) -> None:
        self._saver.give_up_slow()

    def begin(self, sequence: Sequence, hit: CacheHit, step: Step) -> None:
        loaded = self._loader.forget(sequence)
        if not sequence.request.output:  # What it brings from another engine is no hit.
            self.memory_hits += max(hit.start - loaded, 0)
        for kind in self._kinds:
            kind.begin(sequence, hit.prefix, hit.resumes[kind], step)

    def reserve(self, sequence: Sequence, end: int, spare: int = 0) -> int:
        for kind in self._kinds:
            end = kind.reserve(sequence, end, spare)
        return end

    def branch(self, sequence: Sequence, position: int) -> None:
        for kind in self._kinds:
            kind.branch(sequence, position)

    def commit(self, sequence: Sequence) -> None:
        for kind in self._kinds:
            for blocks in kind.commit(sequence):
                self._save(kind, sequence, blocks, leaving=False)
            kind.trim(sequence)

    def release(self, sequence: Sequence) -> None:
        self._loader.forget(sequence)
        if sequence in self._state.context.tables:
            for kind in self._kinds:
                for blocks in kind.snapshot(sequence):
                    self._save(kind, sequence, blocks, leaving=True)
            if sequence.finished and self._state.snapshot_kinds:
                self._thinning.thin(sequence)
            for kind in reversed(self._kinds):  # The others are found through the first's pages.
                kind.release(sequence)

    def _save(self, kind: StateKind, sequence: Sequence, blocks: range, *, leaving: bool) -> None:
        writes = self._saver.save(kind, sequence, blocks, leaving=leaving)
        if isinstance(kind, SnapshotKind):
            self._thinning.note(kind, sequence, blocks, writes)
