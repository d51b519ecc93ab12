"""Results that are worth keeping, but not for ever."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rorqual.core.request import Scope

V = TypeVar("V")
Key = tuple[Scope, *tuple[Hashable, ...]]

_ENTRY_BYTES = 300  # What Python spends on an entry beside its text.


class Memo(Generic[V]):
    """Holds about `size` bytes, and forgets what has gone unused the longest.

    Two generations stand in for an exact order, so that a hit is one look-up and threads need no
    lock. A race can only lose an entry.
    """

    def __init__(self, size: int) -> None:
        self._half = self._room = size // 2
        self._young: dict[Key, tuple[V, int]] = {}
        self._old: dict[Key, tuple[V, int]] = {}

    def get(self, key: Key) -> V | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.get(key):
            self.put(key, *entry)
            return entry[0]
        return None

    def put(self, key: Key, value: V, size: int = 0) -> None:
        if size > self._half:
            return
        self._old.pop(key, None)
        replaced = self._young.get(key)
        self._room -= size - replaced[1] if replaced else size + _ENTRY_BYTES
        if self._room < 0:
            self._old, self._young = self._young, {}
            self._room = self._half - size - _ENTRY_BYTES
        self._young[key] = value, size

    def erase(self, selects: Callable[[str], bool]) -> None:
        for generation in (self._young, self._old):
            for key in generation.copy():
                if selects(key[0].tenant):
                    generation.pop(key, None)
