"""Which records to keep under pressure. There is no clock or I/O here.

A policy gives a chain that was just used a head start, in seconds. The record whose last use plus
head start is earliest goes first.
"""

import math
from collections.abc import Callable
from typing import NamedTuple


class Use(NamedTuple):
    """A finished request, as the store saw it."""

    hit_share: float  # Of its chain.
    uses: int  # Earlier requests that used the deepest record it hit.
    gap: float  # Seconds since the last of them.
    usual_gap: float  # The mean of that over recent requests.


Policy = Callable[[Use], float]


def least_recently_used(use: Use) -> float:
    return 0.0


def likeliest_reused(use: Use) -> float:
    """Callers who have come back tend to come back again, at about their own pace."""
    return math.sqrt(use.hit_share) * (use.usual_gap + min(use.gap, 2 * use.usual_gap))
