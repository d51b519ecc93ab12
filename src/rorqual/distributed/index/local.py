"""The prefixes that one process has seen itself. With no Valkey, they are the whole index."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rorqual.distributed.index.prefix import Key, tenant_of
from rorqual.store.erasure import Selection

MOST_HOLDERS = 16  # Of one prefix: the latest.
_MOST_KEYS = 1 << 17


class Sighting(NamedTuple):
    tokens: int
    age: float  # Seconds.


Sightings = dict[str, Sighting]  # The longest for each worker, which may since have died.


class LocalIndex:
    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, dict[str, float]] = OrderedDict()

    def note(self, keys: Sequence[Key], worker: str, now: float) -> None:
        for _, key in keys:
            holders = self._holders[key] = self._holders.pop(key, {})
            holders.pop(worker, None)
            holders[worker] = now
            if len(holders) > MOST_HOLDERS:
                del holders[next(iter(holders))]
        while len(self._holders) > _MOST_KEYS:
            self._holders.popitem(last=False)

    def find(self, keys: Sequence[Key], now: float) -> Sightings:
        found: Sightings = {}
        for tokens, key in keys:
            for worker, then in self._holders.get(key, {}).items():
                found.setdefault(worker, Sighting(tokens, now - then))
        return found

    def erase(self, selection: Selection) -> None:
        for key in [key for key in self._holders if selection.covers(tenant_of(key))]:
            del self._holders[key]

    def entries(self) -> Iterator[tuple[bytes, str, float]]:
        """Give the entries, newest first. The index may change while they are read."""
        for key in reversed(list(self._holders)):
            for worker, then in list(self._holders.get(key, {}).items()):
                yield key, worker, then
