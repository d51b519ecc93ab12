"""A tier that lasts as long as its process."""

import time
from collections.abc import Iterator, Sequence

from rorqual.store.tiers.tier import Bytes, Listed


class MemoryTier:
    kind = "memory"

    def __init__(self) -> None:
        self.location = f"memory:{id(self)}"
        self._objects: dict[str, tuple[bytes, float]] = {}

    def get(self, name: str, limit: int | None = None, start: int = 0) -> Bytes | None:
        found = self._objects.get(name)
        return memoryview(found[0])[start:][:limit] if found else None

    def put(self, name: str, parts: Sequence[Bytes]) -> bool:
        new = (b"".join(parts), time.time())
        return self._objects.setdefault(name, new) is new

    def delete(self, name: str) -> None:
        self._objects.pop(name, None)

    def list(self, prefix: str) -> Iterator[Listed]:
        for name, (data, modified) in self._objects.copy().items():
            if name.startswith(prefix):
                yield Listed(name, len(data), modified)

    def space(self) -> None:
        return None
