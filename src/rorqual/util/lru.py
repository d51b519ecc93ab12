"""An LRU cache for what the front end derives from tenants' requests."""

import threading
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

from rorqual.core.request import Scope

V = TypeVar("V")
Key = tuple[Scope, *tuple[Hashable, ...]]

_ENTRY_BYTES = 300  # What Python spends on an entry beside its text.


class ScopedLru(Generic[V]):
    """This cache holds up to `size` bytes, and can erase a tenant's entries. Threads share it."""

    def __init__(self, size: int) -> None:
        self._entries: LRUCache[Key, tuple[V, int]] = LRUCache(size, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: Key) -> V | None:
        with self._lock:
            try:  # The cache's own `get` would look the key up once more.
                return self._entries[key][0]
            except KeyError:
                return None

    def drop(self, key: Key) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def put(self, key: Key, value: V, size: int = 0) -> None:
        """Add an entry, whose value and key take `size` bytes."""
        size += _ENTRY_BYTES
        if size <= self._entries.maxsize // 2:  # Or one entry would push out most of the others.
            with self._lock:
                self._entries[key] = value, size

    def erase(self, selects: Callable[[str], bool]) -> None:
        with self._lock:
            keys = list(self._entries)
        for key in keys:  # Outside the lock, since `selects` hashes each name.
            if selects(key[0].tenant):
                self.drop(key)
