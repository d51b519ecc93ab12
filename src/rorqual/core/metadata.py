"""Metadata is what the front end remembers between requests, such as a reply's tokens."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, Protocol

from cachetools import LRUCache

from rorqual.core.request import Scope

# Bulk entries, such as texts' embeddings, come by the thousand, and must neither delay the others
# nor push them out. A vital one, such as a stored response, cannot be made again.
Priority = Literal["bulk", "usual", "vital"]

_ENTRY_BYTES = 400  # What Python spends on an entry beside its value.
_UNSTORED_SECONDS = 3600  # A retention of 0 keeps an entry off the tiers, but not out of use.


class MetadataStore(Protocol):
    """This keeps named values with a tenant's KV: any gateway finds them, and a purge removes them.

    An entry never changes. Most can be made again, and may be lost at any time. A vital one is
    the last to be evicted. Any thread may call.
    """

    def get(
        self, scope: Scope, name: bytes, retention: float, priority: Priority = "usual"
    ) -> bytes | None:
        """Find an entry and renew it. This may wait for a tier, so keep it off the event loop.

        A tier that does not answer is a miss, but for a vital entry it is an `OverloadedError`.
        """

    def put(
        self,
        scope: Scope,
        name: bytes,
        value: bytes,
        retention: float,
        priority: Priority = "usual",
    ) -> None:
        """Add an entry without waiting. This process finds it from now on, and others soon."""

    def commit(self, scope: Scope, name: bytes, value: bytes, retention: float) -> None:
        """Write a vital entry to every tier, over any other value, or raise `OverloadedError`.

        No `put` brings that other value back, but processes that hold it in memory keep it there.
        """

    def forget(self, scope: Scope, name: bytes) -> None:
        """Drop an entry from this process's memory. The tiers keep theirs."""


@dataclass(slots=True)
class _Entry:
    value: bytes
    size: int
    expires: float


class MemoryMetadata:
    """This `MetadataStore` lasts no longer than the process, and evicts the least recently used."""

    def __init__(self, size: int = 64 << 20, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: LRUCache[tuple[Scope, bytes], _Entry] = LRUCache(size, attrgetter("size"))

    def get(
        self, scope: Scope, name: bytes, retention: float, priority: Priority = "usual"
    ) -> bytes | None:
        with self._lock:
            entry = self._renew((scope, name), retention)
        return entry.value if entry else None

    def put(
        self,
        scope: Scope,
        name: bytes,
        value: bytes,
        retention: float,
        priority: Priority = "usual",
    ) -> None:
        size = len(scope.salt) + len(name) + len(value) + _ENTRY_BYTES
        with self._lock:
            if not self._renew((scope, name), retention) and size <= self._entries.maxsize:
                self._entries[scope, name] = _Entry(value, size, self._expiry(retention))

    def commit(self, scope: Scope, name: bytes, value: bytes, retention: float) -> None:
        self.put(scope, name, value, retention)

    def forget(self, scope: Scope, name: bytes) -> None:
        with self._lock:
            self._entries.pop((scope, name), None)

    def erase(self, selects: Callable[[str], bool]) -> None:
        with self._lock:
            for key in [key for key in self._entries if selects(key[0].tenant)]:
                del self._entries[key]

    def _renew(self, key: tuple[Scope, bytes], retention: float) -> _Entry | None:
        if not (entry := self._entries.get(key)):
            return None
        if entry.expires <= self._clock():
            del self._entries[key]
            return None
        entry.expires = max(entry.expires, self._expiry(retention))
        return entry

    def _expiry(self, retention: float) -> float:
        return self._clock() + (retention or _UNSTORED_SECONDS)
