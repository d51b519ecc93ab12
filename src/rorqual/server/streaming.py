"""Sends an answer as it is generated, for as long as the client stays."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from urllib.parse import quote

from starlette.types import Send

from rorqual.frontend.reply import Delta
from rorqual.server.adapter import ApiAdapter
from rorqual.server.context import RequestContext
from rorqual.server.fair_pools import FairThreadPool

HEARTBEAT_SECONDS = 10.0
MISS_HEADER = b"x-rorqual-cache-miss"
UNENFORCED_HEADER = b"x-rorqual-unenforced"
_UNENFORCED_BYTES = 2048  # Proxies allow as little as 4 KiB for all of a response's headers.
_UNENFORCED_FIELDS = 32
_FIELD_BYTES = 400
_INLINE_WORK = 2048  # Tokens and log-probabilities that take a few milliseconds to write out.
_BATCH_BYTES = 2**18

_JSON = [(b"content-type", b"application/json")]
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class GenerationResponse:
    """This is the HTTP response to a generation: server-sent events, or one JSON body."""

    def __init__(
        self, adapter: ApiAdapter, context: RequestContext, send: Send, writers: FairThreadPool
    ) -> None:
        self._adapter, self._context, self._send, self._writers = adapter, context, send, writers
        self._started = False
        self._quiet = True  # Nothing was written since the last heartbeat.
        self._writing = asyncio.Lock()  # Events are numbered, so none may overtake another.

    async def stream(self) -> bytes:
        """Send the answer as it is generated, with heartbeats. Return its last bytes, unsent."""
        answer = asyncio.create_task(self._events() if self._adapter.streamed else self._whole())
        try:
            while not (await asyncio.wait([answer], timeout=HEARTBEAT_SECONDS))[0]:
                await self._beat()
            return answer.result()
        finally:
            if not answer.cancel():
                answer.exception()  # Or asyncio would log it, if the client has just left.

    async def finish(self, last: bytes) -> None:
        """End the response with the bytes that `stream` returned."""
        if not self._started:
            await self._start([*_JSON, (b"content-length", b"%d" % len(last))])
        await self._write(last, more=False)

    async def _events(self) -> bytes:
        adapter = self._adapter
        await self._start(_EVENT_STREAM)
        async with self._writing:
            if opening := adapter.opening():
                await self._write(opening)
        try:
            while deltas := await adapter.generation.read():
                async with self._writing:
                    if self._is_small(deltas):
                        await self._write(adapter.events(deltas))
                    else:
                        await self._write_large(adapter.events([delta]) for delta in deltas)
        except Exception as error:
            return adapter.closing(self._context.fail(error))
        return adapter.closing(None)

    async def _whole(self) -> bytes:
        replies = await self._adapter.generation.whole()
        pieces = self._adapter.whole(replies)
        if self._is_small(replies):
            return b"".join(pieces)
        first = await self._next_batch(pieces)
        if len(first) < _BATCH_BYTES:
            return first
        async with self._writing:
            if not self._started:
                await self._start(_JSON)
            await self._write(first)
            await self._write_large(pieces)
        return b""

    def _is_small(self, deltas: Sequence[Delta]) -> bool:
        return sum(map(self._adapter.work, deltas)) <= _INLINE_WORK

    async def _write_large(self, pieces: Iterator[bytes]) -> None:
        """Write on another thread, and no faster than the client reads."""
        while batch := await self._next_batch(pieces):
            await self._write(batch)

    async def _next_batch(self, pieces: Iterator[bytes]) -> bytes:
        return await self._writers.run(self._context.tenant, partial(_batch, pieces))

    async def _beat(self) -> None:
        """Keep the idle timers of clients and proxies from firing."""
        if not self._started:
            await self._start(_JSON)
        if self._quiet and not self._writing.locked():  # JSON may begin with blank lines.
            async with self._writing:
                await self._write(self._adapter.heartbeat() if self._adapter.streamed else b"\n")
        self._quiet = True

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        if miss := self._adapter.generation.miss():
            headers = [*headers, (MISS_HEADER, quote(str(miss), safe=" =;[]").encode())]
        if fields := self._adapter.generation.unenforced:
            headers = [*headers, (UNENFORCED_HEADER, _listing(fields))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._quiet = False
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def _listing(fields: Sequence[str]) -> bytes:
    """List as many fields as fit in a header. They hold the caller's text, so they are quoted."""
    listing = ""
    for number, field in enumerate(fields):
        half = len(field) // 2
        while len(name := quote(field, safe="[]$", errors="replace")) > _FIELD_BYTES:
            half = half * 3 // 4
            field = f"{field[:half]}...{field[-half:]}"
        if number == _UNENFORCED_FIELDS or len(f"{listing}{name}, ...") > _UNENFORCED_BYTES:
            return f"{listing}...".encode()
        listing += f"{name}, "
    return listing.removesuffix(", ").encode()


def _batch(pieces: Iterator[bytes]) -> bytes:
    """Join the next pieces until they fill a batch. A shorter batch is the last."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= _BATCH_BYTES:
            break
    return bytes(batch)
