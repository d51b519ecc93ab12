"""A shelf and its catalog as one host has them, driven by hand with a clock that is told."""

import errno
import time

from rorqual.core.request import Scope
from rorqual.store.catalog import Catalog
from rorqual.store.faults import Faults
from rorqual.store.keys import RECORDS, Chain
from rorqual.store.tier_io import TierIo
from rorqual.store.tiers.directory import DirectoryTier

SEGMENT = 4
BLOCK_BYTES = 1000
RECORD = 4176  # The size of one that holds a whole segment.
DAY = 24 * 3600


class Clock:
    def __init__(self):
        self.now = time.time() // 60 * 60 + 1  # Early in a lease's period.

    def __call__(self):
        return self.now


class Disk(DirectoryTier):
    """Real files, on a device whose size and refusals a test chooses."""

    capacity = None
    others = 0  # Bytes that are not the store's.

    def __init__(self, folder):
        super().__init__(folder)
        self.undeletable, self.calls = set(), []

    def get(self, name, limit=None, start=0):
        self.calls.append(("get", name))
        return super().get(name, limit, start)

    def list(self, prefix):
        self.calls.append(("list", prefix))
        return super().list(prefix)

    def put(self, name, parts):
        self.calls.append(("put", name))
        if self.space()[0] <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().put(name, parts)

    def delete(self, name):
        self.calls.append(("delete", name))
        if name in self.undeletable:
            raise OSError(errno.EPERM, "Operation not permitted")
        super().delete(name)

    def space(self):
        if self.capacity is None:
            return 2**40, 2**41
        used = sum(path.stat().st_size for path in self._root.rglob("*") if path.is_file())
        return self.capacity - self.others - used, self.capacity


def chain_of(tokens, tenant="default"):
    return Chain.of("test", Scope(tenant), tokens, 1)


def talk(number, blocks=8):
    return [number] * blocks


class Host:
    def __init__(self, tier, *, size=10**9, daily_writes=None, background=False, **options):
        self.tier, self.faults = tier, Faults(tier.location)
        self.catalog = Catalog(
            tier,
            self.faults,
            size=size,
            daily_writes=daily_writes,
            background=background,
            **options,
        )
        self.tier_io = TierIo(tier, self.catalog, self.faults)
        self._clock = options.get("clock")

    def request(self, tokens, retention=3 * DAY, tenant="default"):
        """Look up and save, a moment after the last time."""
        if self._clock:
            self._clock.now += 0.01

        def source(first, end):
            return [bytes((end - first) * BLOCK_BYTES)]

        reused = self.held(tokens, tenant)
        self.tier_io.save(chain_of(tokens, tenant), SEGMENT, source, retention, reused)

    def extents(self, tokens, tenant="default"):
        return self.tier_io.find(chain_of(tokens, tenant), SEGMENT)

    def held(self, tokens, tenant="default"):
        return sum(len(extent.keys) for extent in self.extents(tokens, tenant))

    def wait(self, seconds=0):
        self._clock.now += seconds
        self.catalog.maintain()

    def names(self, prefix=RECORDS):
        return {each.name for each in self.tier.list(prefix)}

    def true_bytes(self):
        return sum(each.size for each in self.tier.list(RECORDS))

    def stranded(self, talks):
        return self.names() - {extent.name for each in talks for extent in self.extents(each)}

    def close(self):
        self.catalog.close()
