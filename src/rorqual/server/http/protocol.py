"""These subclasses of uvicorn's HTTP/1.1 protocol bound what a connection can cost."""

import asyncio
import sys

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rorqual.server.common.encoding import encode
from rorqual.server.errors import Failure, openai_error
from rorqual.util.units import format_size

MAX_HEAD_BYTES = 2**16
HEAD_SECONDS = 75.0  # From the connection's start, or a later request's first byte.
STALL_SECONDS = 300.0

_SLICE_BYTES = 2**14
_TOO_LARGE = Failure(
    431,
    "request_too_large",
    f"the request's line and headers are larger than the limit of {format_size(MAX_HEAD_BYTES)}",
)


class PlainHttp(HttpToolsProtocol):
    """This protocol declines offers to upgrade.

    Java's HTTP client offers HTTP/2 with every request. httptools then stops at the headers, and
    uvicorn serves the request without its body. So we parse it again, without the offer.
    """

    _received = b""

    def data_received(self, data: bytes) -> None:
        self._received = data
        super().data_received(data)
        self._received = b""

    def on_headers_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn calls this while it handles the parser's exception."""
        stop = sys.exception()
        if isinstance(stop, httptools.HttpParserUpgrade) and self._offers_upgrade():
            version = self.parser.get_http_version().encode()
            head = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            head += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.data_received(b"\r\n".join([*head, b"", self._received[stop.args[0] :]]))

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"


class BoundedHttp(PlainHttp):
    """In this protocol a connection holds one request, whose head is bounded in size and time.

    uvicorn buffers any amount of headers and of pipelined requests, before a key is checked. It
    also tells only the last of a connection's requests that the client has left. So a request that
    comes before the last was answered is left for a new connection.
    """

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


class StallGuardedHttp(BoundedHttp):
    """This protocol drops a client that has stopped reading.

    That client would otherwise keep its reply in memory, and one of its key's slots, for ever.
    """

    _check: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_later()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_checking()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_checking()

    def _check_later(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._check = self.loop.call_later(STALL_SECONDS, self._drop_unless_below, unsent)

    def _drop_unless_below(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._check_later()
        else:
            self.transport.abort()

    def _stop_checking(self) -> None:
        if self._check:
            self._check.cancel()
