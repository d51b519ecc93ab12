"""Pools of blocks: the units of memory in which a kind of state is kept."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable

NONE = -1  # In place of a block that is not there.


class BlockPool(ABC):
    """Each block is free, held by some number of users, or idle: cached until room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._untouched = 0  # Those from here up have never been used, and take no memory yet.
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Oldest first.

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def touched(self) -> int:
        """The first block that has never been used. Nor has any after it."""
        return self._untouched

    def available(self) -> int:
        """Count the blocks that can be allocated, idle ones included."""
        return self.capacity - len(self._holders)

    def count_idle(self, blocks: Iterable[int]) -> int:
        """Count those of these blocks that would no longer be available once held."""
        return sum(block in self._idle for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
            self._idle.pop(block, None)

    def allocate(self) -> int:
        """Hold a block that nobody else can find. One must be available."""
        if not self._free and self._untouched < self.capacity:
            self._free.append(self._untouched)
            self._untouched += 1
        elif not self._free:
            self._discard(next(iter(self._idle)))
        block = self._free.pop()
        self._holders[block] = 1
        return block

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                self._idle[block] = None
                if not self._is_worth_keeping(block):
                    self._discard(block)

    def _discard(self, block: int) -> None:
        del self._idle[block]
        self._unlist(block)
        self._free.append(block)

    @abstractmethod
    def _is_worth_keeping(self, block: int) -> bool: ...

    @abstractmethod
    def _unlist(self, block: int) -> None:
        """Make a block unfindable, as it is about to be free."""


class SnapshotPool(BlockPool):
    """Blocks that are found through pages of the prefix cache. Only kept ones stay cached."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._kept: set[int] = set()
        self._by_page: dict[int, int] = {}
        self._owners: dict[int, int] = {}  # The reverse.

    def of(self, page: int) -> int:
        return self._by_page.get(page, NONE)

    def attach(self, page: int, block: int) -> None:
        """Attach a block to the page. An existing one is kept, since it holds the same bits."""
        if page not in self._by_page and block not in self._owners:
            self._by_page[page], self._owners[block] = block, page

    def keep(self, pages: Iterable[int]) -> None:
        """Have these pages' blocks stay cached when nobody holds them."""
        for page in pages:
            if (block := self.of(page)) != NONE:
                self._kept.add(block)
                if block in self._idle:
                    self._idle.move_to_end(block)

    def forget(self, page: int) -> None:
        """Drop the block of a page that the prefix cache has discarded."""
        if (block := self.of(page)) in self._idle:
            self._discard(block)
        else:
            self._unlist(block)

    def _is_worth_keeping(self, block: int) -> bool:
        return block in self._kept

    def _unlist(self, block: int) -> None:
        if block in self._owners:
            del self._by_page[self._owners.pop(block)]
            self._kept.discard(block)
