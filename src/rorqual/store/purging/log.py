"""A tier's lasting record of its purges, and of the tenants that it has served.

Both are empty objects, so one listing reads either.
"""

import re
import secrets
import time
from collections.abc import Collection
from typing import NamedTuple, Self

from blake3 import blake3

from rorqual.store.erasure import Selection
from rorqual.store.tiers import Tier

PURGES = "purges/"
TENANTS = "tenants/"

_NAME = re.compile(r"purges/([0-9a-f]{12}-[0-9a-f]{16})-(all|[0-9a-f]{32})")


class Order(NamedTuple):
    """An order is one entry in the log of purges."""

    id: str  # Unix milliseconds in hex, and a random part.
    tenant: bytes | None  # None stands for every tenant.

    @classmethod
    def new(cls, tenant: bytes | None) -> Self:
        return cls(f"{int(time.time() * 1000):012x}-{secrets.token_hex(8)}", tenant)

    @property
    def given_at(self) -> float:
        return int(self.id[:12], 16) / 1000

    @property
    def name(self) -> str:
        return f"{PURGES}{self.id}-{self.tenant.hex() if self.tenant else 'all'}"


def read_orders(tier: Tier) -> frozenset[Order]:
    matches = filter(None, (_NAME.fullmatch(each.name) for each in tier.list(PURGES)))
    return frozenset(Order(m[1], None if m[2] == "all" else bytes.fromhex(m[2])) for m in matches)


def selection_of(orders: Collection[Order]) -> Selection:
    ids = [order.tenant for order in orders]
    return Selection(None if None in ids else frozenset(filter(None, ids)))


def generation(orders: Collection[Order], tenant: bytes) -> bytes:
    """Give what the tenant's purges add to the keys of its records, which is nothing at first.

    So what was written before a purge is never found after it, however late it is deleted.
    """
    ids = sorted(order.id for order in orders if order.tenant in (None, tenant))
    return blake3("".join(ids).encode()).digest(16) if ids else b""


def tenant_marker(tenant: bytes) -> str:
    return TENANTS + tenant.hex()
