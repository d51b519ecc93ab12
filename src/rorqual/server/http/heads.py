"""HTTP/1.1 in which a connection holds one request, whose head is bounded in size and time.

uvicorn buffers any amount of headers and of pipelined requests, before a key is checked. It also
tells only the last of a connection's requests that the client has left.
"""

import asyncio

from rorqual.server.common.encoding import encode
from rorqual.server.common.errors import openai_error
from rorqual.server.errors import Failure
from rorqual.server.http.upgrades import PlainHttp
from rorqual.util.units import format_size

MAX_HEAD_BYTES = 2**16
HEAD_SECONDS = 75.0  # From the connection's start, or a later request's first byte.

_SLICE_BYTES = 2**14
_TOO_LARGE = Failure(
    431,
    "request_too_large",
    f"the request's line and headers are larger than the limit of {format_size(MAX_HEAD_BYTES)}",
)


class BoundedHttp(PlainHttp):
    """A request that comes before the last was answered is left for a new connection."""

    _unparsed = 0  # Bytes since the last head or piece of a body was complete.
    _pipelined = False
    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_expecting()

    def data_received(self, data: bytes) -> None:
        if self._pipelined:
            return
        if not self.cycle or self.cycle.response_complete:
            self._expect_head()
        for start in range(0, len(data), _SLICE_BYTES):
            self._unparsed += len(piece := data[start : start + _SLICE_BYTES])
            super().data_received(piece)
            if self._pipelined or self.transport.is_closing():
                return
            if self._unparsed > MAX_HEAD_BYTES:
                self._refuse()
                return

    def on_message_begin(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._pipelined, self.cycle.keep_alive = True, False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        self._stop_expecting()
        if not self._pipelined:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        if not self._pipelined:
            super().on_body(body)

    def _expect_head(self) -> None:
        if not self._head_deadline:
            self._head_deadline = self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
            self._head_deadline = None

    def _refuse(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            body = encode(openai_error(_TOO_LARGE))
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
                b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
                % (len(body), body)
            )
        self.transport.close()
