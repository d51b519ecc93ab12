"""What both pools of pages share."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable


class BlockPool(ABC):
    """Each is free, held by some number of users, or idle: cached until its room is needed."""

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

    def available(self, sparing: Iterable[int] = ()) -> int:
        """How many can be allocated, if those in `sparing` are held first."""
        return self.capacity - self.held - sum(slot in self._idle for slot in sparing)

    def hold(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._holders[slot] = self._holders.get(slot, 0) + 1
            self._idle.pop(slot, None)

    def allocate(self) -> int:
        """Hold one that nobody else can find. One must be available."""
        if not self._free and self._untouched < self.capacity:
            self._free.append(self._untouched)
            self._untouched += 1
        elif not self._free:
            self._discard(next(iter(self._idle)))
        slot = self._free.pop()
        self._holders[slot] = 1
        return slot

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._holders[slot] -= 1
            if self._holders[slot] == 0:
                del self._holders[slot]
                self._idle[slot] = None
                if not self._is_worth_keeping(slot):
                    self._discard(slot)

    def _discard(self, slot: int) -> None:
        del self._idle[slot]
        self._unlist(slot)
        self._free.append(slot)

    @abstractmethod
    def _is_worth_keeping(self, slot: int) -> bool: ...

    @abstractmethod
    def _unlist(self, slot: int) -> None:
        """It is about to be free."""
