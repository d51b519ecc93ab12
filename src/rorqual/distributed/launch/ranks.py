"""A worker that is a group: its ranks are actors in a placement group, and die with it."""

import asyncio
import contextlib
import gc
import logging
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rorqual.backends.cpu import check_width
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.errors import EngineError, RorqualError, StartupError
from rorqual.distributed.group.group import RESTART_SECONDS
from rorqual.distributed.group.relay import Relay
from rorqual.distributed.group.team import all_open
from rorqual.distributed.launch.orders import WorkerSpec
from rorqual.distributed.rpc.wire import Fault, Wire
from rorqual.distributed.worker import Worker, exit_on_failure
from rorqual.loading import ModelFrontend
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.util.host import short_temporary_folder

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5
_CLOSING_SECONDS = 60  # For a rank to flush the store.
_LEAST_CPU = 0.001  # Ray takes no empty bundle.


@dataclass(frozen=True, slots=True)
class _Order:
    spec: WorkerSpec
    rank: Rank


@dataclass(frozen=True, slots=True)
class _Opened:
    address: str


_WIRE: Wire[_Order | _Opened | Fault] = Wire(_Order | _Opened | Fault)


class RorqualRank:
    """Ray runs all of these on one event loop."""

    async def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def meeting(self, shares_memory: bool) -> str:
        if shares_memory:
            return tempfile.mkdtemp(prefix="rorqual-", dir=short_temporary_folder())
        host = await self.host()
        family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        with socket.create_server((host, 0), family=family) as free:
            return f"tcp://{name}:{free.getsockname()[1]}"

    async def open(self, data: bytes) -> bytes:
        order = _WIRE.decode(data)
        assert isinstance(order, _Order)
        plan, rank = order.spec, order.rank
        logging.basicConfig(format=f"%(asctime)s %(levelname)s rank {rank.index}: %(message)s")
        try:
            secret = plan.open_secret(rank.bind)
            front = ModelFrontend.open(
                plan.model, Path(plan.chat_template) if plan.chat_template else None
            )
            opening = asyncio.to_thread(front.open_engine, plan.engine, plan.store, rank)
            self._engine, _ = await opening
        except RorqualError as error:
            return _WIRE.encode(Fault.of(error))
        finally:
            if Path(rank.meeting).is_dir():  # All have met by now, or never will.
                shutil.rmtree(rank.meeting, ignore_errors=True)
        self._worker = Worker(self._engine, plan.role, front.identity(), secret, rank.bind)
        gc.freeze()
        exit_on_failure(self._engine)
        return _WIRE.encode(_Opened(self._worker.rpc_server.address))

    async def has_retired(self) -> bool:
        """It waits for that, or for the group to break. Its experts are served until `close`."""
        assert self._engine.member
        broken = asyncio.shield(asyncio.wrap_future(self._engine.member.broken))
        ends: list[asyncio.Future[Any]] = [broken, asyncio.create_task(self._worker.retired.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return not broken.done()

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.close)


_Rank = ray.remote(max_restarts=0)(RorqualRank)  # type: ignore[call-overload,unused-ignore]


class PlacedGroup:
    """It belongs to the running event loop."""

    def __init__(self, spec: WorkerSpec, needs: Mapping[str, Any], host: str) -> None:
        """`needs` are the options that Ray would be given for a worker of one process."""
        self._spec, self._host = spec, host
        self._secret = spec.open_secret(host)
        width = spec.engine.expert_parallel
        check_width(load_model(Checkpoint.open(spec.model)), width)
        cpus, gpus, resources = (
            needs["num_cpus"] or _LEAST_CPU,
            needs["num_gpus"],
            needs["resources"],
        )
        self._needs = {"num_cpus": cpus, "num_gpus": gpus, "resources": resources}
        bundle = {"CPU": cpus, **({"GPU": gpus} if gpus else {}), **resources}
        self._placement = ray.util.placement_group([bundle] * width, strategy="PACK")
        self._bundles = list(range(width))  # Those that have had no fault.
        self._restarts = 0

    async def placed(self) -> None:
        await self._placement.ready()

    @contextlib.asynccontextmanager
    async def start(self) -> AsyncIterator[Relay]:
        """On the ranks that were healthy when it last ended."""
        if not self._bundles:
            raise StartupError("no rank of the group is left")
        self._actors = {bundle: self._new_actor(bundle) for bundle in self._bundles}
        try:
            try:  # The first start may have to fetch and pack the weights.
                async with asyncio.timeout(RESTART_SECONDS if self._restarts else None):
                    addresses = await self._open()
            except TimeoutError:
                raise StartupError(f"its ranks did not start in {RESTART_SECONDS} s") from None
            relay = Relay(addresses, self._secret, self._host, self._restarts)
            try:
                yield relay
            finally:
                if not relay.broken.is_set():  # Falling silent says that the store is written.
                    await self._close_ranks()
                await relay.close()
            if relay.broken.is_set():
                await self._close_ranks()
                self._restarts += 1
                log.warning("a group has broken; %d of its ranks are healthy", len(self._bundles))
        finally:
            for actor in self._actors.values():
                ray.kill(actor)

    async def until_it_ends(self, relay: Relay) -> None:
        """Unless the relay is `broken` by then, all ranks have retired."""

        async def follow(actor: Any) -> None:
            with contextlib.suppress(RayError):
                if await actor.has_retired.remote():
                    return
            relay.broken.set()

        ends: list[asyncio.Future[Any]] = [
            asyncio.gather(*map(follow, self._actors.values())),
            asyncio.create_task(relay.broken.wait()),
        ]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        ends[1].cancel()

    def _new_actor(self, bundle: int) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._placement, bundle)
        return _Rank.options(scheduling_strategy=strategy, **self._needs).remote()

    async def _open(self) -> Sequence[str]:
        async def open_rank(index: int, host: str, actor: Any) -> str:
            rank = Rank(index=index, width=len(seats), meeting=meeting, bind=host)
            order = _Order(replace(self._spec, engine=options), rank)
            if isinstance(
                answer := _WIRE.decode(await actor.open.remote(_WIRE.encode(order))), Fault
            ):
                raise answer.error()
            assert isinstance(answer, _Opened)
            return answer.address

        actors = list(self._actors.values())
        options = replace(self._spec.engine, expert_parallel=len(actors))
        try:
            hosts = await asyncio.gather(*(actor.host.remote() for actor in actors))
            # A node's ranks must be neighbours, for the placement to keep a router's groups there.
            seats = sorted(zip(hosts, actors, strict=True), key=lambda seat: seat[0])
            shares_memory = len(set(hosts)) == 1 and options.backend == "cpu"
            meeting = await seats[0][1].meeting.remote(shares_memory)
            return await all_open([open_rank(index, *seat) for index, seat in enumerate(seats)])
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise EngineError(f"a rank died as it started: {cause}") from None

    async def _close_ranks(self) -> None:
        async def is_healthy(actor: Any) -> bool:
            try:
                await asyncio.wait_for(actor.host.remote(), _ANSWER_SECONDS)
                await asyncio.wait_for(actor.close.remote(), _CLOSING_SECONDS)
            except (RayError, TimeoutError):
                ray.kill(actor)  # If it only hangs, the others may be waiting for it.
                return False
            return True

        healthy = await asyncio.gather(*map(is_healthy, self._actors.values()))
        self._bundles = [bundle for bundle, well in zip(self._actors, healthy, strict=True) if well]
