"""A rank's place in its group, which is all that an engine needs to know to join it."""

from dataclasses import dataclass

from rorqual.core.errors import StartupError


@dataclass(frozen=True, slots=True, kw_only=True)
class Rank:
    index: int
    world_size: int
    # Where the ranks meet: tcp://HOST:PORT, where rank 0 listens. On one host it may be an empty,
    # private folder, and the CPU back end then exchanges through shared memory.
    init_method: str
    bind: str = "127.0.0.1"  # The address at which the other ranks reach this one.
    timeout: float = 120  # Seconds to wait for a rank that is neither there nor known to be dead.

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.world_size:
            raise StartupError(f"a group of {self.world_size} has no rank {self.index}")

    @property
    def others(self) -> list[int]:
        return [index for index in range(self.world_size) if index != self.index]
