"""Many calls share one connection. What they say in one turn of the event loop goes as one."""

import asyncio
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import msgspec

from rorqual.distributed.messages import Call, Reply
from rorqual.distributed.rpc.wire import Fault, MalformedError, Wire

BEAT_SECONDS = 0.5
# Silence is counted in the listener's own beats, so that its own stall makes nobody seem dead.
SILENT_BEATS = 8
BULK_BYTES = 1 << 16  # A larger reply is acknowledged, so that a slow reader slows its writer.
BULK_WINDOW = 8

CALLS: Wire[Call] = Wire(Call)
REPLIES: Wire[Reply | Fault] = Wire(Reply | Fault)


class Kind(IntEnum):
    # From the caller.
    CALL = 1
    CANCEL = 2
    TAKEN = 3  # One bulky reply.
    PING = 4
    # To the caller.
    REPLY = 5
    END = 6
    DROPPED = 7  # The callee gave the caller up for dead, or is closing.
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
