"""The workers as one gateway knows them: by their own reports, whatever the cluster says."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from rorqual.core.errors import RorqualError
from rorqual.core.service import ServiceStats, WorkerStats, add_up, counts_of
from rorqual.distributed.messages import Report, Role, Watch
from rorqual.distributed.policies.work import Load
from rorqual.distributed.rpc import frames
from rorqual.distributed.rpc.client import RpcClient
from rorqual.distributed.rpc.sockets import Sockets
from rorqual.distributed.tally import Share, total

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Listed:
    """What the cluster says of a worker."""

    role: Role
    address: str | None = None  # None until it has loaded its model.


class WorkerHandle:
    """One process. When the cluster restarts a worker, that is a new member."""

    report: Report  # The latest, once it has `reported`.

    def __init__(
        self, name: str, address: str, sockets: Sockets, changed: Callable[["WorkerHandle"], None]
    ) -> None:
        self.name, self.address = name, address
        self.shares: set[Share] = set()
        self.reported = False
        self.lost_at: float | None = time.monotonic()
        self.link = RpcClient(sockets, address)
        self._sockets, self._changed = sockets, changed
        self._watching = asyncio.create_task(self._watch())

    @property
    def alive(self) -> bool:
        return self.lost_at is None and not self.link.broken

    @property
    def ready(self) -> bool:
        return self.alive and not self.report.retiring

    @property
    def load(self) -> Load:
        load, ranks = total(self.shares, self.report.others), len(self.report.rank_pids)
        return load.per_rank(ranks) if ranks else load

    def mark(self, report: Report) -> None:
        self.report, self.reported, self.lost_at = report, True, None
        self._changed(self)

    def close(self) -> None:
        self._watching.cancel()
        self.link.close("was removed")
        self._changed(self)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(RorqualError):
                async for report in self.link.call(Watch()):
                    if isinstance(report, Report):
                        self.mark(report)
            self.link.close("stopped taking steps")
            if self.lost_at is None:
                self.lost_at = time.monotonic()
                if not self.report.retiring:
                    log.warning("worker %s %s", self.name, self.link.broken)
                self._changed(self)
            await asyncio.sleep(frames.BEAT_SECONDS)
            self.link = RpcClient(self._sockets, self.address)


class WorkerRegistry:
    def __init__(self, sockets: Sockets, changed: Callable[[WorkerHandle], None]) -> None:
        self.listing: Mapping[str, Listed] = {}
        self.members: dict[str, WorkerHandle] = {}  # By name.
        self.by_address: dict[str, WorkerHandle] = {}
        self._sockets, self._changed = sockets, changed
        self._past = ServiceStats()

    def stats(self) -> ServiceStats:
        reported = [each for each in self.members.values() if each.reported]
        parts = [m.report.stats if m.alive else counts_of(m.report.stats) for m in reported]
        workers = tuple(self._describe(*each) for each in sorted(self.listing.items()))
        return replace(add_up([self._past, *parts]), workers=workers)

    def update(self, listing: Mapping[str, Listed]) -> None:
        """A worker that answers stays, even if the cluster has forgotten it."""
        kept = {name: self.listing[name] for name, each in self.members.items() if each.alive}
        self.listing = {**listing, **kept}
        for name, member in list(self.members.items()):
            listed = self.listing.get(name)
            if not listed or listed.address not in (None, member.address):
                self._remove(member)
        for name, listed in self.listing.items():
            if listed.address and name not in self.members:
                if stale := self.by_address.get(listed.address):
                    self._remove(stale)
                member = WorkerHandle(name, listed.address, self._sockets, self._changed)
                self.members[name] = self.by_address[member.address] = member

    def close(self) -> None:
        for member in list(self.members.values()):
            self._remove(member)

    def _remove(self, member: WorkerHandle) -> None:
        del self.members[member.name], self.by_address[member.address]
        member.close()
        if member.reported:
            self._past = add_up([self._past, counts_of(member.report.stats)])

    def _describe(self, name: str, listed: Listed) -> WorkerStats:
        if not (member := self.members.get(name)) or not member.reported:
            return WorkerStats(name=name, role=listed.role, state="starting")
        if not member.alive:
            return WorkerStats(name=name, role=listed.role, state="lost", host=member.report.host)
        report, stats = member.report, member.report.stats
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
