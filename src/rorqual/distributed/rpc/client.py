"""The caller's end of a connection. It delivers everything in order, or else breaks for good."""

import asyncio
import itertools
from collections.abc import AsyncGenerator

import zmq

from rorqual.core.errors import EngineError
from rorqual.distributed.messages import Call, Reply
from rorqual.distributed.rpc import frames
from rorqual.distributed.rpc.frames import CALLS, REPLIES, Frame, Kind, Outbox
from rorqual.distributed.rpc.sockets import Sockets
from rorqual.distributed.rpc.wire import Fault, MalformedError

_TROUBLE = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED
_IDLE_BEATS = 120


class LostError(EngineError):
    """The worker is dead, frozen or cut off."""


class RpcClient:
    def __init__(self, sockets: Sockets, address: str) -> None:
        self.address = address
        self.broken: str | None = None  # Why.
        self._socket = sockets.caller(address)
        self._monitor = self._socket.get_monitor_socket(_TROUBLE)
        self._outbox = Outbox(lambda data: self.broken or self._socket.send(data, copy=False))
        self._calls: dict[int, asyncio.Queue[Frame]] = {}
        self._numbers = itertools.count(1)
        self._silence = 0
        chores = (self._read(), self._beat(), self._watch())
        self._tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            self.close(f"has no usable address: {error}")

    async def call(self, call: Call) -> AsyncGenerator[Reply, None]:
        """Closing the generator cancels the call."""
        if self.broken:
            raise LostError(f"a worker {self.broken}")
        number, ended = next(self._numbers), False
        self._outbox.put(Kind.CALL, number, CALLS.encode(call))
        inbox = self._calls[number] = asyncio.Queue()
        try:
            while (frame := await inbox.get()).kind == Kind.REPLY:
                if isinstance(reply := self._decode(frame), Fault):
                    raise reply.error()
                yield reply
                if len(frame.body) > frames.BULK_BYTES:
                    self._outbox.put(Kind.TAKEN, number)
            ended = True
            if frame.kind != Kind.END:
                raise LostError(f"a worker {self.broken}")
        finally:
            del self._calls[number]
            if not ended and not self.broken:
                self._outbox.put(Kind.CANCEL, number)

    async def finish(self, call: Call) -> list[Reply]:
        return [reply async for reply in self.call(call)]

    def close(self, why: str = "was disconnected") -> None:
        if self.broken:
            return
        self._outbox.flush()
        self.broken = why
        for task in self._tasks:
            task.cancel()
        for inbox in self._calls.values():
            inbox.put_nowait(Frame(Kind.DROPPED))
        self._socket.disable_monitor()
        self._monitor.close()
        self._socket.close()

    def _decode(self, frame: Frame) -> Reply | Fault:
        try:
            return REPLIES.decode(frame.body)
        except MalformedError:
            self.close("sent a malformed reply")
            raise LostError(f"a worker {self.broken}") from None

    async def _read(self) -> None:
        try:
            while not self.broken:
                self._take((await self._socket.recv(copy=False)).buffer)
        except MalformedError:
            self.close("sent a malformed frame")

    def _take(self, data: memoryview) -> None:
        self._silence = 0
        for frame in frames.unpack(data):
            if frame.kind == Kind.DROPPED:  # For all of them, so no call may be tried here again.
                self.close("dropped its calls")
            elif inbox := self._calls.get(frame.call):
                inbox.put_nowait(frame)

    async def _beat(self) -> None:
        idle = 0
        while self._silence <= frames.SILENT_BEATS and idle < _IDLE_BEATS:
            await asyncio.sleep(frames.BEAT_SECONDS)
            idle = 0 if self._calls else idle + 1
            if self._calls:
                self._silence += 1
                self._outbox.put(Kind.PING)
        self.close("fell silent")

    async def _watch(self) -> None:
        await self._monitor.recv_multipart()
        self.close("closed its connection")


class RpcClients:
    """One for each address, made when it is needed."""

    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._links: dict[str, RpcClient] = {}

    def to(self, address: str) -> RpcClient:
        if address not in self._links or self._links[address].broken:
            self._links = {known: link for known, link in self._links.items() if not link.broken}
            self._links[address] = RpcClient(self._sockets, address)
        return self._links[address]

    def close(self) -> None:
        for link in self._links.values():
            link.close()
