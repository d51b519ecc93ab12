"""What the front end remembers between requests, such as a reply's tokens."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rorqual.core.request import Scope

_ENTRY_BYTES = 400  # What Python spends on a note beside its value.
_UNSTORED_SECONDS = 3600  # A retention of 0 keeps a note off the tiers, but not out of use.


class MetadataStore(Protocol):
    """Values by name, kept with a tenant's KV: any gateway finds them, and a purge removes them.

    A note never changes. Most can be made again, and may be lost at any time. A `vital` one, such
    as a stored response, cannot, so it is the last to make room. Any thread may call.
    """

    def get(self, scope: Scope, name: bytes, retention: float, vital: bool = False) -> bytes | None:
        """Find a note and renew it. This may wait for a tier, so keep it off the event loop.

        A tier that does not answer is a miss, but for a vital note it is an `OverloadedError`.
        """

    def put(
        self, scope: Scope, name: bytes, value: bytes, retention: float, vital: bool = False
    ) -> None:
        """Return at once. This process finds the note from now on, and others soon."""


@dataclass(slots=True)
class _Held:
    value: bytes
    size: int
    expires: float


class MemoryMetadata:
    """Notes that last no longer than the process. The least recently used make room."""

    def __init__(self, size: int = 64 << 20, clock: Callable[[], float] = time.monotonic) -> None:
        self._size = self._room = size
        self._clock = clock
        self._lock = threading.Lock()
        self._held: OrderedDict[tuple[Scope, bytes], _Held] = OrderedDict()

    def get(self, scope: Scope, name: bytes, retention: float, vital: bool = False) -> bytes | None:
        with self._lock:
            held = self._renew((scope, name), retention)
        return held.value if held else None

    def put(
        self, scope: Scope, name: bytes, value: bytes, retention: float, vital: bool = False
    ) -> None:
        size = len(scope.salt) + len(name) + len(value) + _ENTRY_BYTES
        with self._lock:
            if self._renew((scope, name), retention) or size > self._size:
                return
            self._held[scope, name] = _Held(value, size, self._expiry(retention))
            self._room -= size
            while self._room < 0:
                self._room += self._held.popitem(last=False)[1].size

    def erase(self, selects: Callable[[str], bool]) -> None:
        with self._lock:
            for key in [key for key in self._held if selects(key[0].tenant)]:
                self._room += self._held.pop(key).size

    def _renew(self, key: tuple[Scope, bytes], retention: float) -> _Held | None:
        if not (held := self._held.get(key)):
            return None
        if held.expires <= self._clock():
            self._room += self._held.pop(key).size
            return None
        held.expires = max(held.expires, self._expiry(retention))
        self._held.move_to_end(key)
        return held

    def _expiry(self, retention: float) -> float:
        return self._clock() + (retention or _UNSTORED_SECONDS)
