"""The purging side: it orders a purge, waits for the servers, and deletes the records."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

from rorqual.store.catalog import upkeep
from rorqual.store.catalog.journal import JOURNALS
from rorqual.store.erasure import Selection
from rorqual.store.keys import RECORDS, tenant_prefix
from rorqual.store.purging import log
from rorqual.store.purging.log import Order
from rorqual.store.purging.registry import HEARD, SERVERS, Server, open_calls, registered
from rorqual.store.tiers import Tier

LEASE_SECONDS = 6.0  # For so long after reading its calls, a server may assume that it has none.
SILENCE_SECONDS = 10.0  # Longer than that, so a server that stays silent knows that it may be late.
WORK_SECONDS = 120.0  # For a server that has heard its call.
_PAUSE_SECONDS = 0.1


@dataclass
class Purged(upkeep.Deleted):
    """What a purge did in one tier."""

    confirmed: int = 0  # Servers.
    unconfirmed: list[str] = field(default_factory=list)


def is_store(tier: Tier) -> bool:
    """Say whether any server has ever used the tier."""
    prefixes = (SERVERS, log.TENANTS, log.PURGES, JOURNALS, RECORDS)
    return any(chain.from_iterable(map(tier.list, prefixes)))


def knows(tier: Tier, tenant: bytes) -> bool:
    """Say whether the tier, or a server that uses it, has ever held anything of the tenant."""
    return (
        tier.get(log.tenant_marker(tenant), 1) is not None
        or any(tier.list(tenant_prefix(tenant)))
        or any(order.tenant == tenant for order in log.read_orders(tier))
    )


def left_out(tiers: Sequence[Tier]) -> list[str]:
    """Give the last tiers of running servers that are not among these, and would refill them."""
    last_tiers: dict[Server, set[str | None]] = {}
    for tier in tiers:
        for server in _running(tier):
            last_tiers.setdefault(server, set()).add(server.registration(tier).last_tier)
    given = {None, *(tier.location for tier in tiers)}
    missing = (places for places in last_tiers.values() if given.isdisjoint(places))
    return sorted({place for places in missing for place in places if place})


def purge(tiers: Sequence[Tier], tenant: bytes | None) -> list[Purged]:
    """Erase one tenant, or all, from these tiers and from every server that uses them."""
    # Until a gateway has confirmed, it may hand a running request to a worker that already has.
    rounds = 2 if len({server for tier in tiers for server in _running(tier)}) > 1 else 1
    return carry_out(tiers, [[Order.new(tenant)] for _ in range(rounds)])


def carry_out(tiers: Sequence[Tier], rounds: Sequence[Collection[Order]]) -> list[Purged]:
    """Give each round's orders, and wait for the servers to confirm them before the next."""
    selection = log.selection_of(list(chain(*rounds)))
    results = {tier: Purged() for tier in tiers}
    _delete(results, selection)  # Beforehand too, since a full disk would take no order.
    for orders in rounds:
        for tier in reversed(tiers):  # A server applies a tier's orders to its nearer tiers.
            for order in orders:
                tier.put(order.name, [])
        roll_calls = [_RollCall(tier) for tier in tiers]
        while [each for each in roll_calls if not each.poll()]:
            time.sleep(_PAUSE_SECONDS)
        for each in roll_calls:
            results[each.tier].confirmed = each.confirmed
            results[each.tier].unconfirmed = each.give_up()
        if any(each.waiting for each in roll_calls):
            break
    _delete(results, selection)
    return list(results.values())


class _RollCall:
    """A roll call asks each of a tier's servers to confirm, which it does by deleting its call."""

    def __init__(self, tier: Tier) -> None:
        self.tier, self.confirmed = tier, 0
        self.waiting = set(_running(tier))
        self._id = secrets.token_hex(8)
        self._heard: set[Server] = set()
        for server in self.waiting:
            tier.put(self._call(server), [])
        self._began = time.monotonic()

    def poll(self) -> bool:
        """Take in the answers, and say whether there is nothing more to wait for."""
        waited = time.monotonic() - self._began
        calls, running = open_calls(self.tier), set(_running(self.tier))
        for server in list(self.waiting):
            if self._call(server) not in calls:
                self.confirmed += 1
                self.waiting.remove(server)
            elif server not in running:
                self._withdraw(server)
                self.waiting.remove(server)
        self._heard = {each for each in self.waiting if self._call(each) + HEARD in calls}
        return not self.waiting or waited > (WORK_SECONDS if self._heard else SILENCE_SECONDS)

    def give_up(self) -> list[str]:
        """Describe those that have not confirmed, and strike off those that may have crashed."""
        names = []
        for server in sorted(self.waiting):
            names.append(f"process {server.pid} on {server.registration(self.tier).host}")
            self._withdraw(server)
            if not server.is_local and server not in self._heard:
                self.tier.delete(server.name)  # If it lives, it catches up and registers again.
        return names

    def _call(self, server: Server) -> str:
        return server.calls + self._id

    def _withdraw(self, server: Server) -> None:
        self.tier.delete(self._call(server))
        self.tier.delete(self._call(server) + HEARD)


def _running(tier: Tier) -> list[Server]:
    return [server for server in registered(tier) if not server.has_ended()]


def _delete(results: dict[Tier, Purged], selection: Selection) -> None:
    for tier, result in results.items():
        deleted = upkeep.delete(tier, selection.ids)
        result.records += deleted.records
        result.bytes += deleted.bytes
        result.problems = deleted.problems
