"""Deleting records: those that have expired, and then the lowest in rank."""

import math
from collections.abc import Callable, Iterator, Set

from rorqual.store.catalog.index import Deletion, Index, Row, name_of
from rorqual.store.catalog.journal import Journal
from rorqual.store.catalog.lease import Lease
from rorqual.store.faults import Faults
from rorqual.store.record import MAGIC
from rorqual.store.tiers import Tier

BATCH = 64
STUCK_SECONDS = 600  # Before an undeletable record is tried again.


class Collector:
    """Deletes records, for one thread at a time. Its methods yield after each bounded step."""

    def __init__(
        self, tier: Tier, index: Index, journal: Journal, faults: Faults, clock: Callable[[], float]
    ) -> None:
        self._tier, self._index, self._journal = tier, index, journal
        self._faults, self._clock = faults, clock
        self._lease = Lease(tier, clock)

    def collect(self, target: float = math.inf, spare: Set[bytes] = frozenset()) -> Iterator[None]:
        """Delete until at most `target` bytes are left, unless another holds the lease."""
        if not self._victims(target, spare):
            return
        try:
            if not self._hold():
                return
            yield from self._journal.read_news()  # Others may have renewed or deleted the victims.
            while (victims := self._victims(target, spare)) and self._hold():
                if not self._delete(victims):
                    break  # More likely the tier's fault than these records'.
                yield
            self._journal.write_news()  # Or the next holder would free the same bytes again.
        finally:
            self._lease.release()

    def fold_journals(self) -> Iterator[None]:
        try:
            if (names := self._journal.foldable()) and self._hold():
                for _ in self._journal.fold(names):
                    yield
                    if not self._hold():
                        break
        finally:
            self._lease.release()

    def _hold(self) -> bool:
        return self._lease.hold(self._index.state.owner)

    def _victims(self, target: float, spare: Set[bytes]) -> list[Row]:
        now, limit = self._clock(), BATCH + len(spare)
        if expired := [row for row in self._index.expired(now, limit) if row.id not in spare]:
            return expired[:BATCH]
        victims: list[Row] = []
        if (excess := self._index.state.bytes - target) > 0:
            for row in self._index.lowest(now, limit):
                if excess > 0 and row.id not in spare:
                    victims.append(row)
                    excess -= row.size
        return victims[:BATCH]

    def _delete(self, victims: list[Row]) -> bool:
        """Delete a batch of records, and give False if none of it could be deleted."""
        gone, stuck = [], []
        for row in victims:
            name = name_of(row.id)
            try:
                if self._tier.get(name, len(MAGIC)) == MAGIC:  # Else it is gone, or not ours.
                    self._tier.delete(name)
                gone.append(Deletion(row.id, self._clock()))
            except OSError as error:
                self._faults.report("undeletable", f"{name} is skipped: {error}")
                stuck.append(row.id)
        self._index.remove(gone)
        if stuck:
            self._index.pass_over(stuck, self._clock() + STUCK_SECONDS)
        return len(stuck) < BATCH
