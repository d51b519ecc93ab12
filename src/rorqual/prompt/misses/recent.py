"""Each scope's latest requests, in bounded memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from rorqual.prompt.misses.sketch import Sketch
from rorqual.request import Scope


class Served(NamedTuple):
    sketch: Sketch
    at: float  # Seconds, by the caller's clock.
    retention: float


class RecentRequests:
    """A conversation takes one place, however many turns it has had."""

    def __init__(self, size: int = 64 << 20, per_scope: int = 256) -> None:
        self._room, self._per_scope = size, per_scope
        self._lock = threading.Lock()
        self._scopes: OrderedDict[Scope, dict[Sketch, Served]] = OrderedDict()

    def of(self, scope: Scope) -> list[Served]:
        """The newest first."""
        with self._lock:
            return list(reversed(self._scopes.get(scope, {}).values()))

    def add(self, scope: Scope, served: Served, instead_of: Sketch | None) -> None:
        with self._lock:
            if instead_of:
                self._drop(scope, instead_of)
            self._drop(scope, served.sketch)
            held = self._scopes.setdefault(scope, {})
            self._scopes.move_to_end(scope)
            held[served.sketch] = served
            self._room -= served.sketch.size + len(scope.salt)
            if len(held) > self._per_scope:
                self._drop(scope, next(iter(held)))
            while self._room < 0:
                idlest, sketches = next(iter(self._scopes.items()))
                self._drop(idlest, next(iter(sketches)))

    def erase(self, selects: Callable[[str], bool]) -> None:
        with self._lock:
            for scope in [scope for scope in self._scopes if selects(scope.tenant)]:
                for sketch in list(self._scopes[scope]):
                    self._drop(scope, sketch)

    def _drop(self, scope: Scope, sketch: Sketch) -> None:
        if self._scopes.get(scope, {}).pop(sketch, None):
            self._room += sketch.size + len(scope.salt)
            if not self._scopes[scope]:
                del self._scopes[scope]
