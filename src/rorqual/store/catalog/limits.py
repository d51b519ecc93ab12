"""How much a tier may hold."""

from contextlib import suppress

from rorqual.store.tiers import Tier

DEFAULT_SIZE = 50 * 2**30
LOW_WATER = 0.95  # Of the cap. Collecting down to it makes collections few.
HIGH_WATER = 1.05  # Up to here, writes go on while the collector catches up.
PROTECTED_SHARE = 0.25  # A tenant whose stored responses take more of a tier loses their rank.

_MOST_KEPT_FREE = 5 * 2**30


def default_size(tier: Tier) -> int:
    with suppress(OSError):
        if space := tier.space():
            return min(DEFAULT_SIZE, space[1] // 10)
    return DEFAULT_SIZE


def shortfall(tier: Tier, size: int = 0) -> int:
    """Give by how many bytes a write of `size` would cut into the device's reserve."""
    if not (space := tier.space()):
        return 0
    free, total = space
    return max(min(_MOST_KEPT_FREE, total // 20) + size - free, 0)
