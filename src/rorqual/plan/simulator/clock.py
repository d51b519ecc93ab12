"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, moment: float, action: Callable[[], object]) -> None:
        """Actions of one moment run in the order that they were added."""
        heapq.heappush(self._events, (max(moment, self.now), next(self._order), action))

    def run(self) -> None:
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
