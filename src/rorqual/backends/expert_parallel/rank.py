"""All that an engine needs to know to be one of a group."""

from dataclasses import dataclass

from rorqual.core.errors import StartupError


@dataclass(frozen=True, slots=True, kw_only=True)
class Rank:
    index: int
    width: int
    # tcp://HOST:PORT, where rank 0 listens. On one host it may be an empty, private folder, and
    # the CPU back end then exchanges through shared memory.
    meeting: str
    bind: str = "127.0.0.1"  # The address at which the other ranks reach this one.
    patience: float = 120  # Seconds to wait for a rank that is neither there nor known to be dead.

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.width:
            raise StartupError(f"a group of {self.width} has no rank {self.index}")

    @property
    def others(self) -> list[int]:
        return [index for index in range(self.width) if index != self.index]
