"""The transport between machines: ZeroMQ with CURVE, which only holders of the secret can use."""

import asyncio
import logging
from typing import NamedTuple

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils import z85

from rorqual.distributed.rpc.protocol import HEARTBEAT, Heartbeat, OnLoss, OnMessage
from rorqual.distributed.secret import Secret

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1 << 30
_TROUBLE = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED


class CurveTransport:
    """Encrypted and authenticated TCP. It belongs to the running event loop."""

    reports_lost_clients = False

    def __init__(
        self, secret: Secret, host: str = "127.0.0.1", heartbeat: Heartbeat = HEARTBEAT
    ) -> None:
        """It listens on free ports of `host`."""
        self.host, self.heartbeat = host, heartbeat
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.set(zmq.MAX_SOCKETS, min(self._context.get(zmq.SOCKET_LIMIT), 1 << 14))
        self._server_keys, self._client_keys = (_pair(secret.key(s)) for s in ("callee", "caller"))
        self._authenticator: AsyncioAuthenticator | None = None

    def listen(self, on_message: OnMessage, on_loss: OnLoss) -> tuple[str, asyncio.Task[None]]:
        async def read() -> None:
            while True:
                name, *parts = await socket.recv_multipart(copy=False)
                # A message has one part. Any other is passed on empty, and so counts as malformed.
                message = parts[0].buffer if len(parts) == 1 else memoryview(b"")
                on_message(_ToClient(socket, name.bytes), message)

        if not self._authenticator:
            self._authenticator = AsyncioAuthenticator(self._context, log=log)
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=self)
        socket = self._socket(zmq.ROUTER, self._server_keys, self.host)
        socket.curve_server = True
        url = f"tcp://[{self.host}]" if ":" in self.host else f"tcp://{self.host}"
        address = f"{url}:{socket.bind_to_random_port(url)}"
        (reading := asyncio.create_task(read())).add_done_callback(lambda _: socket.close(200))
        return address, reading

    def connect(self, address: str, on_message: OnMessage, on_loss: OnLoss) -> "_ToServer":
        socket = self._socket(zmq.DEALER, self._client_keys, address.rpartition(":")[0][4:])
        socket.curve_serverkey = self._server_keys[0]
        socket.reconnect_ivl = 60_000  # Messages may be lost between connections, so use only one.
        return _ToServer(socket, address, on_message, on_loss)

    def callback(self, domain: str, key: bytes) -> bool:
        """Tell the authenticator whether a client with this public key may connect."""
        return key == self._client_keys[0]

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()

    def _socket(self, kind: int, keys: tuple[bytes, bytes], host: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.curve_publickey, socket.curve_secretkey = keys
        socket.hwm = 0  # At the mark, ZeroMQ would drop messages. Bulk has its own window.
        socket.maxmsgsize = _LONGEST_MESSAGE
        socket.ipv6 = ":" in host
        return socket


class _ToServer:
    def __init__(
        self, socket: zmq.asyncio.Socket, address: str, on_message: OnMessage, on_loss: OnLoss
    ) -> None:
        async def read() -> None:
            while not socket.closed:
                on_message(self, (await socket.recv(copy=False)).buffer)

        async def watch() -> None:
            await self._monitor.recv_multipart()
            on_loss(self, None)

        self._socket, self._monitor = socket, socket.get_monitor_socket(_TROUBLE)
        self._tasks = [asyncio.create_task(read()), asyncio.create_task(watch())]
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            asyncio.get_running_loop().call_soon(on_loss, self, error)
            self.close()

    def send(self, message: bytes) -> None:
        if not self._socket.closed:
            self._socket.send(message, copy=False)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()


class _ToClient(NamedTuple):
    socket: zmq.asyncio.Socket  # All clients share it.
    name: bytes

    def send(self, message: bytes) -> None:
        if not self.socket.closed:
            self.socket.send_multipart([self.name, message], copy=False)

    def close(self) -> None:
        pass


def _pair(key: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(key)
    return zmq.curve_public(private), private
