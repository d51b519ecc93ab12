"""What a tier holds and for how long. It is never on a request's path."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from rorqual.store.catalog import limits
from rorqual.store.catalog.collector import Collector
from rorqual.store.catalog.database import DatabaseError
from rorqual.store.catalog.index import Deletion, Index, Row, id_of
from rorqual.store.catalog.journal import Journal
from rorqual.store.catalog.policy import Policy, ReuseStatistics, Use, likeliest_reused
from rorqual.store.catalog.scan import scan, sweep
from rorqual.store.faults import Faults
from rorqual.store.tiers import Tier
from rorqual.util import host
from rorqual.util.units import format_size

log = logging.getLogger(__name__)

BUSY_SYNC_SECONDS = 10
IDLE_SYNC_SECONDS = 900
FIRST_SCAN_SECONDS = 10
SCAN_SECONDS = 24 * 3600
RETRY_SECONDS = 30

_PAUSE_SECONDS = 0.005  # Between steps in the background, which share the interpreter's lock.
_WAIT_SECONDS = 3  # The longest that the writer or `close` waits for the maintenance thread.
_DAY = 24 * 3600
_PROTECTED_SECONDS = 3650 * _DAY


class Entry(NamedTuple):
    name: str
    size: int
    depth: int  # Blocks in the chain before this record.


class Catalog:
    """Tracks a tier's records and deletes the old ones. Faults go to `faults`, and never raise."""

    def __init__(
        self,
        tier: Tier,
        faults: Faults,
        *,
        size: int | None,
        daily_writes: int | None,
        policy: Policy = likeliest_reused,
        clock: Callable[[], float] = time.time,
        index_folder: Path | None = None,
        background: bool = True,
    ) -> None:
        """Without `background` there is no thread, and the caller calls `maintain`."""
        self._tier, self._faults, self._clock, self._policy = tier, faults, clock, policy
        self._size, self._daily_writes = size, daily_writes
        self._index = Index(_index_path(tier, index_folder), faults)
        self._journal = Journal(tier, self._index, faults, clock)
        self._collector = Collector(tier, self._index, self._journal, faults, clock)
        self._collecting = threading.Lock()
        self._forgotten: deque[Deletion] = deque()

        # The writer's.
        self._chain: frozenset[bytes] = frozenset()  # The one that is being extended.
        self._reserved = self._faults_seen = 0
        self._reuse_statistics = ReuseStatistics()

        # When each chore is next due.
        self._sync_at = self._collect_at = self._rebuild_at = clock()
        self._scan_at = clock() + FIRST_SCAN_SECONDS
        self._scan: Iterator[None] | None = None
        self._reconciled = False

        self._with_index(self._index.refresh)
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="rorqual-catalog", daemon=True)
        if background:
            self._thread.start()

    @property
    def stored_bytes(self) -> int:
        return self._index.state.bytes

    @property
    def stored_records(self) -> int:
        return self._index.state.records

    @property
    def size(self) -> int:
        """Give the cap. The default asks the device, which the constructor must not wait for."""
        if self._size is None:
            self._size = limits.default_size(self._tier)
        return self._size

    def reserve(self, size: int) -> bool:
        """Say whether a record of this size may be written now. If so, it counts as written.

        Note a chain as running before extending it, and making room will spare it.
        """
        # The writing of a chain ends with a note or a fault.
        if self._faults_seen != self._count_faults():
            self._reserved = 0
        allowed = False
        with self._reporting("making room"):
            allowed = self._may_write(size)
        self._reserved += size * allowed
        self._faults_seen = self._count_faults()
        return allowed

    def note(self, chain: Sequence[Entry], retention: float, reused: int | None) -> None:
        """Add or renew a chain's records, given from its start.

        `reused` is how many blocks the request hit, or None while it is still running.
        """
        if chain and reused is not None:
            self._renew(chain, retention, partial(self._observe, chain, reused))
        else:
            self._renew(chain, retention, None)

    def favour(self, entry: Entry, retention: float) -> None:
        """Add or renew a small record that chains depend on, ranked as high as any of them."""
        self._renew(
            [entry], retention, lambda _: Use(1, 1, math.inf, self._reuse_statistics.usual_gap)
        )

    def protect(self, entry: Entry, retention: float) -> None:
        """Add or renew a record that cannot be made again, ranked above all that can."""
        self._renew([entry], retention, None, head_start=_PROTECTED_SECONDS)

    def forget(self, name: str) -> None:
        """Note that a record was deleted. This never waits, since a request may be calling."""
        self._forgotten.append(Deletion(id_of(name), self._clock()))
        self._wake.set()

    def maintain(self) -> None:
        """Do all that is due by the clock."""
        while not self._step():
            pass

    def prune(self) -> bool:
        """Scan and collect now. False if something that should go is still there."""
        began = self._scan_at = self._sync_at = self._clock()
        self.maintain()
        expired = True
        with suppress(DatabaseError):
            expired = self._index.next_expiry(math.inf) <= began
        return self._reconciled and not expired and self.stored_bytes <= self.size

    def flush(self) -> None:
        """Tell the other hosts now."""
        with self._reporting("writing a journal"):
            self._with_index(self._settle_forgotten)
            self._journal.write_news()

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._wake.set()
            if self._thread.ident is None:
                self._thread.start()  # Only to flush, so that a tier that hangs is left behind.
            self._thread.join(_WAIT_SECONDS)

    def _renew(
        self,
        chain: Sequence[Entry],
        retention: float,
        use: Callable[[float], Use] | None,
        head_start: float = 0,
    ) -> None:
        """`use` describes the finished request, if there is one, at a given time."""
        now, ids = self._clock(), [id_of(entry.name) for entry in chain]

        def renew() -> None:
            self._settle_forgotten()
            rank, uses = (now + self._policy(use(now)), 1) if use else (now + head_start, 0)
            self._index.renew(
                [
                    Row(record, entry.size, entry.depth, uses, now, now + retention, rank)
                    for record, entry in zip(ids, chain, strict=True)
                ]
            )

        if not self._with_index(renew):
            self._scan_at = min(self._scan_at, now + RETRY_SECONDS)
        self._chain, self._reserved = frozenset(() if use else ids), 0
        self._hasten(now, now + retention)

    def _may_write(self, size: int) -> bool:
        def over_cap() -> bool:
            return self.stored_bytes + self._reserved + size > self.size * limits.HIGH_WATER

        # Nothing is deleted for a record that will be refused anyway.
        fits = self._reserved + size <= self.size
        if fits and not self._may_spend(size):
            return False
        if fits and (over_cap() or limits.shortfall(self._tier, size)):
            with self._reporting("making room"):
                self._collect(size)
        if not fits or over_cap():
            self._faults.report("over_size", f"no room within {format_size(self.size)}")
        elif limits.shortfall(self._tier, size):
            self._faults.report("full", "the free space that is left is kept in reserve")
        else:
            return True
        self._may_spend(-size * fits)
        return False

    def _may_spend(self, size: int) -> bool:
        allowance = self._daily_writes
        if allowance is None or self._index.spend(size, int(self._clock() // _DAY), allowance):
            return True
        self._faults.report("daily_writes", f"today's {format_size(allowance)} are written")
        return False

    def _observe(self, chain: Sequence[Entry], reused: int, now: float) -> Use:
        hit = [entry for entry in chain if entry.depth < reused]
        last = self._index.get(id_of(hit[-1].name)) if hit else None
        uses, gap = (last.uses, max(now - last.used, 0)) if last else (0, 0.0)
        share = sum(entry.size for entry in hit) / sum(entry.size for entry in chain)
        return self._reuse_statistics.observe(share, uses, gap)

    def _hasten(self, now: float, expires: float) -> None:
        collect_at = now if self.stored_bytes > (self._size or 0) else expires
        if collect_at < self._collect_at or now + BUSY_SYNC_SECONDS < self._sync_at:
            self._collect_at = min(self._collect_at, collect_at)
            self._sync_at = min(self._sync_at, now + BUSY_SYNC_SECONDS)
            self._wake.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._wake.clear()
            try:
                delay = self._step()
            except Exception:  # A bug here must not leave the store without a collector.
                log.exception("store %s: maintenance failed", self._tier.location)
                delay = RETRY_SECONDS
            if not self._closing.is_set():
                self._wake.wait(max(delay, _PAUSE_SECONDS))
        self.flush()
        self._index.close()

    def _step(self) -> float:
        """Do the most urgent chore, and give the seconds until the next."""
        now = self._clock()
        self._with_index(self._settle_forgotten)
        built = self._index.state.scanned is not None
        if not self._scan and now >= (self._scan_at if built else self._rebuild_at):
            self._scan_at = self._rebuild_at = now + RETRY_SECONDS
            self._scan = self._scan_and_sweep()
        # Half an index would have the wrong records deleted, so a rebuild comes first.
        if self._scan and (not built or now < min(self._sync_at, self._collect_at)):
            running, self._scan = self._scan, None
            with self._reporting("scanning"), suppress(StopIteration):
                next(running)
                self._scan = running
        elif now >= self._sync_at:
            self._sync_at = now + IDLE_SYNC_SECONDS
            self._sync(now)
        elif now >= self._collect_at:
            self._collect_at = math.inf
            self._collect_and_plan()
        else:
            scan_at = self._scan_at if built else self._rebuild_at
            return min(self._sync_at, self._collect_at, scan_at) - now
        return 0

    def _sync(self, now: float) -> None:
        self.flush()
        with self._reporting("reading the journals"):
            self._finish(self._journal.read_news())
            # A fold tells everyone what this index believes, so that must have been checked.
            if self._reconciled and self._index.state.scanned is not None:
                with self._collecting:
                    self._finish(self._collector.fold_journals())
        self._collect_at = now

    def _collect_and_plan(self) -> None:
        with self._reporting("collecting"):
            self._collect()
        # What is still due is stuck, or another's to delete. Expiries are gathered into batches.
        due = soon = self._clock() + RETRY_SECONDS
        with suppress(DatabaseError):
            expiry = self._index.next_expiry(self._clock())
            due = max(soon, expiry) if self.stored_bytes <= self.size else soon
        self._collect_at = min(self._collect_at, due)

    def _collect(self, incoming: int = 0) -> None:
        if not self._collecting.acquire(timeout=_WAIT_SECONDS):
            return
        try:
            stored, coming = self._index.refresh().bytes, self._reserved + incoming
            target = math.inf
            # The chain being written has yet to be noted, and must not lose its start meanwhile.
            spare = self._chain if coming else frozenset()
            if stored + coming > self.size:
                target = self.size * limits.LOW_WATER - coming
            # Where even an empty store would leave the device short, emptying it helps nobody.
            if 0 < (short := limits.shortfall(self._tier, incoming)) <= stored:
                target = min(target, (stored - short) * limits.LOW_WATER)
            if target < math.inf:
                level = self._clock() + _PROTECTED_SECONDS / 2
                self._index.demote(level, stored * limits.PROTECTED_SHARE, _PROTECTED_SECONDS)
            self._finish(self._collector.collect(target, spare))
        finally:
            self._collecting.release()

    def _scan_and_sweep(self) -> Iterator[None]:
        rebuilding, known = self._index.refresh().scanned is None, self._index.learned
        yield from self._journal.read_news()
        yield from scan(self._tier, self._index, self._faults, self._clock())
        if rebuilding and self._index.learned > known:  # That a new store has none is no fault.
            self._faults.report("index", f"rebuilt, with {self.stored_records} records")
        self._reconciled = True
        self._collect_at = self._rebuild_at = now = self._clock()
        self._scan_at = now + SCAN_SECONDS
        yield from sweep(self._tier, self._faults, now)

    def _finish(self, steps: Iterator[None]) -> None:
        for _ in steps:
            if self._closing.is_set():
                break
            if threading.current_thread() is self._thread:
                time.sleep(_PAUSE_SECONDS)

    def _settle_forgotten(self) -> None:
        deletions = []
        with suppress(IndexError):
            while True:
                deletions.append(self._forgotten.popleft())
        if deletions:
            self._index.remove(deletions)
            self._sync_at = min(self._sync_at, self._clock() + BUSY_SYNC_SECONDS)

    def _with_index(self, action: Callable[[], object]) -> bool:
        """Run an action on the index, and after a fault try again on the new index."""
        for _ in range(2):
            with suppress(DatabaseError):
                action()
                return True
        return False

    def _count_faults(self) -> int:
        return sum(self._faults.counts().values())

    @contextmanager
    def _reporting(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._faults.report_error(doing, error)
        except DatabaseError:
            self._with_index(self._index.refresh)


def _index_path(tier: Tier, folder: Path | None) -> Path | None:
    if tier.kind == "memory":
        return None
    digest = blake3(tier.location.encode(errors="surrogatepass")).hexdigest(16)
    return (folder or host.cache_folder() / "index") / f"{digest}.sqlite"
