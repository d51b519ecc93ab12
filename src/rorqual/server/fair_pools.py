"""Shares the front end's threads and memory among tenants, by what each has used."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from rorqual.core.fairness import FairQueue
from rorqual.server.errors import HttpError
from rorqual.util.cancellation import CancelScope

T = TypeVar("T")

CPU_SECONDS = 20.0  # For one piece of work.
MAX_WAITING = 512  # A tenant's bodies that wait for memory. Each connection buffers up to 320 kB.


@dataclass(eq=False, slots=True)
class _Claim:
    tenant: str
    amount: int
    call: None = None  # A tenant's claims are granted in their order.
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    granted_at: float = 0


class FairBudget:
    """An amount that tenants hold parts of. The one that has used the least is granted next.

    Nothing can be taken back, so a tenant may hold only as much as was still free. One alone gets
    half, and a newcomer finds room at once. It belongs to the running event loop.
    """

    def __init__(self, capacity: int, max_waiting: int | None = None) -> None:
        self._free = capacity
        self._max_waiting = max_waiting
        self._held: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._queue: FairQueue[_Claim] = FairQueue()

    @asynccontextmanager
    async def hold(self, tenant: str, amount: int) -> AsyncIterator[None]:
        claim = await self.acquire(tenant, amount)
        try:
            yield
        finally:
            self.release(claim)

    async def acquire(self, tenant: str, amount: int) -> _Claim:
        if self._waiting[tenant] == self._max_waiting:
            limit = f"a tenant's limit is {self._max_waiting}"
            raise HttpError(429, "rate_limit_exceeded", f"too many large requests wait: {limit}")
        self._queue.add(claim := _Claim(tenant, amount), 0)
        self._waiting[tenant] += 1
        self._grant()
        try:
            await claim.granted.wait()
        except asyncio.CancelledError:
            self.release(claim)
            raise
        return claim

    def release(self, claim: _Claim) -> None:
        if claim.granted.is_set():
            self._free += claim.amount
            self._held[claim.tenant] -= claim.amount
            used = claim.amount * (time.monotonic() - claim.granted_at)
            self._queue.usage.adjust(claim.tenant, used)
        else:
            self._queue.remove(claim)
            self._waiting[claim.tenant] -= 1
        self._grant()

    def _grant(self) -> None:
        while claim := next(filter(self._fits, self._queue.heads()), None):
            self._queue.serve(claim)
            self._waiting[claim.tenant] -= 1
            self._held[claim.tenant] += claim.amount
            self._free -= claim.amount
            claim.granted_at = time.monotonic()
            claim.granted.set()

    def _fits(self, claim: _Claim) -> bool:
        return self._held[claim.tenant] + claim.amount <= self._free


class FairThreadPool:
    """Tenants share these threads fairly. Work on them ends when its awaiter is cancelled."""

    def __init__(self, threads: int) -> None:
        self._threads = FairBudget(threads)
        self._executor = ThreadPoolExecutor(threads, "rorqual-frontend")

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """Run the work. Cancelling drops it, or stops it at its next checkpoint if it runs."""

        def release(_: object) -> None:
            with suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(self._threads.release, claim)

        loop, scope = asyncio.get_running_loop(), CancelScope(CPU_SECONDS)
        claim = await self._threads.acquire(tenant, 1)
        running = self._executor.submit(scope.run, work)
        running.add_done_callback(release)  # Work that was left still counts, until it has ended.
        try:
            return await asyncio.wrap_future(running)
        finally:
            scope.cancel()
            del running  # It may hold an error, whose traceback holds this frame and the body.
