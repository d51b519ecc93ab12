"""Which records to keep under pressure. There is no clock or I/O here.

A policy gives a chain that was just used a head start, in seconds. The record whose last use plus
head start is earliest goes first.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple


class Use(NamedTuple):
    """A finished request, as the store saw it."""

    hit_share: float  # Of its chain.
    uses: int  # Earlier requests that used the deepest record it hit.
    gap: float  # Seconds since the last of them.
    usual_gap: float  # The mean of that over recent requests.


class ReuseStatistics:
    """How soon callers have lately come back."""

    def __init__(self) -> None:
        self._gaps: deque[float] = deque(maxlen=1000)

    @property
    def usual_gap(self) -> float:
        return sum(self._gaps) / max(len(self._gaps), 1)

    def observe(self, hit_share: float, uses: int, gap: float) -> Use:
        # A short hit is a common opening, and one at once is a parallel call: nobody came back.
        if uses and hit_share > 0.5 and gap >= 1:
            self._gaps.append(gap)
        return Use(hit_share, uses, gap, self.usual_gap)


Policy = Callable[[Use], float]


def likeliest_reused(use: Use) -> float:
    """Give a head start in seconds. Callers who came back tend to do so again, after a like gap."""
    return math.sqrt(use.hit_share) * (use.usual_gap + min(use.gap, 2 * use.usual_gap))
