"""Counts usage without waiting for the disk."""

import logging
import threading
import time
from collections.abc import Callable

from rorqual.core.errors import StartupError
from rorqual.server.metering.ledger import PERIOD_SECONDS, Entry, Ledger, Tally

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.25  # Between writes. It bounds both the disk's work and what a kill can lose.


class Meter:
    """A meter holds sums in memory until its thread can write them to the ledger."""

    def __init__(self, ledger: Ledger, clock: Callable[[], float] = time.time) -> None:
        ledger.add({})  # At the start, a bad file is an error.
        self._ledger = ledger
        self._clock = clock
        self._lock = threading.Lock()
        self._unwritten: dict[Entry, Tally] = {}
        self._fault: str | None = None
        self._due = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rorqual-meter", daemon=True)
        self._thread.start()

    def count(self, key: str, tenant: str, model: str, tally: Tally) -> None:
        period = int(self._clock()) // PERIOD_SECONDS * PERIOD_SECONDS
        self._hold(Entry(period, key, tenant, model), tally)

    def close(self) -> None:
        self._closed.set()
        self._due.set()
        self._thread.join()
        self._write()
        for entry, tally in self._unwritten.items():
            log.error("this usage was not written: %s %s", entry, tally)

    def _hold(self, entry: Entry, tally: Tally) -> None:
        with self._lock:
            self._unwritten[entry] = self._unwritten.get(entry, Tally()) + tally
        self._due.set()

    def _run(self) -> None:
        while self._due.wait() and not self._closed.is_set():
            self._due.clear()
            self._write()
            if self._closed.wait(PAUSE_SECONDS):
                break

    def _write(self) -> None:
        with self._lock:
            tallies, self._unwritten = self._unwritten, {}
        try:
            if tallies:
                self._ledger.add(tallies)
                self._fault = None
        except StartupError as error:
            if self._fault != str(error):
                log.error("%s; usage is held in memory until it can be written", error)
            self._fault = str(error)
            for entry, tally in tallies.items():
                self._hold(entry, tally)
