"""The life of a worker's or a rank's process, whichever launcher started it."""

import asyncio
import gc
import logging
import os
import pkgutil
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import closing

from rorqual.backends.pipeline.relay import Relay
from rorqual.core.errors import EngineError, RorqualError
from rorqual.distributed.group.proxy import GroupProxy
from rorqual.distributed.group.supervisor import RankLauncher, RankSupervisor, check_group
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.rpc.protocol import Transport
from rorqual.distributed.rpc.server import Replies, RpcServer
from rorqual.distributed.spec import WorkerSpec, WorkerStatus
from rorqual.distributed.worker import Worker
from rorqual.engine import Engine

log = logging.getLogger(__name__)


class WorkerProcess:
    """Loads the model and serves, until the worker has retired or is dismissed."""

    def __init__(self, spec: WorkerSpec, report: Callable[[WorkerStatus], object]) -> None:
        self.dismissed = asyncio.Event()  # Set it to stop now, and flush the store.
        self._spec, self._report = spec, report
        self._worker: Worker | GroupProxy | None = None
        self._retires = False

    def retire(self) -> None:
        """Drain the worker, as soon as there is one."""
        self._retires = True
        if self._worker:
            self._worker.retire(self._spec.drain_seconds)

    async def run(
        self,
        open_transport: Callable[[], Transport],
        place_ranks: Callable[[], Awaitable[RankLauncher]] | None = None,
    ) -> bool:
        """Serve, and tell whether that ended without a fault. A group needs `place_ranks`."""
        try:
            with closing(open_transport()) as transport:
                if place_ranks and self._spec.is_group:
                    check_group(self._spec)
                    await self._serve_group(transport, await place_ranks())
                else:
                    await self._serve_engine(transport)
            return True
        except RorqualError as error:
            fault, blameless = str(error), isinstance(error, EngineError)
        except Exception as error:
            log.exception("a worker met a bug")
            fault, blameless = f"{type(error).__name__}: {error}", False
        self._report(WorkerStatus(os.getpid(), None, fault, blameless))
        return False

    async def _serve_engine(self, transport: Transport) -> None:
        factory = pkgutil.resolve_name(self._spec.engine_factory)
        opening = asyncio.ensure_future(asyncio.to_thread(factory, self._spec))
        await _first_of(asyncio.wait([opening]), self.dismissed.wait())
        if not opening.done():
            os._exit(0)  # Packing cannot be interrupted, and there is nothing to save yet.
        engine, model = opening.result()
        gc.freeze()  # Full collections pause every stream; spare them what start-up made.
        if isinstance(engine, Relay):
            await self._serve_stage(engine, transport)
        else:
            await self._serve_worker(engine, model, transport)

    async def _serve_worker(self, engine: Engine, model: str, transport: Transport) -> None:
        engine.failure.add_done_callback(_exit_on_failure)
        self._announce(worker := Worker(engine, self._spec.role, model, transport))
        if engine.member:  # A rank that has retired serves its experts until all have.
            broken = asyncio.shield(asyncio.wrap_future(engine.member.broken))
            await _first_of(broken, self.dismissed.wait())
            self._announce(None)
            await worker.close()
            await asyncio.to_thread(engine.close)
        else:
            await _first_of(worker.retired.wait(), self.dismissed.wait())
            await asyncio.to_thread(engine.close)  # First, since falling silent says it is done.
            await worker.close()

    async def _serve_stage(self, relay: Relay, transport: Transport) -> None:
        """Work for the first stage until that has ended, since it needs all to flush the store."""
        server = RpcServer(transport, _answer_nothing)
        self._report(WorkerStatus(os.getpid(), server.address))
        broken = asyncio.wrap_future(relay.stage.broken)
        await _first_of(asyncio.shield(broken), self.dismissed.wait())
        self._announce(None)
        await broken
        await server.close()
        await asyncio.to_thread(relay.close)

    async def _serve_group(self, transport: Transport, ranks: RankLauncher) -> None:
        supervisor = RankSupervisor(self._spec, ranks, RestartPolicy())
        while not self.dismissed.is_set():
            self._announce(None)
            async with supervisor.start() as group:
                self._announce(proxy := GroupProxy(group, transport, supervisor.restarts))
                await _first_of(group.broken.wait(), proxy.retired.wait(), self.dismissed.wait())
                if proxy.retired.is_set():
                    self.dismissed.set()
                    await group.stop()  # First, since falling silent says that it is done.
                self._worker = None
                await proxy.close()

    def _announce(self, worker: Worker | GroupProxy | None) -> None:
        self._worker = worker
        self._report(WorkerStatus(os.getpid(), worker.rpc_server.address if worker else None))
        if self._retires:
            self.retire()


async def _answer_nothing(*_: object) -> Replies:
    """End each call at once, which shows a supervisor that the process does not hang."""
    return
    yield


def _exit_on_failure(failure: Future[str]) -> None:
    """End a process whose back end is lost. Its requests fail over, and it is replaced."""
    log.error("this worker ends: %s", failure.result())
    os._exit(1)


async def _first_of(*events: Awaitable[object]) -> None:
    waits = [asyncio.ensure_future(each) for each in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
