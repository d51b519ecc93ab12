"""The callee's end: it answers the calls of any number of peers."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from rorqual.core.errors import EngineError, RorqualError
from rorqual.distributed.messages import Call, Reply
from rorqual.distributed.rpc import frames
from rorqual.distributed.rpc.frames import CALLS, REPLIES, Frame, Kind, Outbox
from rorqual.distributed.rpc.sockets import Sockets
from rorqual.distributed.rpc.wire import Fault, MalformedError

log = logging.getLogger(__name__)

Answer = Callable[[bytes, Call], AsyncGenerator[Reply, None]]  # The bytes name the peer.

_QUIET_SECONDS = 60  # Between log lines about malformed frames.


@dataclass(frozen=True, slots=True)
class _Running:
    task: asyncio.Task[None]
    window: asyncio.Semaphore


@dataclass(slots=True)
class _Peer:
    name: bytes
    outbox: Outbox
    calls: dict[int, _Running] = field(default_factory=dict)
    silence: int = 0


class RpcServer:
    """The calls of a peer that falls silent are cancelled, so nothing is held for the dead."""

    def __init__(self, sockets: Sockets, host: str, answer: Answer) -> None:
        self._socket, self.address = sockets.listen(host)
        self.malformed = 0
        self._answer = answer
        self._peers: dict[bytes, _Peer] = {}
        self._quiet_until = 0.0
        self._tasks = [asyncio.create_task(chore) for chore in (self._read(), self._beat())]

    async def close(self) -> None:
        calls = [call.task for peer in self._peers.values() for call in peer.calls.values()]
        for peer in list(self._peers.values()):
            self._drop(peer)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks + calls)
        self._socket.close(linger=200)

    async def _read(self) -> None:
        while True:
            name, *parts = await self._socket.recv_multipart(copy=False)
            peer = self._peers.get(name.bytes) or self._meet(name.bytes)
            peer.silence = 0
            try:
                if len(parts) != 1:
                    raise MalformedError(f"it has {len(parts)} parts")
                for frame in frames.unpack(parts[0].buffer):
                    self._take(peer, frame)
            except MalformedError as error:
                self._complain(error)

    def _meet(self, name: bytes) -> _Peer:
        def send(data: bytes) -> None:
            if not self._socket.closed:
                self._socket.send_multipart([name, data], copy=False)

        return self._peers.setdefault(name, _Peer(name, Outbox(send)))

    def _take(self, peer: _Peer, frame: Frame) -> None:
        running = peer.calls.get(frame.call)
        if frame.kind == Kind.PING:
            peer.outbox.put(Kind.PONG)
        elif frame.kind == Kind.CALL and not running:
            window = asyncio.Semaphore(frames.BULK_WINDOW)
            task = asyncio.create_task(self._run(peer, frame, window))
            peer.calls[frame.call] = _Running(task, window)
            task.add_done_callback(lambda _: peer.calls.pop(frame.call))
        elif frame.kind == Kind.CANCEL and running:
            running.task.cancel()
        elif frame.kind == Kind.TAKEN and running:
            running.window.release()

    async def _run(self, peer: _Peer, frame: Frame, window: asyncio.Semaphore) -> None:
        try:
            async with aclosing(self._answer(peer.name, CALLS.decode(frame.body))) as replies:
                async for reply in replies:
                    if len(body := REPLIES.encode(reply)) > frames.BULK_BYTES:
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

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(frames.BEAT_SECONDS)
            for peer in list(self._peers.values()):
                peer.silence += 1
                if peer.silence > frames.SILENT_BEATS:
                    self._drop(peer)

    def _drop(self, peer: _Peer) -> None:
        del self._peers[peer.name]
        for number, running in peer.calls.items():
            running.task.cancel()
            peer.outbox.put(Kind.DROPPED, number)  # In case it was only frozen.
        peer.outbox.flush()
