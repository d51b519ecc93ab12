"""The RPC protocol: its frames, its heartbeat, and what it needs of a transport.

Many calls share one connection, and each is answered by a stream of replies. The frames of one turn
of the event loop travel as one message.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import msgspec

from rorqual.distributed.messages import RpcCall, RpcReply
from rorqual.distributed.rpc.wire import Fault, MalformedError, Wire

BULK_BYTES = 1 << 16  # A larger reply is acknowledged, so that a slow reader slows its writer.
BULK_WINDOW = 8

CALLS: Wire[RpcCall] = Wire(RpcCall)
REPLIES: Wire[RpcReply | Fault] = Wire(RpcReply | Fault)


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """How often peers hear from each other, and after how much silence one counts as lost.

    Silence is counted in the listener's own beats, so that its own stall makes nobody seem dead.
    """

    seconds: float = 0.5
    silent_beats: int = 8


HEARTBEAT = Heartbeat()


class Connection(Protocol):
    """One end of a connection, which delivers whole messages in order."""

    def send(self, message: bytes) -> None: ...

    def close(self) -> None: ...


OnMessage = Callable[[Connection, memoryview], None]
OnLoss = Callable[[Connection, Exception | None], None]


class Transport(Protocol):
    """What carries the messages: `LocalTransport` or `CurveTransport`."""

    host: str
    heartbeat: Heartbeat
    reports_lost_clients: bool  # If not, a server must tell that from their silence.

    def listen(self, on_message: OnMessage, on_loss: OnLoss) -> tuple[str, asyncio.Task[None]]:
        """Listen on a new address, until the task is cancelled."""

    def connect(self, address: str, on_message: OnMessage, on_loss: OnLoss) -> Connection:
        """Begin to connect. Messages may be sent at once."""

    def close(self) -> None: ...


class Kind(IntEnum):
    # From the client.
    CALL = 1
    CANCEL = 2
    ACK = 3  # Of one bulky reply.
    PING = 4
    # From the server.
    REPLY = 5
    END = 6
    DROPPED = 7  # The server has given the client up for dead, or is closing.
    PONG = 8


class Frame(NamedTuple):
    kind: Kind
    call: int = 0
    body: memoryview = memoryview(b"")


_DECODER = msgspec.msgpack.Decoder(list[Frame])


def unpack(data: bytes | memoryview) -> list[Frame]:
    try:
        return _DECODER.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MalformedError(str(error)) from None


class Outbox:
    """The frames that wait for the end of this turn of the event loop."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._frames: list[tuple[Kind, int, bytes]] = []

    def put(self, kind: Kind, call: int = 0, body: bytes = b"") -> None:
        if not self._frames:
            asyncio.get_running_loop().call_soon(self.flush)
        self._frames.append((kind, call, body))
        if len(body) > BULK_BYTES:  # Together, many might be more than a message may hold.
            self.flush()

    def flush(self) -> None:
        if frames := self._frames:
            self._frames = []
            self._send(msgspec.msgpack.encode(frames))
