"""Gives one request its view of the metadata store: one scope's entries about one model."""

import time
from dataclasses import dataclass

from rorqual.core.metadata import MetadataStore
from rorqual.core.request import Scope
from rorqual.util.lru import ScopedLru

_MAX_WASTED = 0.5  # Seconds that a request may spend on entries that turn out not to exist.


@dataclass(slots=True)
class ScopedMetadata:
    store: MetadataStore
    # The names that were missed, or a history from elsewhere would be sought on every turn.
    absent: ScopedLru[bool]
    scope: Scope
    retention: float
    model: bytes  # A digest of the model and its template.
    _wasted: float = 0

    def get(self, name: bytes) -> bytes | None:
        return self.store.get(self.scope, name, self.retention)

    def get_if_likely(self, name: bytes) -> bytes | None:
        """Find an entry, unless it was missed before and this process has not put it since."""
        if self.absent.get((self.scope, name)):
            return None
        began = time.monotonic()
        if self._wasted < _MAX_WASTED and (value := self.get(name)) is not None:
            return value
        self._wasted += time.monotonic() - began
        self.absent.put((self.scope, name), True, len(self.scope.salt))
        return None

    def put(self, name: bytes, value: bytes) -> None:
        self.store.put(self.scope, name, value, self.retention)
        if self.absent.get((self.scope, name)):
            self.absent.put((self.scope, name), False, len(self.scope.salt))
