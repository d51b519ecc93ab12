"""A semaphore for coroutines, whose places are given out in fair shares."""

import asyncio
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rorqual.core.fairness import FairQueue, Holdings, Owned

_FEW = 2


@dataclass(frozen=True, eq=False, slots=True)
class _Waiter:
    tenant: str
    call: Hashable
    granted: asyncio.Event


class FairSemaphore:
    """A semaphore that charges tenants for the time that they hold places, on one event loop.

    A place cannot be taken back, so a caller that others have crowded out gets one beyond the
    limit. Calls get a few each, up to half the limit again. Tenants get more, up to twice the
    limit, and always their first.
    """

    def __init__(self, places: int) -> None:
        self._places, self._taken = places, 0
        self._waiting, self._holdings = FairQueue[_Waiter](), Holdings()

    @asynccontextmanager
    async def place(self, owner: Owned) -> AsyncIterator[None]:
        waiter = _Waiter(owner.tenant, owner.call, asyncio.Event())
        self._waiting.add(waiter, 1e-3)  # So that tenants take turns before any time is known.
        self._grant(waiter)
        began = None
        try:
            await waiter.granted.wait()
            began = time.monotonic()
            yield
        finally:
            if waiter.granted.is_set():
                self._taken -= 1
                self._holdings.remove(waiter, 1)
                self._waiting.usage.adjust(waiter.tenant, time.monotonic() - began if began else 0)
                self._grant()
            else:
                self._waiting.remove(waiter)

    def _grant(self, *newcomer: _Waiter) -> None:
        while waiter := next(filter(self._may_enter, (*self._waiting.heads(), *newcomer)), None):
            self._waiting.serve(waiter)
            self._taken += 1
            self._holdings.add(waiter, 1)
            waiter.granted.set()

    def _may_enter(self, waiter: _Waiter) -> bool:
        if waiter.granted.is_set():
            return False
        if self._taken < self._places:
            return True
        of_tenant, of_call = self._holdings.of(waiter)
        if self._holdings.is_owed_by_others(waiter, 1):
            return self._taken < 2 * self._places or not of_tenant
        has_room = self._taken < 1.5 * self._places and of_call < _FEW
        return has_room and self._holdings.is_owed(waiter, 1)
