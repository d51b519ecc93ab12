"""The notes of one scope about one model, as one request sees them."""

import time
from dataclasses import dataclass

from rorqual.core.metadata import MetadataStore
from rorqual.core.request import Scope
from rorqual.util.lru import Memo

_PATIENCE = 0.5  # Seconds that a request may spend on notes that turn out not to exist.


@dataclass(slots=True)
class ScopedMetadata:
    store: MetadataStore
    absent: Memo[bool]  # Or a history from elsewhere would be sought in every tier on every turn.
    scope: Scope
    retention: float
    model: bytes  # A digest of the model and its template.
    _wasted: float = 0

    def get(self, name: bytes) -> bytes | None:
        return self.store.get(self.scope, name, self.retention)

    def get_if_likely(self, name: bytes) -> bytes | None:
        """Once a note was missed, only this process can make it appear."""
        if self.absent.get((self.scope, name)):
            return None
        began = time.monotonic()
        if self._wasted < _PATIENCE and (value := self.get(name)) is not None:
            return value
        self._wasted += time.monotonic() - began
        self.absent.put((self.scope, name), True, len(self.scope.salt))
        return None

    def put(self, name: bytes, value: bytes) -> None:
        self.store.put(self.scope, name, value, self.retention)
        if self.absent.get((self.scope, name)):
            self.absent.put((self.scope, name), False, len(self.scope.salt))
