"""The workers as one gateway knows them: by their own reports, whatever their launcher says."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from rorqual.core.errors import RorqualError
from rorqual.core.service import ServiceStats, WorkerStats, add_up, counts_of
from rorqual.distributed.messages import Role, Watch, WorkerReport
from rorqual.distributed.policies.work import Load, RequestLoad
from rorqual.distributed.rpc.client import RpcClient
from rorqual.distributed.rpc.protocol import Transport

log = logging.getLogger(__name__)

OnChange = Callable[["WorkerHandle"], None]


@dataclass(frozen=True, slots=True)
class Listed:
    """A worker as its launcher lists it."""

    role: Role
    address: str | None = None  # None until it has loaded its model.


class WorkerHandle:
    """A gateway's connection to one process. A worker that is restarted gets a new handle."""

    report: WorkerReport  # The latest, once it has `reported`.

    def __init__(self, name: str, address: str, transport: Transport, changed: OnChange) -> None:
        self.name, self.address = name, address
        self.requests: set[RequestLoad] = set()
        self.reported = False
        self._lost = True
        self.client = RpcClient(transport, address)
        self._transport, self._changed = transport, changed
        self._watching = asyncio.create_task(self._watch())

    @property
    def alive(self) -> bool:
        return not self._lost and not self.client.broken

    @property
    def ready(self) -> bool:
        return self.alive and not self.report.retiring

    @property
    def load(self) -> Load:
        load = reduce(Load.plus, (each.load for each in self.requests), self.report.others)
        return load.per_rank(len(self.report.rank_pids)) if self.report.rank_pids else load

    def mark(self, report: WorkerReport) -> None:
        self.report, self.reported, self._lost = report, True, False
        self._changed(self)

    def close(self) -> None:
        self._watching.cancel()
        self.client.close("was removed")
        self._changed(self)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(RorqualError):
                async for report in self.client.call(Watch()):
                    if isinstance(report, WorkerReport):
                        self.mark(report)
            self.client.close("stopped taking steps")
            if not self._lost:
                self._lost = True
                if not self.report.retiring:
                    log.warning("worker %s %s", self.name, self.client.broken)
                self._changed(self)
            await asyncio.sleep(self._transport.heartbeat.seconds)
            self.client = RpcClient(self._transport, self.address)


class WorkerRegistry:
    """Keeps a handle for each listed worker, and calls `changed` when the state of one changes."""

    def __init__(self, transport: Transport, changed: OnChange) -> None:
        self.listing: Mapping[str, Listed] = {}
        self.workers: dict[str, WorkerHandle] = {}  # By name.
        self.by_address: dict[str, WorkerHandle] = {}
        self._transport, self._changed = transport, changed
        self._past = ServiceStats()

    def stats(self) -> ServiceStats:
        reported = [each for each in self.workers.values() if each.reported]
        parts = [w.report.stats if w.alive else counts_of(w.report.stats) for w in reported]
        workers = tuple(self._describe(*each) for each in sorted(self.listing.items()))
        return replace(add_up([self._past, *parts]), workers=workers)

    def update(self, listing: Mapping[str, Listed]) -> None:
        """Take the launcher's list. A worker that answers stays, even if it is not listed."""
        kept = {name: self.listing[name] for name, each in self.workers.items() if each.alive}
        self.listing = {**listing, **kept}
        for name, worker in list(self.workers.items()):
            listed = self.listing.get(name)
            if not listed or listed.address not in (None, worker.address):
                self._remove(worker)
        for name, listed in self.listing.items():
            if listed.address and name not in self.workers:
                if stale := self.by_address.get(listed.address):
                    self._remove(stale)
                worker = WorkerHandle(name, listed.address, self._transport, self._changed)
                self.workers[name] = self.by_address[worker.address] = worker

    def close(self) -> None:
        for worker in list(self.workers.values()):
            self._remove(worker)

    def _remove(self, worker: WorkerHandle) -> None:
        del self.workers[worker.name], self.by_address[worker.address]
        worker.close()
        if worker.reported:
            self._past = add_up([self._past, counts_of(worker.report.stats)])

    def _describe(self, name: str, listed: Listed) -> WorkerStats:
        if not (worker := self.workers.get(name)) or not worker.reported:
            return WorkerStats(name=name, role=listed.role, state="starting")
        if not worker.alive:
            return WorkerStats(name=name, role=listed.role, state="lost", host=worker.report.host)
        report, stats = worker.report, worker.report.stats
        return WorkerStats(
            name=name,
            role=listed.role,
            state="retiring" if report.retiring else "ready",
            host=report.host,
            pid=report.pid,
            rank_pids=report.rank_pids,
            numerics_id=report.info.numerics_id,
            running=stats.running,
            waiting=stats.waiting,
            kv_bytes_active=stats.kv_bytes_active,
            kv_bytes_capacity=stats.kv_bytes_capacity,
            computed_tokens=stats.computed_tokens,
            received_tokens=report.received_tokens,
            encoded_images=stats.encoded_images,
        )
