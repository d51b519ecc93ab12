"""The engine's own pool of pages, holding block ids, and a directory of all such pools."""

from collections.abc import Sequence
from functools import lru_cache

from rorqual.core.request import Scope
from rorqual.engine.cache.prefix_cache import PrefixCache, PrefixHit
from rorqual.tools.simulator.sequence import Tokens

_Key = tuple[int, int]  # A space, and the last block of a full page.


class Directory:
    """Which workers hold which full pages. A set of workers is a bit for each one's number."""

    def __init__(self, page_blocks: int, block_tokens: int) -> None:
        self.page_blocks, self.page_tokens = page_blocks, page_blocks * block_tokens
        self._holders: dict[_Key, int] = {}

    def add(self, key: _Key, worker: int) -> None:
        self._holders[key] = self._holders.get(key, 0) | 1 << worker

    def remove(self, key: _Key, worker: int) -> None:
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


class Memory:
    """What the scheduler takes for a `PrefixCache`. It counts in tokens, and its pool in blocks."""

    def __init__(self, pages: int, directory: Directory, worker: int) -> None:
        self.page_tokens = directory.page_tokens
        self._pool = pool = PrefixCache(pages, directory.page_blocks)
        self.hold, self.release = pool.hold, pool.release
        self.allocate, self.available = pool.allocate, pool.available
        self._directory, self._worker = directory, worker
        self._keys: dict[int, _Key] = {}
        pool.discarded = self._forget

    def match(self, scope: Scope, tokens: Tokens, limit: int) -> PrefixHit:
        hit = self._pool.match(scope, tokens.blocks, tokens.blocks_in(limit + 1))
        return PrefixHit(min(hit.length * tokens.block_tokens, limit), hit.shared, hit.copy_source)

    def publish(self, scope: Scope, pages: list[int], tokens: Tokens, start: int, end: int) -> None:
        first, last = start // tokens.block_tokens, tokens.blocks_in(end)
        if tokens.blocks_in(start) == last:
            return
        self._pool.publish(scope, pages, tokens.blocks, first, last)
        size = self._directory.page_blocks
        for index in range(first // size, last // size):
            key = self._keys[pages[index]] = (tokens.space, tokens.blocks[(index + 1) * size - 1])
            self._directory.add(key, self._worker)

    def forget_all(self) -> None:
        for page in list(self._keys):
            self._forget(page)

    def _forget(self, page: int) -> None:
        if key := self._keys.pop(page, None):
            self._directory.remove(key, self._worker)
