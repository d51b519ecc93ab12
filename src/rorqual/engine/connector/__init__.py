"""Moves pages to and from the store and other engines. The engine's thread never waits for it."""

from collections.abc import Callable

from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.cache.sliding_window import Start
from rorqual.engine.connector.context import TransferContext
from rorqual.engine.connector.loader import Loader
from rorqual.engine.connector.receiver import KvReceiver
from rorqual.engine.connector.saver import Saver
from rorqual.engine.connector.sender import KvSender
from rorqual.engine.connector.snapshots import SnapshotLoader
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Sequence


class Connector:
    """The scheduler's `Tiers`."""

    def __init__(self, dock: TransferContext, cost: CostModel) -> None:
        self.dock, self.loader, self._saver = dock, Loader(dock, cost), Saver(dock)
        self._snapshots = SnapshotLoader(dock, cost)
        self.offers, self.intakes = KvSender(dock), KvReceiver(dock)
        self.memory_hits = 0  # Tokens.

    def delays(self, sequence: Sequence, hit: PrefixHit, start: Start) -> bool:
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
