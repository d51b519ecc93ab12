"""Keeps a fleet's workers as many, as new and as alive as they should be."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version

from rorqual.core.errors import RorqualError, StartupError
from rorqual.distributed.gateway.demand import Demand
from rorqual.distributed.gateway.gateway import Gateway
from rorqual.distributed.launch.orders import Name, Orders, WorkerSpec, WorkerStatus, digest_of
from rorqual.distributed.messages import Retire
from rorqual.distributed.policies.rollout import Post, replaced
from rorqual.distributed.policies.scaling import Scaler

log = logging.getLogger(__name__)

LOST_SECONDS = 15  # Then a worker that Ray takes for alive is restarted.
_MEETING_SECONDS = 5  # For workers that were there before to answer, before they are judged.
_FAULT_SECONDS = 30  # Between tries of a worker that cannot load.
_CROWDED_SECONDS = 30  # Without a node for a new worker, before an old one makes room.
_MUTE_SECONDS = 120  # Then one that Ray has no word of is made anew: it may be frozen.
_STRAGGLER_SECONDS = 60  # That a gateway which could serve waits for its other workers.
_LAST_DRAIN_SECONDS = 600  # Where its streams would have no worker to go to.
_FLUSHING_SECONDS = 90  # Beyond its drain, for a worker to hand over and write its store.
_MOST_STARTS = 3


@dataclass(frozen=True, slots=True)
class Staff:
    """Of one role."""

    spec: WorkerSpec
    least: int
    most: int


class Manager:
    """With no staff it only watches, as it does while there are workers of a later generation."""

    def __init__(self, gateway: Gateway, staff: Mapping[str, Staff]) -> None:
        self._gateway, self._staff = gateway, staff
        self._digest = digest_of(version("rorqual"), [each.spec for each in staff.values()])
        self._generation: int | None = None
        self._scalers = {role: Scaler(each.least, each.most) for role, each in staff.items()}
        self._demand, self._planned_at = Demand(), time.monotonic()
        self._in_charge = False
        self._met_at = self._able_at = math.inf
        self._seats: dict[Name, WorkerStatus] = {}
        self._leaving: dict[Name, float] = {}  # With the time at which each is stopped anyway.
        self._troubled: dict[tuple[Name, WorkerStatus], float] = {}  # Since when each has been so.
        self._starts: set[tuple[Name, int]] = set()  # The processes that have been seen to load.
        self._calls: set[asyncio.Task[None]] = set()

    def plan(self, seats: Mapping[str, WorkerStatus]) -> Orders:
        """Call it every second or so."""
        self._seats = {name: seat for text, seat in seats.items() if (name := Name.parse(text))}
        orders = Orders(known=[str(name) for name in self._seats if self._is_alive(name)])
        if self._staff and self._generation is None:
            self._met_at = min(self._met_at, time.monotonic())
            if (
                len(orders.known) < len(seats)
                and time.monotonic() < self._met_at + _MEETING_SECONDS
            ):
                return orders
            self._take_charge()
        was_in_charge = self._in_charge
        self._in_charge = bool(self._staff) and all(n.era <= self._own(n).era for n in self._seats)
        if was_in_charge and self._staff and not self._in_charge:
            log.warning("a later gateway has taken charge of the workers; this one only serves")
            self._gateway.wanted = {}
        if self._in_charge:
            self._scale(now := time.monotonic())
            self._replace(now)
            self._mend(now, orders)
        self._see_off(orders)
        return orders

    def is_ready(self) -> bool:
        """For the start. Raises `StartupError` if it never will be."""
        own = {name: seat for name, seat in self._seats.items() if name == self._own(name)}
        self._starts |= {(name, seat.pid) for name, seat in own.items() if seat.pid}
        for name, starts in Counter(name for name, _ in self._starts).items():
            if starts >= _MOST_STARTS:
                raise StartupError(f"worker {name} dies as it loads; has its node enough memory?")
        if fault := next((seat.fault for seat in own.values() if seat.fault), None):
            raise StartupError(fault)
        if not (worker_pool := self._gateway.worker_pool) or not worker_pool.decoders:
            return False
        ready = Counter[str](each.report.role for each in worker_pool.members.values())
        self._able_at = min(self._able_at, now := time.monotonic())
        staffed = all(ready[role] >= each.least for role, each in self._staff.items())
        return staffed or now - self._able_at > _STRAGGLER_SECONDS

    def dismiss(self) -> None:
        """Retire its own generation. Plan on until nobody `is_leaving`."""
        if self._in_charge:
            for name in [name for name in self._seats if name == self._own(name)]:
                self._retire(name, 0)
        self._staff = {}

    @property
    def is_leaving(self) -> bool:
        return bool(self._leaving)

    def _take_charge(self) -> None:
        latest = max(self._seats, key=lambda name: name.era, default=None)
        self._generation = latest.generation + (latest.digest != self._digest) if latest else 1
        counts = Counter[str](n.role for n in self._seats if latest and n.digest == latest.digest)
        for role, each in self._staff.items():
            self._scalers[role].wanted = min(max(counts[role], each.least), each.most)

    def _scale(self, now: float) -> None:
        worker_pool, seconds, self._planned_at = (
            self._gateway.worker_pool,
            now - self._planned_at,
            now,
        )
        demand = self._demand.since(max(seconds, 0.1), worker_pool) if worker_pool else {}
        before = self._gateway.wanted
        wanted = {role: s.observe(now, demand.get(role, 0)) for role, s in self._scalers.items()}
        for name in self._seats:
            # Only as the number falls, so that two managers cannot undo each other for ever.
            role, own = name.role, name == self._own(name)
            if own and wanted[role] <= name.number < before.get(role, math.inf):
                self._retire(name, self._staff[role].spec.drain_seconds)
        self._gateway.wanted = wanted

    def _replace(self, now: float) -> None:
        staying = {str(name): name for name in self._seats if name not in self._leaving}
        old = [self._post(name) for name in staying.values() if name != self._own(name)]
        new = [self._post(name) for name in staying.values() if name == self._own(name)]
        late = [
            (seat, since)
            for (name, seat), since in self._troubled.items()
            if name == self._own(name)
        ]
        # Not while one is loading or has failed to: a bad upgrade must not cost every old worker.
        crowded = bool(late) and not self._leaving
        crowded &= all(not seat.pid and now - since > _CROWDED_SECONDS for seat, since in late)
        busy = any(self._is_busy(name) for name in self._seats if name != self._own(name))
        going = replaced(old, new, self._gateway.wanted, crowded, busy)
        drain = next(iter(self._staff.values())).spec.drain_seconds
        if not any(each.streams for each in old if each not in going):
            drain = max(drain, _LAST_DRAIN_SECONDS)
        for each in going:
            self._retire(staying[each.name], drain)
            self._troubled.clear()

    def _mend(self, now: float, orders: Orders) -> None:
        for role, count in self._gateway.wanted.items():
            spec = self._staff[role].spec
            for number in range(count):
                name = self._own(Name(spec.role, 0, number, ""))
                if name not in self._seats:
                    orders.start[str(name)] = spec.encode()
        troubled = [each for each in self._seats.items() if not self._is_alive(each[0])]
        self._troubled = {each: self._troubled.get(each, now) for each in troubled}
        for (name, seat), since in self._troubled.items():
            patience = _FAULT_SECONDS if seat.fault else LOST_SECONDS if seat.address else math.inf
            if now - since > patience and name not in self._leaving:
                log.warning("restarting worker %s: %s", name, seat.fault or "it does not answer")
                orders.restart.append(str(name))
            elif seat == WorkerStatus() and now - since > _MUTE_SECONDS:
                orders.stop.append(str(name))

    def _retire(self, name: Name, seconds: float) -> None:
        async def tell() -> None:
            with contextlib.suppress(RorqualError):
                await member.link.finish(Retire(seconds))

        deadline = time.monotonic() + seconds + _FLUSHING_SECONDS
        self._leaving[name] = min(self._leaving.get(name, deadline), deadline)
        if self._is_alive(name):
            member = self._gateway.registry.members[str(name)]
            self._calls.add(call := asyncio.create_task(tell()))
            call.add_done_callback(self._calls.discard)

    def _see_off(self, orders: Orders) -> None:
        for name, deadline in list(self._leaving.items()):
            if not self._is_alive(name) or time.monotonic() > deadline:
                del self._leaving[name]
                orders.stop.append(str(name))

    def _own(self, name: Name) -> Name:
        return name._replace(generation=self._generation or 0, digest=self._digest)

    def _is_alive(self, name: Name) -> bool:
        member = self._gateway.registry.members.get(str(name))
        return bool(member and member.alive)

    def _is_busy(self, name: Name) -> bool:
        if not self._is_alive(name):
            return False
        member = self._gateway.registry.members[str(name)]
        return bool(member.shares or member.report.stats.running or member.report.stats.waiting)

    def _post(self, name: Name) -> Post:
        member = self._gateway.registry.members.get(str(name))
        return Post(str(name), name.role, ready=bool(member and member.ready))
