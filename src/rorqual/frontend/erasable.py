"""Ends a tenant's running requests when it is purged, wherever they have got to."""

import asyncio
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from rorqual.core.errors import ErasedError
from rorqual.core.events import Event
from rorqual.core.request import Request
from rorqual.core.service import Service, ServiceInfo, ServiceStats
from rorqual.store.erasure import Erasures, Permit

_PAUSE_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class ErasableService:
    """This is a `Service` as one generation sees it, under that generation's permit."""

    service: Service
    erasures: Erasures
    permit: Permit

    @property
    def info(self) -> ServiceInfo:
        return self.service.info

    def stats(self) -> ServiceStats:
        return self.service.stats()

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        loop, tenant = asyncio.get_running_loop(), request.scope.tenant
        stack = AsyncExitStack()
        waiting: asyncio.Timeout | None = None
        closing: asyncio.Task[None] | None = None

        def interrupt() -> None:
            nonlocal closing
            if waiting:
                waiting.reschedule(0)
            else:  # The reader is busy elsewhere, and the erasure must not wait for it.
                closing = loop.create_task(stack.aclose())

        def must_wait() -> bool:
            return self.erasures.must_wait(tenant) and not (waiting and waiting.expired())

        async with stack:
            stack.enter_context(self.permit.hold(partial(loop.call_soon_threadsafe, interrupt)))
            events = await stack.enter_async_context(aclosing(self.service.generate(request)))
            while self.permit.valid:
                try:
                    async with asyncio.timeout(None) as waiting:
                        event = await _pausing(anext(events), must_wait)
                except StopAsyncIteration:
                    return
                except TimeoutError:
                    self.permit.check()
                    raise
                finally:
                    waiting = None
                yield event
            if closing:
                await closing
        raise ErasedError


@types.coroutine
def _pausing(work: Awaitable[Event], must_wait: Callable[[], bool]) -> Generator[Any, None, Event]:
    """Await the work, but hold it back whenever it would resume while `must_wait` says so.

    A gateway that was suspended would otherwise hand its old requests to workers that were purged.
    """
    steps = work.__await__()
    try:
        awaited = next(steps)
        while True:
            try:
                yield awaited
                while must_wait():
                    yield from asyncio.sleep(_PAUSE_SECONDS).__await__()
            except BaseException as error:
                awaited = steps.throw(error)
            else:
                awaited = next(steps)
    except StopIteration as end:
        event: Event = end.value
        return event
