"""Starts a group's ranks, notices when it breaks, and starts it again on those that are healthy."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from functools import reduce
from typing import Protocol

from rorqual.backends.cpu.startup import check_stage_count, check_world_size
from rorqual.core.errors import RorqualError, StartupError
from rorqual.core.events import Prefilled
from rorqual.core.service import add_up
from rorqual.distributed import messages as m
from rorqual.distributed.group.data_parallel import Assignment, DataParallelRouter
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.policies.work import Load
from rorqual.distributed.rpc.client import LostError, RpcClients
from rorqual.distributed.rpc.server import Replies
from rorqual.distributed.spec import WorkerSpec, WorkerStatus
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class RankProcess(Protocol):
    """The process of one rank, on this machine or on Ray."""

    async def opened(self) -> WorkerStatus:
        """Wait until it has an address or a fault."""

    async def stopped(self) -> None:
        """Wait until it serves no more."""

    def dismiss(self) -> None:
        """Tell it to stop, flush its store and end."""

    async def ended(self) -> str | None:
        """Wait for its end, and say what was wrong with that, if anything."""

    def kill(self) -> None: ...


class RankLauncher(Protocol):
    def start(
        self, spec: WorkerSpec, slots: Sequence[int]
    ) -> AbstractAsyncContextManager[Mapping[int, RankProcess]]:
        """Start a rank in each slot, and give them by slot, in the order of their ranks.

        A slot is the GPU or the Ray bundle that one rank of the whole group is given.
        """


class RankGroup:
    """The ranks of a group, from one start until the first is lost.

    The first so many `engines` are `Worker`s. Any others are a pipeline's later stages.
    """

    def __init__(
        self, ranks: Mapping[int, RankProcess], engines: int, policy: RestartPolicy
    ) -> None:
        self.addresses: list[str] = []  # Of the workers.
        self.router = DataParallelRouter(engines)
        self._engines = engines
        self.broken = asyncio.Event()
        self._ranks, self._policy = ranks, policy
        self._loop = asyncio.get_running_loop()
        self._healthy: list[int] | None = None

    async def open(self) -> None:
        """Wait until all ranks serve, or raise the fault of the one that was to blame."""
        openings = [asyncio.create_task(rank.opened()) for rank in self._ranks.values()]
        try:
            for opening in asyncio.as_completed(openings):
                if (status := await opening).fault and not status.blameless:
                    raise StartupError(status.fault)
        finally:
            for each in openings:
                each.cancel()
        self._addresses, statuses = [], [each.result() for each in openings]
        for status in statuses:
            if not status.address:
                raise StartupError(status.fault)
            self._addresses.append(status.address)
        self.addresses = self._addresses[: self._engines]
        self._pids = tuple(each.pid for each in statuses if each.pid)
        self._watches = [asyncio.create_task(rank.stopped()) for rank in self._ranks.values()]
        for watch in self._watches:
            watch.add_done_callback(lambda _: self.broken.set())

    async def call(self, rank: int, call: m.RpcCall, clients: RpcClients) -> Replies:
        """Call one rank, from any event loop. If that rank is lost, the group is broken."""
        try:
            async with aclosing(clients.to(self._addresses[rank]).call(call)) as replies:
                async for reply in replies:
                    yield reply
        except LostError:
            self._report_loss()
            raise

    async def submit(
        self, call: m.Generate | m.Fetch, assignment: Assignment, clients: RpcClients
    ) -> Replies:
        """Call the assigned rank, once it has fetched what another rank has of the prefix."""
        if assignment.source is not None:
            source = self.addresses[assignment.source]
            fetch = m.Fetch(m.prefix_of(call.request), source, follows=False, in_turn=True)
            with contextlib.suppress(RorqualError):  # What does not arrive is computed.
                await clients.to(self.addresses[assignment.rank]).finish(fetch)
        async with aclosing(self.call(assignment.rank, call, clients)) as replies:
            async for reply in replies:
                if isinstance(reply, Prefilled):
                    assignment.pending.clear()
                yield reply

    async def report(self, clients: RpcClients) -> m.WorkerReport:
        """Report as one worker. Capacity and work are one rank's, as gateways count its load."""

        async def ask(rank: int) -> m.WorkerReport:
            async with aclosing(self.call(rank, m.Watch(), clients)) as replies:
                if isinstance(report := await anext(replies, None), m.WorkerReport):
                    return report
            self._report_loss()
            raise LostError("a rank has stopped taking steps")

        async def ping(stage: int) -> None:
            async for _ in self.call(stage, m.Watch(), clients):
                pass

        reports, _ = await asyncio.gather(
            asyncio.gather(*map(ask, range(self._engines))),
            asyncio.gather(*map(ping, range(self._engines, len(self._addresses)))),
        )
        return replace(
            reports[0],
            info=min((each.info for each in reports), key=lambda info: info.max_context),
            stats=add_up([each.stats for each in reports]),
            others=reduce(Load.plus, (each.others for each in reports)),
            capacity=min(each.capacity for each in reports),
            cache_seconds=min(each.cache_seconds for each in reports),
            work=sum(each.work for each in reports) / len(reports),
            received_tokens=sum(each.received_tokens for each in reports),
            retiring=any(each.retiring for each in reports),
            rank_pids=self._pids,
        )

    async def stop(self) -> list[int]:
        """Have the ranks flush the store and end. Give the slots of those that were healthy."""
        if self._healthy is None:
            stops = (self._stop_rank(*each) for each in enumerate(self._ranks.values()))
            healthy = await asyncio.gather(*stops)
            self._healthy = [slot for slot, well in zip(self._ranks, healthy, strict=True) if well]
        return self._healthy

    async def _stop_rank(self, index: int, rank: RankProcess) -> bool:
        rank.dismiss()
        try:
            await asyncio.wait_for(rank.stopped(), self._policy.answer_seconds)
            fault = await asyncio.wait_for(rank.ended(), self._policy.flush_seconds)
        except TimeoutError:
            rank.kill()  # If it only hangs, the others may be waiting for it.
            await rank.ended()
            fault = "does not answer, so it was killed"
        if fault:
            log.warning("rank %d %s", index, fault)
        return not fault

    def _report_loss(self) -> None:
        with contextlib.suppress(RuntimeError):  # The supervisor's loop has closed.
            self._loop.call_soon_threadsafe(self.broken.set)


class RankSupervisor:
    """Starts a group as often as it is asked to. It belongs to the running event loop."""

    def __init__(self, spec: WorkerSpec, launcher: RankLauncher, policy: RestartPolicy) -> None:
        self.spec = spec
        self.restarts = 0
        self._launcher, self._policy = launcher, policy
        self._slots = self._all_slots = list(range(spec.engine.world_size))

    @contextlib.asynccontextmanager
    async def start(self) -> AsyncIterator[RankGroup]:
        """Run the ranks that were healthy at the last end; after a failure, all ranks again.

        A pipeline always starts whole, since its model may not fit on fewer stages.
        """
        slots, self._slots = self._slots, self._all_slots
        if is_pipeline := self.spec.engine.pipeline_parallel > 1:
            slots = self._all_slots
        if not slots:
            raise StartupError("no rank is left")
        if self.restarts:
            log.warning("the group restarts on %d of %d ranks", len(slots), len(self._all_slots))
        seconds = self._policy.reload_seconds if self.restarts else None
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(seconds):
                    ranks = await stack.enter_async_context(self._launcher.start(self.spec, slots))
                    group = RankGroup(ranks, 1 if is_pipeline else len(ranks), self._policy)
                    stack.push_async_callback(group.stop)
                    await group.open()
            except TimeoutError:
                raise StartupError(f"its ranks did not start in {seconds} s") from None
            yield group
        self._slots, self.restarts = sorted(await group.stop()), self.restarts + 1


def check_group(spec: WorkerSpec) -> None:
    """Refuse a model that cannot be spread so widely, before so many processes are started."""
    model = load_model(Checkpoint.open(spec.model), spec.engine.lora)
    if spec.engine.pipeline_parallel > 1:
        check_stage_count(model, spec.engine)
    else:
        check_world_size(model, spec.engine.expert_parallel)
