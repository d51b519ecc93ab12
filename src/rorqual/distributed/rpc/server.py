"""The RPC server, which answers the calls of any number of clients."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import aclosing
from dataclasses import dataclass, field

from rorqual.core.errors import EngineError, RorqualError
from rorqual.distributed.messages import RpcCall, RpcReply
from rorqual.distributed.rpc import protocol
from rorqual.distributed.rpc.protocol import CALLS, REPLIES, Connection, Frame, Kind, Outbox
from rorqual.distributed.rpc.wire import Fault, MalformedError

log = logging.getLogger(__name__)

Replies = AsyncGenerator[RpcReply, None]

_QUIET_SECONDS = 60  # Between log lines about malformed frames.


@dataclass(frozen=True, slots=True)
class _Running:
    task: asyncio.Task[None]
    window: asyncio.Semaphore


@dataclass(eq=False, slots=True)
class _Peer:
    outbox: Outbox
    calls: dict[int, _Running] = field(default_factory=dict)
    silence: int = 0


class RpcServer:
    """Runs each call as a task, and cancels those of a client that is lost."""

    def __init__(
        self, transport: protocol.Transport, answer: Callable[[Hashable, RpcCall], Replies]
    ) -> None:
        """The first argument of `answer` tells the clients apart."""
        self.malformed = 0
        self._answer = answer
        self._peers: dict[Connection, _Peer] = {}
        self._quiet_until = 0.0
        self._closed = False
        self.address, listening = transport.listen(self._receive, lambda lost, _: self._drop(lost))
        self._tasks = [listening]
        if not transport.reports_lost_clients:
            self._tasks.append(asyncio.create_task(self._drop_silent(transport.heartbeat)))

    async def close(self) -> None:
        self._closed = True
        calls = [call.task for peer in self._peers.values() for call in peer.calls.values()]
        for connection in list(self._peers):
            self._drop(connection)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *calls, return_exceptions=True)

    def _receive(self, connection: Connection, message: memoryview) -> None:
        if self._closed:
            connection.close()
            return
        if not (peer := self._peers.get(connection)):
            peer = self._peers[connection] = _Peer(Outbox(connection.send))
        peer.silence = 0
        try:
            for frame in protocol.unpack(message):
                self._take(peer, frame)
        except MalformedError as error:
            self._complain(error)

    def _take(self, peer: _Peer, frame: Frame) -> None:
        running = peer.calls.get(frame.call)
        if frame.kind == Kind.PING:
            peer.outbox.put(Kind.PONG)
        elif frame.kind == Kind.CALL and not running:
            window = asyncio.Semaphore(protocol.BULK_WINDOW)
            task = asyncio.create_task(self._run(peer, frame, window))
            peer.calls[frame.call] = _Running(task, window)
            task.add_done_callback(lambda _: peer.calls.pop(frame.call))
        elif frame.kind == Kind.CANCEL and running:
            running.task.cancel()
        elif frame.kind == Kind.ACK and running:
            running.window.release()

    async def _run(self, peer: _Peer, frame: Frame, window: asyncio.Semaphore) -> None:
        try:
            async with aclosing(self._answer(peer, CALLS.decode(frame.body))) as replies:
                async for reply in replies:
                    if len(body := REPLIES.encode(reply)) > protocol.BULK_BYTES:
                        await window.acquire()
                    peer.outbox.put(Kind.REPLY, frame.call, body)
        except Exception as error:
            peer.outbox.put(Kind.REPLY, frame.call, REPLIES.encode(self._fault(error)))
        peer.outbox.put(Kind.END, frame.call)

    def _fault(self, error: Exception) -> Fault:
        if isinstance(error, RorqualError):
            return Fault.of(error)
        if isinstance(error, MalformedError):
            self._complain(error)
            return Fault.of(EngineError("a worker could not read the call"))
        log.error("a call met a bug", exc_info=error)
        return Fault.of(EngineError("a worker failed; its log has the details"))

    def _complain(self, error: MalformedError) -> None:
        self.malformed += 1
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            log.warning("a malformed frame was dropped: %r", str(error))

    async def _drop_silent(self, heartbeat: protocol.Heartbeat) -> None:
        while True:
            await asyncio.sleep(heartbeat.seconds)
            for connection, peer in list(self._peers.items()):
                peer.silence += 1
                if peer.silence > heartbeat.silent_beats:
                    self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        if peer := self._peers.pop(connection, None):
            for number, running in peer.calls.items():
                running.task.cancel()
                peer.outbox.put(Kind.DROPPED, number)  # In case it was only frozen.
            peer.outbox.flush()
        connection.close()
