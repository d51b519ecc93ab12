"""The server's side of a purge: it watches a tier for calls, erases, and confirms."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from rorqual.store.daemon_executor import DaemonExecutor
from rorqual.store.erasure import Erasures
from rorqual.store.faults import Faults
from rorqual.store.keys import tenant_id
from rorqual.store.purging import log, purge
from rorqual.store.purging.log import Order
from rorqual.store.purging.registry import HEARD, Server, clear_ended, open_calls
from rorqual.store.tiers import Tier

POLL_SECONDS = 2.0
_HURRIED_POLL_SECONDS = 0.2  # After a call, since a purge may have a second round.
_DOUBT_SECONDS = 1.0  # The longest that requests wait to learn whether they missed a purge.
_START_SECONDS = 5.0
_CLOSE_SECONDS = 3.0
_CLOCK_SKEW_SECONDS = 60.0


def _clock() -> float:
    """Give the time by a clock that runs on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class PurgeWatcher:
    """A watcher keeps one process up to date with the purges of one tier, on its own thread.

    Each reading of the calls renews a lease. A process whose lease has lapsed, because it was
    paused or cut off, leaves the tier alone until it has read the log of purges again.
    """

    def __init__(
        self,
        tier: Tier,
        faults: Faults,
        erasures: Erasures,
        server: Server,
        drain: Callable[[], object],
    ) -> None:
        """`drain` waits for the writes to the tier that have been queued so far."""
        self._tier, self._faults, self._erasures = tier, faults, erasures
        self._server, self._drain = server, drain
        self._nearer: Sequence[PurgeWatcher] = ()
        self._farther: Sequence[PurgeWatcher] = ()
        self._registered = False

        self._orders: frozenset[Order] | None = None  # None until the log is first read.
        self._generations: dict[str, bytes] = {}
        self._opened_at = time.time()
        self._unannounced: set[str] = set()
        self._calls: set[str] = set()  # Those that have been taken up.
        self._failing: set[str] = set()

        self._polled_at = self._read_at = -math.inf  # When the last poll, and good poll, began.
        self._outdated_at = self._called_at = -math.inf
        self._doubted_at: float | None = None
        self._polling_since: float | None = None

        self._answering = DaemonExecutor(1)
        self._wake, self._polled, self._closing = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._run, name="rorqual-purges", daemon=True)

    @staticmethod
    def start(watchers: Sequence["PurgeWatcher"]) -> None:
        """Start the watchers of a store, nearest first, and wait a while for their first polls."""
        for place, watcher in enumerate(watchers):
            watcher._nearer, watcher._farther = watchers[:place], watchers[place + 1 :]
        for watcher in watchers:
            watcher._thread.start()
        for watcher in watchers:
            watcher._polled.wait(_START_SECONDS)

    @property
    def is_current(self) -> bool:
        return self._read_at > max(_clock() - purge.LEASE_SECONDS, self._outdated_at)

    def in_doubt(self) -> bool:
        if self.is_current:
            return False
        if (since := self._doubted_at) is None:
            since = self._doubted_at = _clock()
            self._wake.set()
        return self._polled_at < since and _clock() < since + _DOUBT_SECONDS

    def catch_up(self, patience: float) -> bool:
        return self._await_poll(lambda: self.is_current, patience)

    def may_write(self) -> bool:
        """Say whether the process is up to date and registered, as a purge waits for no other."""
        return self._await_poll(lambda: self.is_current and self._registered, _DOUBT_SECONDS)

    def announce(self, tenant: str) -> None:
        self._unannounced.add(tenant)
        self._wake.set()

    def purged_since(self, tenant: str, when: float) -> bool | None:
        if (orders := self._orders) is None:
            return None
        return log.selection_of([each for each in orders if each.given_at >= when])(tenant)

    def generation(self, tenant: str) -> bytes | None:
        """Give what purges add to the tenant's keys here, or None if that cannot be known now."""
        if not self.catch_up(0):
            return None
        if tenant not in (known := self._generations):
            known[tenant] = log.generation(self._known_orders(), tenant_id(tenant))
        return known[tenant]

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        if os.getpid() == self._server.pid:
            self._thread.join(_CLOSE_SECONDS)

    def _await_poll(self, condition: Callable[[], bool], patience: float) -> bool:
        """If the condition fails, give a fresh poll a moment to mend that."""
        if condition():
            return True
        asked = _clock()
        deadline = (self._polling_since or asked) + patience  # A tier that hangs gets less.
        self._wake.set()
        while not condition() and (
            self.in_doubt() or (self._polled_at < asked and _clock() < deadline)
        ):
            time.sleep(0.002)
        return condition()

    def _known_orders(self) -> set[Order]:
        """A farther tier's orders count here at once, though they take a while to be copied."""
        return {order for each in (self, *self._farther) for order in each._orders or ()}

    def _run(self) -> None:
        clear_ended(self._tier)
        while not self._closing.is_set():
            self._wake.clear()
            began = self._polling_since = _clock()
            if self._attempt("looking for purges", self._poll):
                self._read_at = began
                if _clock() < began + _DOUBT_SECONDS:  # A slow tier holds up requests only once.
                    self._doubted_at = None
            self._polled_at, self._polling_since = began, None
            self._polled.set()
            self._attempt("noting a tenant", self._write_tenants)
            hurried = began < self._called_at + purge.LEASE_SECONDS
            self._wake.wait(began + (_HURRIED_POLL_SECONDS if hurried else POLL_SECONDS) - _clock())
        self._answering.shutdown()
        with suppress(OSError):
            self._write_tenants()
            self._tier.delete(self._server.name)

    def _attempt(self, doing: str, action: Callable[[], None]) -> bool:
        """Run a chore that is repeated, and report only the first of a run of faults."""
        try:
            action()
        except OSError as error:
            if doing not in self._failing:
                self._faults.report_error(doing, error)
            self._failing.add(doing)
            return False
        self._failing.discard(doing)
        return True

    def _poll(self) -> None:
        # It registers and then reads the log, while a purge writes the log and then lists the
        # servers. So at least one of them sees the other.
        is_known = self._tier.get(self._server.name, 1) is not None
        if not is_known:
            self._registered = False
        registered = is_known or self._attempt("registering", self._register)
        calls = {
            name
            for name in open_calls(self._tier)
            if name.startswith(self._server.calls) and not name.endswith(HEARD)
        }
        new_calls = calls - self._calls
        if new_calls or not (self._registered and self.is_current):
            new_orders = self._read_log()
            if new_orders or new_calls:
                self._take_up(new_calls)
        self._calls, self._registered = calls, registered

    def _register(self) -> None:
        last_tier = self._farther[-1]._tier.location if self._farther else None
        self._server.register(self._tier, last_tier)

    def _write_tenants(self) -> None:
        for tenant in list(self._unannounced) if self._registered else ():
            if self._tier.get(marker := log.tenant_marker(tenant_id(tenant)), 1) is None:
                self._tier.put(marker, [])
            self._unannounced.remove(tenant)

    def _read_log(self) -> bool:
        """Begin to erase what the log newly orders, and say whether it has changed."""
        orders, before = log.read_orders(self._tier), self._orders
        new = orders - self._known_orders()
        if before is None:  # Memory holds nothing from before the start.
            new = frozenset(o for o in new if o.given_at > self._opened_at - _CLOCK_SKEW_SECONDS)
        if new:
            with self._erasures.erasing(log.selection_of(new)):
                self._adopt(orders)
                for watcher in self._farther:  # The same purge may have changed their keys.
                    watcher._outdated_at = _clock()
                    watcher._wake.set()
        else:
            self._adopt(orders)
        return orders != (before or frozenset())

    def _adopt(self, orders: frozenset[Order]) -> None:
        self._orders = orders
        for watcher in (*self._nearer, self):
            watcher._generations = {}

    def _take_up(self, calls: set[str]) -> None:
        for watcher in (*self._nearer, self) if calls else ():
            watcher._called_at = _clock()
            if watcher is not self:
                watcher._wake.set()
        self._answering.submit(self._answer, calls)
        with suppress(OSError):  # This only makes the purge more patient.
            for call in calls:
                self._tier.put(call + HEARD, [])
        self._answering.submit(self._forget, calls)

    def _answer(self, calls: set[str]) -> None:
        """Confirm the calls, once nothing that was purged is in memory or in a nearer tier."""
        try:
            self._erasures.wait()
            self._drain()
            for watcher in reversed(self._nearer):
                self._forward(watcher._tier)
            for call in calls:
                self._tier.delete(call)
        except OSError as error:
            self._faults.report("purge", f"it could not be finished: {error}")

    def _forget(self, calls: set[str]) -> None:
        for call in calls:
            self._tier.delete(call + HEARD)

    def _forward(self, tier: Tier) -> None:
        """Purge a nearer tier, which may be a disk that only this machine can reach."""
        if orders := (self._orders or frozenset()) - log.read_orders(tier):
            [result] = purge.carry_out([tier], [orders])
            if faults := [*result.unconfirmed, *(problem.name for problem in result.problems)]:
                raise OSError(f"{tier.location} still has {faults[0]}")
