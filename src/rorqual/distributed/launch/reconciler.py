"""The loop that gives a launcher its manager's orders, and tells the gateway of the workers."""

import asyncio
import contextlib
import logging
import time
from typing import Protocol

from rorqual.core.errors import StartupError
from rorqual.distributed.gateway.registry import Listed, WorkerRegistry
from rorqual.distributed.launch.manager import Manager
from rorqual.distributed.spec import Orders, WorkerName, WorkerStatus

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
_HURRIED_SECONDS = 0.1  # While workers are being started or stopped.
_AWAY_SECONDS = 5  # Between tries to reach Ray.
_REMINDER_SECONDS = 30
_DISMISSAL_SECONDS = 120


class Launcher(Protocol):
    """What runs a fleet's workers: `LocalLauncher` or `RayLauncher`."""

    async def apply(self, orders: Orders) -> dict[str, WorkerStatus]:
        """Carry out the orders, and list all workers by name. It may raise `StartupError`."""

    async def close(self) -> None: ...


class Reconciler:
    """Runs the rounds: the launcher lists the workers, and the manager gives the next orders."""

    def __init__(self, registry: WorkerRegistry, manager: Manager, launcher: Launcher) -> None:
        self._registry, self._manager, self._launcher = registry, manager, launcher
        self._orders = Orders()
        self._running: asyncio.Task[None] | None = None
        self._round: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start the workers, and return once the gateway can serve."""
        reminded = time.monotonic()
        await self._go_round(0)
        while not self._manager.is_ready():
            await self._go_round(_HURRIED_SECONDS)
            if time.monotonic() - reminded > _REMINDER_SECONDS:
                reminded = time.monotonic()
                log.info("waiting for %s", self._awaited())
        self._running = asyncio.create_task(self._run())

    async def stop(self, dismiss: bool) -> None:
        """End the loop. With `dismiss`, first retire this gateway's workers."""
        if self._running:
            self._running.cancel()
        with contextlib.suppress(StartupError, TimeoutError):
            if self._round:  # If that takes long, Ray is away, and can stop nobody.
                await asyncio.wait_for(asyncio.shield(self._round), _AWAY_SECONDS)
            if dismiss:
                self._orders = Orders(stop=self._orders.stop)
                self._manager.dismiss()
                async with asyncio.timeout(_DISMISSAL_SECONDS):
                    while self._manager.is_leaving or self._orders.stop:
                        await self._go_round(_HURRIED_SECONDS)

    def _awaited(self) -> str:
        workers = self._registry.workers
        if silent := [name for name, worker in workers.items() if not worker.reported]:
            return f"{', '.join(silent)} to answer, which takes a route and the same --fleet-secret"
        if late := [name for name in self._registry.listing if name not in workers]:
            return f"{', '.join(late)} to get a node and load"
        return "a decode worker of this model and --fleet-name"

    async def _run(self) -> None:
        away = False
        while True:
            pause = _HURRIED_SECONDS if self._orders.start else _ROUND_SECONDS
            try:
                await self._go_round(_AWAY_SECONDS if away else pause)
                away = False
            except Exception as error:  # Even after a bug, dead workers must be replaced.
                if not away:
                    bug = not isinstance(error, StartupError | OSError)
                    log.warning("%s; serving on with the workers that answer", error, exc_info=bug)
                if not isinstance(error, StartupError):  # Only Ray's absence prevents a dismissal.
                    self._round = None
                away = True

    async def _go_round(self, pause: float) -> None:
        await asyncio.sleep(pause)
        self._round = asyncio.create_task(self._exchange())  # An answer must not be left unread.
        await asyncio.shield(self._round)

    async def _exchange(self) -> None:
        statuses = await self._launcher.apply(self._orders)
        names = filter(None, map(WorkerName.parse, statuses))
        self._registry.update({str(n): Listed(n.role, statuses[str(n)].address) for n in names})
        self._orders = self._manager.plan(statuses)
