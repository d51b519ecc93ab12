"""The loop that tells a gateway and its manager what Ray knows, and Ray what they want."""

import asyncio
import contextlib
import logging
import time

from rorqual.core.errors import StartupError
from rorqual.distributed.gateway.gateway import Gateway
from rorqual.distributed.gateway.registry import Listed
from rorqual.distributed.launch.launcher import Launcher
from rorqual.distributed.launch.manager import Manager
from rorqual.distributed.launch.orders import Name, Orders

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
_HURRIED_SECONDS = 0.2  # While starting and stopping.
_AWAY_SECONDS = 5  # Between tries to reach Ray.
_REMINDER_SECONDS = 30
_DISMISSAL_SECONDS = 120


class Reconciler:
    def __init__(self, gateway: Gateway, manager: Manager, launcher: Launcher) -> None:
        self._gateway, self._manager, self._launcher = gateway, manager, launcher
        self._orders = Orders()
        self._keeping: asyncio.Task[None] | None = None
        self._round: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the gateway can serve."""
        reminded = time.monotonic()
        await self._go_round(0)
        while not self._manager.is_ready():
            await self._go_round(_HURRIED_SECONDS)
            if time.monotonic() - reminded > _REMINDER_SECONDS:
                reminded = time.monotonic()
                log.info("waiting for %s", self._awaited())
        self._keeping = asyncio.create_task(self._keep())

    async def stop(self, dismiss: bool) -> None:
        if self._keeping:
            self._keeping.cancel()
        with contextlib.suppress(StartupError, TimeoutError):
            async with asyncio.timeout(_AWAY_SECONDS):  # Or Ray is away, and can stop nobody.
                await asyncio.shield(self._round) if self._round else None
            if dismiss:
                self._orders = Orders(stop=self._orders.stop)
                self._manager.dismiss()
                async with asyncio.timeout(_DISMISSAL_SECONDS):
                    while self._manager.is_leaving or self._orders.stop:
                        await self._go_round(_HURRIED_SECONDS)

    def _awaited(self) -> str:
        registry = self._gateway.registry
        if silent := [name for name, member in registry.members.items() if not member.reported]:
            return f"{', '.join(silent)} to answer, which takes a route and the same --fleet-secret"
        if late := [name for name in registry.listing if name not in registry.members]:
            return f"{', '.join(late)} to get a node and load"
        return "a decode worker of this model and --fleet-name"

    async def _keep(self) -> None:
        away = False
        while True:
            try:
                await self._go_round(_AWAY_SECONDS if away else _ROUND_SECONDS)
                away = False
            except StartupError as error:
                if not away:
                    log.warning("%s; serving on with the workers that do", error)
                away = True

    async def _go_round(self, pause: float) -> None:
        await asyncio.sleep(pause)
        self._round = asyncio.create_task(self._exchange())  # An answer must not be left unread.
        await asyncio.shield(self._round)

    async def _exchange(self) -> None:
        seats = (await self._launcher.ask(self._orders)).seats
        names = filter(None, map(Name.parse, seats))
        self._gateway.registry.update(
            {str(name): Listed(name.role, seats[str(name)].address) for name in names}
        )
        self._orders = self._manager.plan(seats)
