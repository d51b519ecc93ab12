"""Keeps the fingerprints of each scope's latest requests, in bounded memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from rorqual.core.request import Scope
from rorqual.frontend.miss_analysis.fingerprint import PromptFingerprint


class Served(NamedTuple):
    fingerprint: PromptFingerprint
    at: float  # Seconds, by the caller's clock.
    retention: float


class RecentRequests:
    """A conversation takes one place, however many turns it has had."""

    def __init__(self, size: int = 64 << 20, per_scope: int = 256) -> None:
        self._room, self._per_scope = size, per_scope
        self._lock = threading.Lock()
        self._scopes: OrderedDict[Scope, dict[PromptFingerprint, Served]] = OrderedDict()

    def of(self, scope: Scope) -> list[Served]:
        """List a scope's requests, the newest first."""
        with self._lock:
            return list(reversed(self._scopes.get(scope, {}).values()))

    def add(self, scope: Scope, served: Served, instead_of: PromptFingerprint | None) -> None:
        with self._lock:
            if instead_of:
                self._drop(scope, instead_of)
            self._drop(scope, served.fingerprint)
            held = self._scopes.setdefault(scope, {})
            self._scopes.move_to_end(scope)
            held[served.fingerprint] = served
            self._room -= served.fingerprint.size + len(scope.salt)
            if len(held) > self._per_scope:
                self._drop(scope, next(iter(held)))
            while self._room < 0:
                idlest, oldest_first = next(iter(self._scopes.items()))
                self._drop(idlest, next(iter(oldest_first)))

    def erase(self, selects: Callable[[str], bool]) -> None:
        with self._lock:
            for scope in [scope for scope in self._scopes if selects(scope.tenant)]:
                for fingerprint in list(self._scopes[scope]):
                    self._drop(scope, fingerprint)

    def _drop(self, scope: Scope, fingerprint: PromptFingerprint) -> None:
        if self._scopes.get(scope, {}).pop(fingerprint, None):
            self._room += fingerprint.size + len(scope.salt)
            if not self._scopes[scope]:
                del self._scopes[scope]
