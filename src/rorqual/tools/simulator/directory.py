"""The simulated index of a fleet: which workers hold which pages."""

from collections.abc import Sequence
from functools import lru_cache

PageKey = tuple[int, int]  # A space, and the last block of a full page.


class Directory:
    """The holders of each full page. A set of workers is a bit for each one's number."""

    def __init__(self, page_blocks: int, block_tokens: int) -> None:
        self.page_blocks, self.page_tokens = page_blocks, page_blocks * block_tokens
        self._holders: dict[PageKey, int] = {}

    def add(self, key: PageKey, worker: int) -> None:
        self._holders[key] = self._holders.get(key, 0) | 1 << worker

    def remove(self, key: PageKey, worker: int) -> None:
        if rest := self._holders.pop(key, 0) & ~(1 << worker):
            self._holders[key] = rest

    def held(self, space: int, blocks: Sequence[int]) -> dict[str, int]:
        """Tokens, by the worker's name."""
        held: dict[str, int] = {}
        seen = 0
        lasts = blocks[self.page_blocks - 1 :: self.page_blocks]
        for pages in range(len(lasts), 0, -1):
            if workers := self._holders.get((space, lasts[pages - 1]), 0) & ~seen:
                seen |= workers
                held |= dict.fromkeys(_names(workers), pages * self.page_tokens)
        return held


@lru_cache(maxsize=256)
def _names(workers: int) -> tuple[str, ...]:
    """The same large set recurs, since a common opening ends up in every worker's memory."""
    names = []
    while workers:
        workers ^= 1 << (number := workers.bit_length() - 1)
        names.append(str(number))
    return tuple(names)
