"""The transport within one machine: Unix sockets, in folders that only their user may enter."""

import asyncio
import secrets
import socket
import struct
from contextlib import closing
from typing import Any, Self, cast

from rorqual.distributed.rpc.protocol import HEARTBEAT, Heartbeat, OnLoss, OnMessage

_LENGTH = struct.Struct("<Q")  # It comes before each message.
_BACKLOG = 4096


class LocalTransport:
    host = "127.0.0.1"
    reports_lost_clients = True

    def __init__(self, folder: str | None = None, heartbeat: Heartbeat = HEARTBEAT) -> None:
        """`folder` must be private. Without one, the transport can only connect."""
        self._folder, self.heartbeat = folder, heartbeat

    def listen(self, on_message: OnMessage, on_loss: OnLoss) -> tuple[str, asyncio.Task[None]]:
        async def accept() -> None:
            server = await asyncio.get_running_loop().create_unix_server(
                lambda: UnixConnection(on_message, on_loss), sock=listener, backlog=_BACKLOG
            )
            with closing(server):
                await asyncio.Future()

        assert self._folder
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(address := f"{self._folder}/{secrets.token_hex(4)}")
        listener.listen(_BACKLOG)
        (accepting := asyncio.create_task(accept())).add_done_callback(lambda _: listener.close())
        return address, accepting

    def connect(self, address: str, on_message: OnMessage, on_loss: OnLoss) -> "UnixConnection":
        return UnixConnection(on_message, on_loss).open(path=address)

    def close(self) -> None:
        pass


class UnixConnection(asyncio.Protocol):
    """Whole messages over a stream socket."""

    def __init__(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        self._on_message, self._on_loss = on_message, on_loss
        self._stream: asyncio.Transport | None = None
        self._unsent, self._unread = bytearray(), bytearray()
        self._closed = False

    def open(self, **target: Any) -> Self:
        """Begin to connect to a `path`, or to use a `sock`."""

        async def connect() -> None:
            try:
                await asyncio.get_running_loop().create_unix_connection(lambda: self, **target)
            except OSError as error:
                self._on_loss(self, error)

        self._connecting = asyncio.create_task(connect())
        return self

    def send(self, message: bytes) -> None:
        if not self._stream:
            self._unsent += _LENGTH.pack(len(message)) + message
        elif not self._stream.is_closing():
            self._stream.write(_LENGTH.pack(len(message)) + message)

    def close(self) -> None:
        self._closed = True
        if self._stream:
            self._stream.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._stream = cast(asyncio.Transport, transport)
        self._stream.write(bytes(self._unsent))
        self._unsent.clear()
        if self._closed:
            self.close()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            if len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
                return
            message = unread[_LENGTH.size : end]
            del unread[:end]
            self._on_message(self, memoryview(message))

    def connection_lost(self, error: Exception | None) -> None:
        self._on_loss(self, None)


def write_message(blocking: socket.socket, message: bytes) -> None:
    """Send a message to a `UnixConnection`, from a process that has no event loop."""
    blocking.sendall(_LENGTH.pack(len(message)) + message)


def read_message(blocking: socket.socket) -> bytes:
    """Wait for a message from a `UnixConnection`. It is empty once that has closed."""
    length = blocking.recv(_LENGTH.size, socket.MSG_WAITALL)
    return length and blocking.recv(_LENGTH.unpack(length)[0], socket.MSG_WAITALL)
