"""The server's side of the sandbox. It belongs to one event loop, unless a method says not."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from rorqual.core.errors import OverloadedError, RequestError
from rorqual.structured_output import protocol
from rorqual.structured_output.protocol import Result
from rorqual.util.units import format_size

_REPLIES = msgspec.msgpack.Decoder(Result)
_CAUSES: dict[int, str] = {
    signal.SIGPROF: (
        f"it takes longer than the limits of {protocol.COMPILE_SECONDS:g} seconds to compile "
        f"and {protocol.MASK_SECONDS:g} for one token"
    ),
    signal.SIGABRT: f"it needs more memory than the limit of {format_size(protocol.MEMORY_BYTES)}",
    signal.SIGSEGV: (
        "its rules or references go deeper than the limit of "
        f"{format_size(protocol.STACK_BYTES)} of stack"
    ),
}


class Sandbox(asyncio.Protocol):
    """One grammar's process. Once that has ended, every reply is an error that says why."""

    def __init__(self, lifeline: socket.socket, grew: Callable[[], None]) -> None:
        self.memory = 0  # Bytes that it has gained.
        self.timed_out = False
        self.failure: Result | None = None
        self._lifeline, self._grew = lifeline, grew
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._lock = threading.Lock()  # Guards `failure` and the next two.
        self._unsent: list[bytes] = []
        self._awaited: deque[Future[Result]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._awaited)

    def send(self, message: msgspec.Struct) -> Future[Result]:
        """Queue a message, from any thread and without waiting."""
        reply: Future[Result] = Future()
        reply.set_running_or_notify_cancel()  # It keeps its place even if nobody waits for it.
        data = protocol.frame(message)
        with self._lock:
            if self.failure:
                reply.set_result(self.failure)
                return reply
            self._awaited.append(reply)
            self._unsent.append(data)
            if len(self._unsent) == 1:  # One wake serves all the messages of a step.
                self._loop.call_soon_threadsafe(self._flush)
        return reply

    def kill(self, cause: str = "it was stopped") -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = Result(error=f"the grammar cannot be enforced: {cause}", field="grammar")
            awaited, self._awaited = self._awaited, deque()
        self._loop.remove_reader(self._lifeline)
        self._lifeline.close()
        self._transport.abort()
        self.memory = 0
        for reply in awaited:
            reply.set_result(self.failure)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        buffer, before = self._received, self.memory
        buffer += data
        while not self.failure and len(buffer) >= (
            end := protocol.HEADER_BYTES + int.from_bytes(buffer[: protocol.HEADER_BYTES])
        ):
            reply = _REPLIES.decode(buffer[protocol.HEADER_BYTES : end])
            del buffer[:end]
            self.memory = reply.memory
            self._awaited.popleft().set_result(reply)
        if self.memory > before:
            self._grew()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.failure:
            self._loop.add_reader(self._lifeline, self._learn_cause)

    def _learn_cause(self) -> None:
        number = 0
        with contextlib.suppress(OSError):
            number = int.from_bytes(self._lifeline.recv(1))
        self.timed_out = number == signal.SIGPROF
        self.kill(_CAUSES.get(number, "its process ended"))

    def _flush(self) -> None:
        with self._lock:
            unsent, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            self._transport.write(b"".join(unsent))


class ForkServerClient:
    """The process that the grammars' processes are forked from. It starts for the first."""

    def __init__(self, load: Callable[[], protocol.LoadVocabulary]) -> None:
        self._load = load
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._started: asyncio.Task[str | None] | None = None

    async def fork(self, grew: Callable[[], None]) -> Sandbox:
        """Start a process. `grew` is called whenever its memory has grown."""
        try:
            control = await self._connect()
            channel, their_channel = socket.socketpair()
            lifeline, their_lifeline = socket.socketpair()
            with their_channel, their_lifeline:
                socket.send_fds(control, [b"."], [their_channel.fileno(), their_lifeline.fileno()])
        except OSError as error:
            raise OverloadedError(f"no process could be started for a grammar: {error}") from None
        try:
            loop = asyncio.get_running_loop()
            _, sandbox = await loop.create_connection(lambda: Sandbox(lifeline, grew), sock=channel)
        except BaseException:
            lifeline.close()
            raise
        return sandbox

    def close(self) -> None:
        """End it and all its children. Any thread may call this once the loop has ended."""
        if self._control:
            self._control.close()
        if self._process:
            self._process.wait()
        self._started = self._process = self._control = None

    async def _connect(self) -> socket.socket:
        if self._started and self._started.done() and self._has_failed(self._started):
            self.close()
        self._started = self._started or asyncio.create_task(self._start())
        if complaint := await asyncio.shield(self._started):
            raise RequestError(f"grammars do not work with this tokenizer: {complaint}", "grammar")
        if not self._control:
            raise ConnectionError("the fork server has ended")
        return self._control

    def _has_failed(self, started: asyncio.Task[str | None]) -> bool:
        """Whether it did not start, or was killed since. A complaint would only be repeated."""
        if started.exception() or not self._process:
            return True
        return not started.result() and self._process.poll() is not None

    async def _start(self) -> str | None:
        """Start the fork server, and return its complaint about the vocabulary if it has one."""
        loop, load = asyncio.get_running_loop(), protocol.frame(self._load())
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # A panic quotes the caller's text.
                process_group=0,  # Ctrl-C lets running requests finish, so it must spare these.
            )
        self._control.setblocking(False)
        await loop.sock_sendall(self._control, load)
        if not (answer := await loop.sock_recv(self._control, 4096)):
            raise ConnectionError("the fork server ended as it started")
        return _REPLIES.decode(answer[protocol.HEADER_BYTES :]).error
