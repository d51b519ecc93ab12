"""Sending an answer as it is generated, for as long as the client stays."""

import asyncio
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rorqual.api.calls import Call
from rorqual.api.exchange import Exchange

HEARTBEAT_SECONDS = 10.0
MISS_HEADER = b"x-rorqual-cache-miss"
_INLINE_TOKENS = 256  # With their log-probabilities, these take a few milliseconds to write out.

_JSON = [(b"content-type", b"application/json")]
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Delivery(Response):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._started = False
        self._quiet = True  # Nothing was written since the last beat.
        self._writing = asyncio.Lock()  # Events are numbered, so none may overtake another.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call: Call = scope["call"]
        self._send = send
        # A refusal is raised here, while the status is still open.
        async with self._exchange.generation as call.generation:
            answer = asyncio.create_task(
                self._stream(call) if self._exchange.streamed else self._whole()
            )
            # The body has been read, so the only message still to come is the disconnection.
            gone = asyncio.ensure_future(receive())
            try:
                while not (answer.done() or gone.done()):
                    done, _ = await asyncio.wait(
                        (answer, gone), timeout=HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED"
                    )
                    if not done:
                        await self._beat()
                if not answer.done():
                    raise ClientDisconnect
                last = answer.result()
            finally:
                answer.cancel()
                gone.cancel()
        if not self._started:
            await self._start([*_JSON, (b"content-length", b"%d" % len(last))])
        await self._write(last, more=False)

    async def _stream(self, call: Call) -> bytes:
        exchange = self._exchange
        await self._start(_EVENT_STREAM)
        if opening := exchange.opening():
            await self._write(opening)
        try:
            while deltas := await exchange.generation.read():
                await self._write(exchange.events(deltas))
        except Exception as error:
            return exchange.closing(call.fail(error))
        return exchange.closing(None)

    async def _whole(self) -> bytes:
        replies = await self._exchange.generation.whole()
        if sum(len(reply.tokens) + len(reply.prompt_scores) for reply in replies) > _INLINE_TOKENS:
            return await asyncio.to_thread(self._exchange.whole, replies)
        return self._exchange.whole(replies)

    async def _beat(self) -> None:
        """Keep the idle timers of clients and proxies from firing."""
        if not self._started:
            await self._start(_JSON)
        if self._quiet and not self._writing.locked():  # JSON may begin with blank lines.
            await self._write(self._exchange.heartbeat() if self._exchange.streamed else b"\n")
        self._quiet = True

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        if miss := self._exchange.generation.miss():
            headers = [*headers, (MISS_HEADER, quote(str(miss), safe=" =;[]").encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._quiet = False
        async with self._writing:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
