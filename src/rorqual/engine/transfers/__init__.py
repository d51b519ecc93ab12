"""Moves pages to and from the store and other engines. The engine's thread never waits for it."""

from collections.abc import Callable

from rorqual.engine.cost import CostModel
from rorqual.engine.pages import Match
from rorqual.engine.sequence import Sequence
from rorqual.engine.transfers.dock import Dock
from rorqual.engine.transfers.intakes import Intakes
from rorqual.engine.transfers.loader import Loader
from rorqual.engine.transfers.offers import Offers
from rorqual.engine.transfers.saver import Saver
from rorqual.engine.transfers.snapshots import SnapshotLoader
from rorqual.engine.windows import Start


class Transfers:
    """The scheduler's `Tiers`."""

    def __init__(self, dock: Dock, cost: CostModel) -> None:
        self.dock, self.loader, self._saver = dock, Loader(dock, cost), Saver(dock)
        self._snapshots = SnapshotLoader(dock, cost)
        self.offers, self.intakes = Offers(dock), Intakes(dock)
        self.memory_hits = 0  # Tokens.

    def delays(self, sequence: Sequence, hit: Match, start: Start) -> bool:
        if self.dock.store.erasures.must_wait(sequence.request.scope.tenant):
            return True
        if self.loader.delays(sequence, hit) or self._snapshots.delays(sequence, hit, start):
            return True
        self._snapshots.forget(sequence)
        loaded = self.loader.forget(sequence)
        if not sequence.request.output:  # What it brings from another engine is no hit.
            self.memory_hits += max(start.position - loaded, 0)
        return False

    def snapped(self, sequence: Sequence, blocks: range) -> None:
        self._saver.snapped(sequence, blocks)

    def advanced(self, sequence: Sequence) -> None:
        self._saver.advanced(sequence)

    def leaves(self, sequence: Sequence) -> None:
        self.loader.forget(sequence)
        self._snapshots.forget(sequence)
        self._saver.leaves(sequence)

    def frees_pages_soon(self) -> bool:
        return self._saver.frees_pages_soon()

    def erase(self, selects: Callable[[str], bool]) -> None:
        """End the selected tenants' transfers now, so that none of them publishes or writes."""
        for transfers in (self._saver, self.loader, self._snapshots, self.offers, self.intakes):
            transfers.erase(selects)

    def poll(self) -> None:
        """End the transfers that are done or overdue."""
        self._saver.poll()
        self.loader.poll()
        self._snapshots.poll()
        self.intakes.poll()
