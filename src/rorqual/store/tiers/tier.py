"""What every tier offers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

Bytes = bytes | memoryview


class Listed(NamedTuple):
    name: str
    size: int
    modified: float  # Unix time.


class Tier(Protocol):
    """Holds objects by name, for many threads and processes. Every failure is an `OSError`."""

    kind: str  # "memory", "directory" or "s3".
    location: str  # The same for all who share the tier on this host. It holds no secret.

    def get(self, name: str, limit: int | None = None, start: int = 0) -> Bytes | None:
        """Read an object, or at most `limit` bytes from `start`. Give None if there is none."""

    def put(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Create an object, whole and durable or not at all. False if the name is taken."""

    def delete(self, name: str) -> None:
        """Delete an object. It is no fault if it is gone already."""

    def list(self, prefix: str) -> Iterator[Listed]:
        """Yield every object under a prefix that ends in "/", lazily and in no particular order."""

    def space(self) -> tuple[int, int] | None:
        """Give the free and total bytes of the device, where there is one."""
