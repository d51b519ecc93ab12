"""The gateway's end of Ray.

Ray ends a driver that has lost the head, and a gateway must outlive that. So the driver is a child
process, which is sent orders and answers with the workers' statuses.
"""

import asyncio
import os
from dataclasses import dataclass

from rorqual.core.errors import StartupError
from rorqual.distributed.launch.local import ChildProcess
from rorqual.distributed.rpc.wire import Fault, Wire
from rorqual.distributed.spec import Orders, WorkerStatus

_JOINING_SECONDS = 180


@dataclass(frozen=True, slots=True)
class Statuses:
    by_name: dict[str, WorkerStatus]


ORDERS: Wire[Orders] = Wire(Orders)
ANSWERS: Wire[Statuses | Fault] = Wire(Statuses | Fault)


class RayLauncher:
    """The `Launcher` of a fleet on a cluster. After a `StartupError`, it starts a new driver."""

    def __init__(self, address: str, namespace: str) -> None:
        self._address, self._namespace = address, namespace
        self._driver: ChildProcess | None = None

    async def apply(self, orders: Orders) -> dict[str, WorkerStatus]:
        """Carry out the orders. Once it has joined Ray, it waits for as long as Ray does."""
        try:
            async with asyncio.timeout(None if self._driver else _JOINING_SECONDS):
                self._driver = self._driver or self._start_driver()
                self._driver.send(ORDERS.encode(orders))
                message = await self._answers.get()
        except TimeoutError:
            message = None
        if isinstance(answer := message and ANSWERS.decode(message), Statuses):
            return answer.by_name
        await self.close()
        if isinstance(answer, Fault):
            raise answer.error()
        raise StartupError(f"Ray at {self._address} does not answer")

    async def close(self) -> None:
        if driver := self._driver:
            self._driver = None
            driver.kill()  # It has nothing to clean up, and may be waiting for Ray.
            await driver.ended()

    def _start_driver(self) -> ChildProcess:
        self._answers: asyncio.Queue[memoryview | None] = asyncio.Queue()
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
        settings["RAY_AUTH_MODE"] = os.environ.get("RAY_AUTH_MODE", "token")
        command = ["rorqual.distributed.launch.ray_driver", self._address, self._namespace]
        return ChildProcess(command, settings, self._answers.put_nowait)
