"""A group of ranks on this machine as a `Service`, for `rorqual serve` and `LLM`."""

import asyncio
import contextlib
import logging
import math
import sys
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import cast

from rorqual.core.errors import OverloadedError, RorqualError, StartupError
from rorqual.core.events import Event, Prefilled, Token
from rorqual.core.fairness import QueuePlaces
from rorqual.core.request import Request
from rorqual.core.service import ExpertStats, ServiceInfo, ServiceStats, add_up, counts_of
from rorqual.distributed.failover import Failover
from rorqual.distributed.group.supervisor import RankGroup, RankSupervisor, check_group
from rorqual.distributed.launch.local import LocalRanks
from rorqual.distributed.messages import Generate, WorkerReport
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.rpc.client import LostError, RpcClients
from rorqual.distributed.rpc.local import LocalTransport
from rorqual.distributed.rpc.protocol import Heartbeat
from rorqual.distributed.spec import WorkerSpec
from rorqual.util.loop_thread import LoopThread

log = logging.getLogger(__name__)

_HEARTBEAT = Heartbeat(1.0, 15)  # More patient than a fleet's: no other worker could take over.
_ONE_RESTART = ServiceStats(experts=ExpertStats(ranks=0, restarts=1))


class GroupService:
    """Routes requests to the ranks, and outlives any of them.

    Generate from one event loop at a time. The ranks are supervised on a thread of their own.
    """

    info: ServiceInfo
    _report: WorkerReport  # The latest.

    def __init__(
        self,
        spec: WorkerSpec,
        policy: RestartPolicy = RestartPolicy(),  # noqa: B008 (it is frozen)
        heartbeat: Heartbeat = _HEARTBEAT,
    ) -> None:
        """Start the ranks, and wait until all have loaded their weights."""
        check_group(spec)
        self._queue = QueuePlaces(spec.engine.max_queue)  # One for all ranks.
        spec = replace(spec, engine=replace(spec.engine, max_queue=sys.maxsize))
        self._supervisor = RankSupervisor(spec, LocalRanks(pins=True), policy)
        self._policy, self._heartbeat = policy, heartbeat
        self._clients = RpcClients(LocalTransport(heartbeat=heartbeat))
        # It is pending during a restart, and text says why the group is down.
        self._state: Future[RankGroup | str] = Future()
        self._past = ServiceStats(experts=ExpertStats(ranks=0))  # Of the ranks that have ended.
        self._lock = threading.Lock()  # So that a group that ends is counted exactly once.
        self._busy, self._refreshing, self._stale = asyncio.Event(), asyncio.Lock(), False
        self._thread = LoopThread()
        try:
            self._thread.submit(self._supervise(first := self._state))
            first.result()
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return list(self._report.rank_pids) if self._group else []

    def stats(self) -> ServiceStats:
        """Give the ranks' latest figures. It asks for new ones, but does not wait for them."""
        with self._lock:
            if not self._group:
                outage = "no group of ranks is running"
                return replace(self._past, waiting=len(self._queue), outage=outage)
            stats = add_up([self._past, self._report.stats])
        self.refresh()
        return stats

    def refresh(self) -> Future[None]:
        """Ask the ranks for their figures. They are also asked at each beat while they are busy."""
        return self._thread.submit(self._refresh())

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        request.check(self.info.vocab_size, self.info.max_context)
        failover = Failover(request, self.info.max_context)
        with ExitStack() as running, ExitStack() as queued:
            running.callback(self.refresh)
            queued.enter_context(self._queue.place(request, retry_after=1))
            async with aclosing(failover.events(partial(self._attempt, failover))) as events:
                async for event in events:
                    if isinstance(event, Prefilled):
                        queued.close()
                    yield event

    def close(self) -> None:
        """Stop the ranks, which flush the store. Running requests fail."""
        self._thread.close()

    @property
    def _group(self) -> RankGroup | None:
        state = self._state
        return found if state.done() and isinstance(found := state.result(), RankGroup) else None

    async def _attempt(self, failover: Failover) -> AsyncGenerator[Event, None]:
        if not (state := self._state).done():  # Others wait for it too, so it is shielded.
            await asyncio.shield(asyncio.wrap_future(state))
        if isinstance(group := state.result(), str):
            retry_after = math.ceil(self._policy.retry_seconds)
            raise OverloadedError(f"the group of ranks is down: {group}", retry_after)
        call = Generate(failover.so_far())
        try:
            with group.router.route(call.request, failover.output) as assignment:
                self._thread.submit(self._wake())
                async with aclosing(group.submit(call, assignment, self._clients)) as events:
                    async for event in events:
                        if isinstance(event, Token):
                            failover.progressed()
                        yield cast(Event, event)
        except LostError:
            self._forget(group)
            raise

    def _forget(self, group: RankGroup) -> None:
        """Have requests wait for the next group, and keep the counts of this one."""
        with self._lock:
            if self._group is group:
                self._state = Future()
                self._past = add_up([self._past, counts_of(self._report.stats), _ONE_RESTART])

    # The rest runs on the supervisor's thread.

    async def _supervise(self, first: Future[RankGroup | str]) -> None:
        polling = asyncio.create_task(self._poll())
        try:
            while True:
                try:
                    await self._run_group()
                except (RorqualError, OSError) as error:
                    if not first.done():
                        raise
                    pause = self._policy.retry_seconds
                    log.error("the group is down, and starts again in %d s: %s", pause, error)
                    self._announce(str(error))
                    await asyncio.sleep(pause)
        except Exception as error:
            if first.done():
                log.exception("the group met a bug")
            else:
                first.set_exception(error)
        finally:
            polling.cancel()
            self._announce("it was closed")

    async def _run_group(self) -> None:
        async with self._supervisor.start() as group:
            self._report = await group.report(self._clients)
            self._adopt(self._report.info, len(group.addresses))
            self._announce(group)
            try:
                await group.broken.wait()
            finally:
                self._forget(group)

    def _adopt(self, info: ServiceInfo, world_size: int) -> None:
        """Hold every later group to the context and the numerics of the first."""
        if not hasattr(self, "info"):
            ranks = f"{world_size} ranks, each with " if world_size > 1 else ""  # Or a pipeline.
            self.info = replace(info, summary=ranks + info.summary)
            spec = self._supervisor.spec
            options = replace(spec.engine, max_context=info.max_context)
            self._supervisor.spec = replace(spec, engine=options)
        elif info.numerics_id != self.info.numerics_id:
            raise StartupError("the model's files have changed since the server started")

    def _announce(self, state: RankGroup | str) -> None:
        known = Future[RankGroup | str]() if self._state.done() else self._state
        known.set_result(state)
        self._state = known

    async def _wake(self) -> None:
        self._busy.set()

    async def _poll(self) -> None:
        """Find a rank that hangs. An idle group is not asked, so that it never wakes."""
        while await self._busy.wait():
            await asyncio.sleep(self._heartbeat.seconds)
            if not ((group := self._group) and group.router.busy):
                self._busy.clear()
            await self._refresh()

    async def _refresh(self) -> None:
        self._stale = True
        async with self._refreshing:  # One question at a time, so that no count is seen to fall.
            if self._stale and (group := self._group):
                self._stale = False
                with contextlib.suppress(RorqualError):
                    report = await group.report(self._clients)
                    if self._group is group:
                        self._report = report
