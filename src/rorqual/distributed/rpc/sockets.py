"""Sockets that only holders of the fleet's secret can talk to."""

import logging

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils import z85

from rorqual.distributed.secret import Secret

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1 << 30


class Sockets:
    """It belongs to the running event loop."""

    def __init__(self, secret: Secret) -> None:
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.set(zmq.MAX_SOCKETS, min(self._context.get(zmq.SOCKET_LIMIT), 1 << 14))
        self._callee, self._caller = (_pair(secret.key(side)) for side in ("callee", "caller"))
        self._guard: AsyncioAuthenticator | None = None

    def listen(self, host: str) -> tuple[zmq.asyncio.Socket, str]:
        """On a free port. Gives the address too."""
        if not self._guard:
            self._guard = AsyncioAuthenticator(self._context, log=log)
            self._guard.start()
            self._guard.configure_curve_callback(credentials_provider=self)
        socket = self._socket(zmq.ROUTER, self._callee, host)
        socket.curve_server = True
        endpoint = f"tcp://[{host}]" if ":" in host else f"tcp://{host}"
        return socket, f"{endpoint}:{socket.bind_to_random_port(endpoint)}"

    def caller(self, address: str) -> zmq.asyncio.Socket:
        """Not yet connected."""
        socket = self._socket(zmq.DEALER, self._caller, address.rpartition(":")[0][4:])
        socket.curve_serverkey = self._callee[0]
        socket.reconnect_ivl = 60_000  # Messages may be lost between connections: a link has one.
        return socket

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator asks whether a caller's public key may in."""
        return key == self._caller[0]

    def close(self) -> None:
        if self._guard:
            self._guard.stop()
        self._context.destroy()

    def _socket(self, kind: int, pair: tuple[bytes, bytes], host: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.curve_publickey, socket.curve_secretkey = pair
        socket.hwm = 0  # At the mark, ZeroMQ would drop messages. Bulk has its own window.
        socket.maxmsgsize = _LONGEST_MESSAGE
        socket.ipv6 = ":" in host
        return socket


def _pair(key: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(key)
    return zmq.curve_public(private), private
