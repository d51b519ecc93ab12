"""A tier's faults cost only time, so they are counted and logged instead of raised."""

import errno
import logging
import threading
import time
from collections import Counter

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60  # Between log lines of one kind.
_BY_ERRNO = {
    errno.ENOSPC: "full",
    errno.EDQUOT: "full",
    errno.EFBIG: "full",
    errno.EROFS: "read_only",
    errno.EACCES: "denied",
    errno.EPERM: "denied",
}


class Faults:
    def __init__(self, location: str) -> None:
        self._location = location
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}

    def report(self, kind: str, what: str) -> None:
        with self._lock:
            self._counts[kind] += 1
            if (now := time.monotonic()) < self._quiet_until.get(kind, 0):
                return
            self._quiet_until[kind] = now + _QUIET_SECONDS
        log.warning("store %s: %s: %s", self._location, kind, " ".join(what.split())[:500])

    def report_error(self, doing: str, error: OSError) -> None:
        self.report(_BY_ERRNO.get(error.errno or 0, "unavailable"), f"{doing}: {error}")

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
