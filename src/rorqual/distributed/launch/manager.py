"""Keeps a fleet's workers as many, as new and as alive as they should be."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version

import msgspec
from blake3 import blake3

from rorqual.core.errors import RorqualError, StartupError
from rorqual.distributed.gateway.gateway import Gateway
from rorqual.distributed.gateway.registry import WorkerHandle
from rorqual.distributed.messages import Retire
from rorqual.distributed.policies.decode import MOST_STREAMS
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.policies.rollout import Replica, to_retire
from rorqual.distributed.policies.scaling import Pace, Scaler
from rorqual.distributed.spec import Orders, WorkerName, WorkerSpec, WorkerStatus

log = logging.getLogger(__name__)

_ADOPTION_SECONDS = 5  # For workers that were there before to answer, before they are judged.
_CROWDED_SECONDS = 30  # Without a node for a new worker, before an old one makes room.
_STRAGGLER_SECONDS = 60  # That a gateway which could serve waits for its other workers.
_LAST_DRAIN_SECONDS = 600  # Where a worker's streams would have no other to go to.
_HANDOVER_SECONDS = 30  # Beyond its drain, for a worker to hand over its streams.
_BACKLOG_SECONDS = 30  # Prompts that wait should be gone in this time.
_MOST_STARTS = 3


@dataclass(frozen=True, slots=True)
class Deployment:
    """The workers of one role: their spec, and the bounds on their number."""

    spec: WorkerSpec
    least: int
    most: int


class Manager:
    """Turns the workers' statuses into orders: it scales, rolls out and restarts.

    With no deployments it only watches, as it does while there are workers of a later generation.
    """

    def __init__(
        self,
        gateway: Gateway,
        deployments: Mapping[str, Deployment],
        policy: RestartPolicy = RestartPolicy(),  # noqa: B008 (it is frozen)
        pace: Pace = Pace(),  # noqa: B008
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._gateway, self._deployments = gateway, deployments
        self._policy, self._clock = policy, clock
        facts = version("rorqual"), [each.spec for each in deployments.values()]
        self._digest = blake3(msgspec.json.encode(facts, enc_hook=str)).hexdigest(4)
        self._generation: int | None = None
        self._scalers = {role: Scaler(d.least, d.most, pace) for role, d in deployments.items()}
        self._work: dict[WorkerHandle, float] = {}  # As each had reported it at `_scaled_at`.
        self._scaled_at = clock()
        self._in_charge = False
        self._began_at = self._able_at = math.inf
        self._statuses: dict[WorkerName, WorkerStatus] = {}
        self._leaving: dict[WorkerName, float] = {}  # With the time when each is stopped anyway.
        self._silent: dict[tuple[WorkerName, WorkerStatus], float] = {}  # Since when.
        self._starts: set[tuple[WorkerName, int]] = set()  # The processes that were seen to load.
        self._calls: set[asyncio.Task[None]] = set()

    def plan(self, statuses: Mapping[str, WorkerStatus]) -> Orders:
        """Decide the next round's orders. Call it every second or so."""
        now = self._clock()
        self._statuses = {
            n: each for text, each in statuses.items() if (n := WorkerName.parse(text))
        }
        orders = Orders(known=[str(name) for name in self._statuses if self._alive(name)])
        if self._deployments and self._generation is None:
            self._began_at = min(self._began_at, now)
            if len(orders.known) < len(statuses) and now < self._began_at + _ADOPTION_SECONDS:
                return orders
            self._take_charge()
        was_in_charge = self._in_charge
        is_latest = all(name.era <= self._own(name).era for name in self._statuses)
        self._in_charge = bool(self._deployments) and is_latest
        if was_in_charge and not is_latest:
            log.warning("a later gateway has taken charge of the workers; this one only serves")
            self._gateway.wanted = {}
        if self._in_charge:
            self._scale(now)
            self._roll_out(now)
            self._start_and_restart(now, orders)
        for name, deadline in list(self._leaving.items()):
            if not self._alive(name) or now > deadline:
                del self._leaving[name]
                orders.stop.append(str(name))
        return orders

    def is_ready(self) -> bool:
        """Tell whether the fleet has started. Raise `StartupError` if it never will."""
        own = {name: each for name, each in self._statuses.items() if self._is_own(name)}
        self._starts |= {(name, status.pid) for name, status in own.items() if status.pid}
        for name, starts in Counter(name for name, _ in self._starts).items():
            if starts >= _MOST_STARTS:
                raise StartupError(f"worker {name} dies as it loads; has its node enough memory?")
        if fault := next((status.fault for status in own.values() if status.fault), None):
            raise StartupError(fault)
        if not (pool := self._gateway.pool) or not pool.decoders:
            return False
        ready = Counter[str](each.report.role for each in pool.workers.values())
        self._able_at = min(self._able_at, now := self._clock())
        complete = all(ready[role] >= each.least for role, each in self._deployments.items())
        return complete or now - self._able_at > _STRAGGLER_SECONDS

    def dismiss(self) -> None:
        """Retire this manager's own generation. Go on planning until nobody `is_leaving`."""
        if self._in_charge:
            for name in filter(self._is_own, self._statuses):
                self._retire(name, 0)
        self._deployments = {}

    @property
    def is_leaving(self) -> bool:
        return bool(self._leaving)

    def _take_charge(self) -> None:
        names = self._statuses
        latest = max(names, key=lambda name: name.era, default=None)
        self._generation = latest.generation if latest else 0
        if not latest or latest.digest != self._digest:
            self._generation += 1
        counts = Counter[str](n.role for n in names if latest and n.digest == latest.digest)
        for role, each in self._deployments.items():
            self._scalers[role].wanted = min(max(counts[role], each.least), each.most)

    def _scale(self, now: float) -> None:
        demand, before = self._demand(max(now - self._scaled_at, 0.1)), self._gateway.wanted
        wanted = {role: each.observe(now, demand[role]) for role, each in self._scalers.items()}
        for name in filter(self._is_own, self._statuses):
            # Only as the number falls, so that two managers cannot undo each other for ever.
            if wanted[name.role] <= name.number < before.get(name.role, math.inf):
                self._retire(name, self._deployments[name.role].spec.drain_seconds)
        self._gateway.wanted, self._scaled_at = wanted, now

    def _demand(self, seconds: float) -> dict[str, float]:
        """Count the workers of each role that the last seconds' traffic would keep at their quota.

        Workers report what all gateways have given them. Only the queues are this gateway's.
        """
        demand = defaultdict[str, float](float)
        if not (pool := self._gateway.pool):
            return demand
        before, self._work = self._work, {each: each.report.work for each in pool.workers.values()}
        for worker, work in self._work.items():
            report, load = worker.report, worker.load
            computing = (work - before.get(worker, work)) / seconds
            streaming = max(load.streams / MOST_STREAMS, load.tokens / report.capacity)
            demand[report.role] += computing + streaming
        demand["prefill"] += pool.prefill.queue.cost / _BACKLOG_SECONDS
        for role in ("decode", "all"):
            demand[role] += len(pool.decode.queue) / MOST_STREAMS
        return demand

    def _roll_out(self, now: float) -> None:
        staying = {str(name): name for name in self._statuses if name not in self._leaving}
        old = [self._replica(name) for name in staying.values() if not self._is_own(name)]
        new = [self._replica(name) for name in staying.values() if self._is_own(name)]
        late = [(each, since) for (name, each), since in self._silent.items() if self._is_own(name)]
        # Not while one is loading or has failed to: a bad upgrade must not cost every old worker.
        crowded = bool(late) and not self._leaving
        crowded &= all(not status.pid and now - since > _CROWDED_SECONDS for status, since in late)
        busy = any(self._is_busy(name) for name in self._statuses if not self._is_own(name))
        going = to_retire(old, new, self._gateway.wanted, crowded, busy)
        drain = next(iter(self._deployments.values())).spec.drain_seconds
        if not any(each.streams for each in old if each not in going):
            drain = max(drain, _LAST_DRAIN_SECONDS)
        for each in going:
            self._retire(staying[each.name], drain)
            self._silent.clear()

    def _start_and_restart(self, now: float, orders: Orders) -> None:
        for role, count in self._gateway.wanted.items():
            spec = self._deployments[role].spec
            for number in range(count):
                if (name := self._own(WorkerName(spec.role, 0, number, ""))) not in self._statuses:
                    orders.start[str(name)] = spec
        silent = [each for each in self._statuses.items() if not self._alive(each[0])]
        self._silent = {each: self._silent.get(each, now) for each in silent}
        for (name, status), since in self._silent.items():
            remedy = self._policy.remedy(status, now - since)
            if remedy == "restart" and name not in self._leaving:
                log.warning("restarting worker %s: %s", name, status.fault or "it does not answer")
                orders.restart.append(str(name))
            elif remedy == "replace":
                orders.stop.append(str(name))

    def _retire(self, name: WorkerName, seconds: float) -> None:
        async def tell(worker: WorkerHandle) -> None:
            with contextlib.suppress(RorqualError):
                await worker.client.finish(Retire(seconds))

        deadline = self._clock() + seconds + _HANDOVER_SECONDS + self._policy.flush_seconds
        self._leaving[name] = min(self._leaving.get(name, deadline), deadline)
        if worker := self._alive(name):
            self._calls.add(call := asyncio.create_task(tell(worker)))
            call.add_done_callback(self._calls.discard)

    def _own(self, name: WorkerName) -> WorkerName:
        return name._replace(generation=self._generation or 0, digest=self._digest)

    def _is_own(self, name: WorkerName) -> bool:
        return name == self._own(name)

    def _alive(self, name: WorkerName) -> WorkerHandle | None:
        worker = self._gateway.registry.workers.get(str(name))
        return worker if worker and worker.alive else None

    def _is_busy(self, name: WorkerName) -> bool:
        if not (worker := self._alive(name)):
            return False
        return bool(worker.requests or worker.report.stats.running or worker.report.stats.waiting)

    def _replica(self, name: WorkerName) -> Replica:
        worker = self._alive(name)
        return Replica(str(name), name.role, ready=bool(worker and worker.ready))
