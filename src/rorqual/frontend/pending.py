"""Lets calls that need one result at the same time share its computing."""

import asyncio
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary


@dataclass(eq=False)
class PendingResult:
    """Whoever gets the turn and finds no value computes it. If that call ends, the next does."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    value: bytes | None = None


class PendingResults:
    """A result stays here only as long as some call refers to it. Any thread may ask for one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results = WeakValueDictionary[Hashable, PendingResult]()

    def get(self, key: Hashable) -> PendingResult:
        with self._lock:
            return self._results.setdefault(key, PendingResult())
