"""Workers and ranks as Ray actors. Each runs a `WorkerProcess`, on the CURVE transport."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import ray
import uvloop
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.errors import StartupError
from rorqual.distributed.launch.local import private_folder
from rorqual.distributed.launch.process import WorkerProcess
from rorqual.distributed.rpc.curve import CurveTransport
from rorqual.distributed.spec import WorkerSpec, WorkerStatus
from rorqual.util import logs

log = logging.getLogger(__name__)

_DISMISSAL_SECONDS = 3  # For a manager that retired a worker to have it stopped for good.


class RorqualWorker:
    """A worker. SIGTERM retires it; then its process ends, and Ray starts another.

    It has no async method: Ray would take it off the main thread, which alone can ask for signals.
    """

    def __init__(self, spec: WorkerSpec, needs: Mapping[str, Any]) -> None:
        """Start the worker on a thread, so that the actor can answer while the model loads."""

        async def serve() -> bool:
            def take_signals() -> None:
                if signal.SIGTERM in os.read(signals, 64):
                    process.retire()

            process = WorkerProcess(spec, partial(setattr, self, "_status"))
            asyncio.get_running_loop().add_reader(signals, take_signals)
            place_ranks = partial(RayRanks.place, spec.engine.world_size, needs)
            return await process.run(partial(_transport, spec), place_ranks)

        def run() -> None:
            if uvloop.run(serve()):
                time.sleep(_DISMISSAL_SECONDS)
                log.info("this worker has retired; Ray will report that it died, and start another")
                os._exit(0)

        logs.start(spec.log_level)
        # A group counts as having no node until its ranks have theirs.
        self._status = WorkerStatus(None if spec.is_group else os.getpid())
        # Python would run a handler only when Ray's loop let it, but it writes to this at once.
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGTERM, lambda *_: None)
        threading.Thread(target=run, daemon=True).start()

    def status(self) -> tuple[object, ...]:
        return tuple(self._status)  # Plain, for gateways of other versions.


class RorqualRank:
    """A rank of a group, which dies with the group's worker."""

    async def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def init_method(self, shares_memory: bool) -> str:
        if shares_memory:
            return private_folder()
        host = await self.host()
        family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        with socket.create_server((host, 0), family=family) as free:
            return f"tcp://{name}:{free.getsockname()[1]}"

    async def open(self, spec: WorkerSpec) -> WorkerStatus:
        assert spec.rank
        logs.start(spec.log_level, f"rank {spec.rank.index}: ")
        self._statuses: asyncio.Queue[WorkerStatus] = asyncio.Queue()
        self._process = WorkerProcess(spec, self._statuses.put_nowait)
        self._running = asyncio.create_task(self._process.run(partial(_transport, spec)))
        status = await self._statuses.get()
        if "://" not in spec.rank.init_method:  # All have met by now, or never will.
            shutil.rmtree(spec.rank.init_method, ignore_errors=True)
        return status

    async def stopped(self, opened: WorkerStatus) -> None:
        if opened.address:
            await self._statuses.get()

    async def close(self) -> None:
        self._process.dismissed.set()
        await self._running


_Rank = ray.remote(max_restarts=0)(RorqualRank)  # type: ignore[call-overload,unused-ignore]


class _RayRank:
    """The `RankProcess` of an actor."""

    def __init__(self, actor: Any, spec: WorkerSpec) -> None:
        self._actor = actor
        self._opened = actor.open.remote(spec)
        self._stopped: Any = None

    async def opened(self) -> WorkerStatus:
        try:
            status: WorkerStatus = await self._opened
        except RayError as error:
            return WorkerStatus(fault=f"a rank died as it started: {_cause(error)}")
        self._stopped = self._actor.stopped.remote(status)
        return status

    async def stopped(self) -> None:
        with contextlib.suppress(RayError):
            await (self._stopped or self._opened)

    def dismiss(self) -> None:
        self._closed = self._actor.close.remote()

    async def ended(self) -> str | None:
        try:
            await self._closed
        except RayError as error:
            return f"died: {_cause(error)}"
        return None

    def kill(self) -> None:
        ray.kill(self._actor)


class RayRanks:
    """The `RankLauncher` of a group on a cluster. Its slots are a placement group's bundles."""

    def __init__(self, placement: Any, needs: Mapping[str, Any]) -> None:
        self._placement, self._needs = placement, needs

    @classmethod
    async def place(cls, world_size: int, needs: Mapping[str, Any]) -> Self:
        """Wait until the cluster has room for so many ranks, on as few nodes as will do."""
        gpus = {"GPU": needs["num_gpus"]} if needs["num_gpus"] else {}
        bundle = {"CPU": needs["num_cpus"], **gpus, **needs["resources"]}
        placement = ray.util.placement_group([bundle] * world_size, strategy="PACK")
        await placement.ready()
        return cls(placement, needs)

    @contextlib.asynccontextmanager
    async def start(
        self, spec: WorkerSpec, slots: Sequence[int]
    ) -> AsyncIterator[Mapping[int, _RayRank]]:
        size, actors = len(slots), {slot: self._new_actor(slot) for slot in slots}
        # A bundle does not grow when the group shrinks, so neither does a rank's share.
        options = spec.in_group_of(size).share(spec.engine.world_size)
        try:
            try:
                hosts = {slot: await actor.host.remote() for slot, actor in actors.items()}
                # A node's ranks must be neighbours, for experts' groups to be kept there.
                order = sorted(slots, key=hosts.__getitem__)
                shares_memory = len(set(hosts.values())) == 1 and options.backend == "cpu"
                init_method = await actors[order[0]].init_method.remote(shares_memory)
            except RayError as error:
                raise StartupError(f"a rank died as it started: {_cause(error)}") from None
            ranks = {}
            for index, slot in enumerate(order):
                rank = Rank(index=index, world_size=size, init_method=init_method, bind=hosts[slot])
                ranks[slot] = _RayRank(actors[slot], replace(spec, engine=options, rank=rank))
            yield ranks
        finally:
            for actor in actors.values():
                ray.kill(actor)

    def _new_actor(self, slot: int) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._placement, slot)
        return _Rank.options(scheduling_strategy=strategy, **self._needs).remote()


def _transport(spec: WorkerSpec) -> CurveTransport:
    host = ray.util.get_node_ip_address()
    return CurveTransport(spec.open_secret(host), host)


def _cause(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]
