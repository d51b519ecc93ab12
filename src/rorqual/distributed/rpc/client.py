"""The RPC client. It delivers everything in order, or else breaks for good."""

import asyncio
import contextlib
import errno
import itertools
from collections.abc import AsyncGenerator

from rorqual.core.errors import EngineError, OverloadedError, RorqualError
from rorqual.distributed.messages import RpcCall, RpcReply
from rorqual.distributed.rpc import protocol
from rorqual.distributed.rpc.protocol import CALLS, REPLIES, Frame, Kind, Outbox, Transport
from rorqual.distributed.rpc.wire import Fault, MalformedError

_IDLE_SECONDS = 60  # Then an unused client closes.


class LostError(EngineError):
    """The worker is dead, frozen or cut off."""


class RpcClient:
    """One connection to a worker. It belongs to the running event loop."""

    def __init__(self, transport: Transport, address: str) -> None:
        self.broken: str | None = None  # The cause.
        self._error: type[RorqualError] = LostError
        self._calls: dict[int, asyncio.Queue[Frame]] = {}
        self._numbers = itertools.count(1)
        self._silence, self._called = 0, asyncio.Event()
        self._connection = transport.connect(address, self._receive, self._lose)
        self._outbox = Outbox(self._connection.send)
        self._beating = asyncio.create_task(self._beat(transport.heartbeat))

    async def call(self, call: RpcCall) -> AsyncGenerator[RpcReply, None]:
        """Stream the replies to a call. Closing the generator cancels it."""
        if self.broken:
            raise self._failure()
        number, ended = next(self._numbers), False
        self._outbox.put(Kind.CALL, number, CALLS.encode(call))
        inbox = self._calls[number] = asyncio.Queue()
        self._called.set()
        try:
            while (frame := await inbox.get()).kind == Kind.REPLY:
                if isinstance(reply := self._decode(frame), Fault):
                    raise reply.error()
                yield reply
                if len(frame.body) > protocol.BULK_BYTES:
                    self._outbox.put(Kind.ACK, number)
            ended = True
            if frame.kind != Kind.END:
                raise self._failure()
        finally:
            del self._calls[number]
            if not ended and not self.broken:
                self._outbox.put(Kind.CANCEL, number)

    async def finish(self, call: RpcCall) -> list[RpcReply]:
        """Wait for all the replies to a call."""
        return [reply async for reply in self.call(call)]

    def close(self, cause: str = "was disconnected") -> None:
        if self.broken:
            return
        self._outbox.flush()
        self.broken = cause
        self._beating.cancel()
        for inbox in self._calls.values():
            inbox.put_nowait(Frame(Kind.DROPPED))
        self._connection.close()

    def _failure(self) -> RorqualError:
        return self._error(f"a worker {self.broken}")

    def _decode(self, frame: Frame) -> RpcReply | Fault:
        try:
            return REPLIES.decode(frame.body)
        except MalformedError:
            self.close("sent a malformed reply")
            raise self._failure() from None

    def _receive(self, _: object, message: memoryview) -> None:
        self._silence = 0
        try:
            for frame in protocol.unpack(message):
                if frame.kind == Kind.DROPPED:  # All of them, so no call may be tried here again.
                    self.close("dropped its calls")
                elif inbox := self._calls.get(frame.call):
                    inbox.put_nowait(frame)
        except MalformedError:
            self.close("sent a malformed frame")

    def _lose(self, _: object, error: Exception | None) -> None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            self._error = OverloadedError  # We are out of descriptors: the worker is not at fault.
        self.close(f"cannot be reached: {error}" if error else "closed its connection")

    async def _beat(self, heartbeat: protocol.Heartbeat) -> None:
        """Ping while there are calls. Otherwise sleep, so that an idle rank does not wake."""
        try:
            while self._silence <= heartbeat.silent_beats:
                if not self._calls:
                    self._called.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_IDLE_SECONDS):
                            await self._called.wait()
                    if not self._called.is_set():
                        break
                await asyncio.sleep(heartbeat.seconds)
                if self._calls:
                    self._silence += 1
                    self._outbox.put(Kind.PING)
            self.close("fell silent")
        except asyncio.CancelledError:  # Its event loop may be ending.
            self.close()
            raise


class RpcClients:
    """A client for each address and event loop, made when it is first needed."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._clients: dict[tuple[asyncio.AbstractEventLoop, str], RpcClient] = {}

    def to(self, address: str) -> RpcClient:
        client = self._clients.get(key := (asyncio.get_running_loop(), address))
        if not client or client.broken:
            for known, each in self._clients.copy().items():
                if each.broken and (known[0] is key[0] or known[0].is_closed()):
                    self._clients.pop(known, None)
            client = self._clients[key] = RpcClient(self._transport, address)
        return client

    def close(self) -> None:
        """Close those of the running event loop. The others end with their worker."""
        for (loop, _), client in self._clients.copy().items():
            if loop is asyncio.get_running_loop():
                client.close()
