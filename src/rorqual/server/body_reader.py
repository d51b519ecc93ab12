"""Reads a request's body, and works on it, without letting its size hurt other requests.

Bodies are sorted by size into classes, each with threads and memory of its own, so that a small one
never waits behind large ones. Within a class, tenants have fair shares.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.requests import Request

from rorqual.core.errors import RequestError
from rorqual.server.disconnects import cancel_on_disconnect
from rorqual.server.errors import HttpError
from rorqual.server.fair_pools import MAX_WAITING, FairBudget, FairThreadPool
from rorqual.server.parsing import JsonBody
from rorqual.util.host import available_memory
from rorqual.util.units import format_size

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20
MAX_BRACKETS = 2**18
MAX_COMMAS = 2**21
STALL_SECONDS = 60.0
MIN_RATE = 2**14  # Bytes a second, after the first STALL_SECONDS.
BUFFER_BYTES = 2**27  # For each class's bodies, from their reading until their prompts are ready.

_SMALL_BYTES = 2**14  # Tokenising this much takes a few milliseconds.
# The largest body of each class, and its threads. Even a small request may wait for the store.
_CLASSES = ((_SMALL_BYTES, 32), (2**20, 12), (MAX_BODY_BYTES, 3))
_URL = re.compile(rb'url" ?: ?"http')


class _SizeClass:
    def __init__(self, most_bytes: int, threads: int) -> None:
        self.most_bytes = most_bytes
        self.threads = FairThreadPool(threads)
        self.download_threads = FairThreadPool(threads)  # Such work holds up only its like.
        self.buffers = FairBudget(BUFFER_BYTES, MAX_WAITING)
        # A request keeps much of its body until it ends, in forms that take several times as much.
        self.admitted = FairBudget(max(available_memory() // 16, BUFFER_BYTES))


@dataclass(frozen=True, slots=True, repr=False)
class Body:
    """This is a body that has been read, and the threads of its class."""

    _data: JsonBody
    _tenant: str
    _threads: FairThreadPool
    _buffered: AsyncExitStack

    async def run(self, work: Callable[[JsonBody], T]) -> T:
        """Do `work` on another thread."""
        try:
            return await self._threads.run(self._tenant, partial(work, self._data))
        except RecursionError:
            raise RequestError("the request body is nested too deeply") from None

    async def stand_aside(self) -> None:
        """Let other bodies be read while this one waits. It still counts as admitted."""
        await self._buffered.aclose()


class BodyReader:
    """The reader admits every request's body. It belongs to the running event loop."""

    def __init__(self) -> None:
        self._classes = [_SizeClass(*each) for each in _CLASSES]

    @asynccontextmanager
    async def read(
        self, request: Request, prepare: Callable[[Body], Awaitable[T]]
    ) -> AsyncIterator[T]:
        """Read the body and `prepare` it, unless the client leaves.

        Its memory counts until the block ends.
        """
        async with AsyncExitStack() as admitted:
            yield await self._prepare(request, prepare, admitted)

    async def _prepare(
        self, request: Request, prepare: Callable[[Body], Awaitable[T]], admitted: AsyncExitStack
    ) -> T:
        tenant = request.scope["context"].tenant
        async with AsyncExitStack() as buffered:
            size_class, body = await self._receive(request, buffered)
            threads = size_class.download_threads if _URL.search(body) else size_class.threads
            async with cancel_on_disconnect(request.receive):
                await admitted.enter_async_context(size_class.admitted.hold(tenant, len(body)))
                return await prepare(Body(JsonBody(body), tenant, threads, buffered))

    async def _receive(
        self, request: Request, buffered: AsyncExitStack
    ) -> tuple[_SizeClass, bytes]:
        """Read the body once there is room. One of unknown length rises in class as it grows."""
        tenant, body = request.scope["context"].tenant, _PartialBody()
        length = int(request.headers.get("content-length", "0").lstrip("0") or 0)
        async with aclosing(request.stream()) as chunks:
            for size_class in self._classes:
                if max(length, body.size) > size_class.most_bytes:
                    continue
                if size_class.most_bytes > _SMALL_BYTES:  # Or its connection buffers it anyway.
                    room = size_class.buffers.hold(tenant, length or size_class.most_bytes)
                    await buffered.enter_async_context(room)
                if await body.read(chunks, size_class.most_bytes):
                    return size_class, body.take()
        message = f"the request body is larger than the limit of {format_size(MAX_BODY_BYTES)}"
        raise HttpError(413, "request_too_large", message)


class _PartialBody:
    """This is a body as far as it has been read."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._brackets = self._commas = 0

    @property
    def size(self) -> int:
        return len(self._data)

    async def read(self, chunks: AsyncIterator[bytes], most_bytes: int) -> bool:
        """Read to the end, or give False on passing so many bytes."""
        clock = asyncio.get_running_loop().time
        began = clock()
        try:
            # Or a client that stops or trickles would hold its room, and a shutdown, for ever.
            async with asyncio.timeout(STALL_SECONDS) as deadline:
                async for chunk in chunks:
                    self._add(chunk)
                    if self.size > most_bytes:
                        return False
                    deadline.reschedule(min(clock(), began + self.size / MIN_RATE) + STALL_SECONDS)
        except TimeoutError:
            message = (
                f"the request body came too slowly: the limits are a pause of {STALL_SECONDS:g} "
                f"seconds, and after so long, {format_size(MIN_RATE)} a second"
            )
            raise HttpError(408, "request_timeout", message) from None
        return True

    def take(self) -> bytes:
        data, self._data = bytes(self._data), bytearray()
        return data

    def _add(self, chunk: bytes) -> None:
        """Count values as they come: parsing millions of them would hold the GIL for seconds."""
        self._data += chunk
        self._brackets += chunk.count(b"[") + chunk.count(b"{")
        self._commas += chunk.count(b",")
        if self._brackets > MAX_BRACKETS or self._commas > MAX_COMMAS:
            message = (
                "the request body holds too many values: "
                f"the limits are {MAX_BRACKETS} opening brackets and {MAX_COMMAS} commas"
            )
            raise HttpError(413, "request_too_large", message)
