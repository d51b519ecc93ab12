"""The right to delete, held by one index at a time. A dead holder's ends with its period."""

import re
from collections.abc import Callable
from contextlib import suppress

from rorqual.store.tiers import Tier

LEASES = "leases/"
NAME = re.compile(r"leases/[0-9]{12}")
MAGIC = b"RORQLSE\0"
PERIOD_SECONDS = 30


class Lease:
    def __init__(self, tier: Tier, clock: Callable[[], float]) -> None:
        self._tier, self._clock = tier, clock
        self._held: str | None = None

    def hold(self, owner: bytes) -> bool:
        """Take it or keep it. False if another has it."""
        name = f"{LEASES}{int(self._clock() // PERIOD_SECONDS):012d}"
        if name != self._held:
            self.release()
            content = MAGIC + owner
            try:
                self._tier.put(name, [content])
            except OSError:  # A full disk takes no lease, and needs collecting most.
                if self._tier.get(name, 1) is None:
                    return True
            if self._tier.get(name, len(content)) != content:
                return False
            self._held = name
        return True

    def release(self) -> None:
        if self._held:
            with suppress(OSError):
                self._tier.delete(self._held)
        self._held = None
