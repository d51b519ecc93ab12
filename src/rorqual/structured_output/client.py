"""The server's side of the sandbox. It belongs to one event loop, unless a method says not."""

import asyncio
import contextlib
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from rorqual.core.errors import OverloadedError, RequestError
from rorqual.structured_output import protocol
from rorqual.structured_output.protocol import Result
from rorqual.util.units import format_size

_RESULTS = msgspec.msgpack.Decoder(Result)
_READ_BYTES = 1 << 16
_CAUSES: dict[int, str] = {
    signal.SIGPROF: (
        f"it takes longer than the limits of {protocol.COMPILE_SECONDS:g} seconds to compile "
        f"and {protocol.MEAN_MASK_SECONDS * 1000:g} ms a token, on average"
    ),
    signal.SIGABRT: f"it needs more memory than the limit of {format_size(protocol.MEMORY_BYTES)}",
    signal.SIGSEGV: (
        "its rules or references go deeper than the limit of "
        f"{format_size(protocol.STACK_BYTES)} of stack"
    ),
}


class Sandbox:
    """One grammar's process. Once that has ended, every result is an error that says why.

    Any thread may call `send`, `wait` and `watch`. The engine's thread writes and reads the socket
    itself, since a detour through the event loop would cost more than an ordinary mask does.
    """

    def __init__(
        self, channel: socket.socket, lifeline: socket.socket, grew: Callable[[], None]
    ) -> None:
        self.memory = 0  # Bytes that it has gained.
        self.timed_out = False
        self.unenforced: tuple[str, ...] = ()  # As compiling found.
        self.failure: Result | None = None
        self._channel, self._lifeline, self._grew = channel, lifeline, grew
        self._loop = asyncio.get_running_loop()
        self._reading = threading.Lock()  # Guards reading, and the next three.
        self._received = bytearray()
        self._readable = select.poll()
        self._at_end = False
        self._writing = threading.Lock()  # Guards writing, `failure` and the next two.
        self._unsent = bytearray()
        self._awaited: deque[Future[Result]] = deque()
        self._watched: list[Future[Result]] = []
        channel.setblocking(False)
        self._readable.register(channel, select.POLLIN)
        lifeline.setblocking(False)
        self._loop.add_reader(lifeline, self._learn_end)

    @property
    def busy(self) -> bool:
        return bool(self._awaited)

    def send(self, message: msgspec.Struct) -> Future[Result]:
        """Send a message without waiting. Its result comes once it is waited for or watched."""
        result: Future[Result] = Future()
        result.set_running_or_notify_cancel()  # It keeps its place even if nobody waits for it.
        with self._writing:
            if self.failure:
                result.set_result(self.failure)
                return result
            self._awaited.append(result)
            self._unsent += protocol.frame(message)
            if not self._write():
                self._loop.call_soon_threadsafe(self._write_later)
        return result

    def wait(self, result: Future[Result], deadline: float) -> Result | None:
        """Wait for a result until a time on the monotonic clock."""
        while not (result.done() or self._at_end):
            with self._reading:
                if result.done() or self._at_end:
                    break
                if not self._readable.poll(max(deadline - time.monotonic(), 0) * 1000):
                    return None
                self._read()
        try:
            return result.result(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            return None

    def watch(self, result: Future[Result]) -> Future[Result]:
        """Have the event loop read until this result has come."""
        if not result.done():
            self._loop.call_soon_threadsafe(self._begin_watch, result)
        return result

    async def ask(self, message: msgspec.Struct) -> Result:
        return await asyncio.wrap_future(self.watch(self.send(message)))

    def kill(self, cause: str = "it was stopped") -> None:
        if self.failure:
            return
        self._loop.remove_reader(self._lifeline)
        self._loop.remove_reader(self._channel)
        self._loop.remove_writer(self._channel)
        _hang_up(self._lifeline)
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # This ends another thread's wait.
        with self._reading, self._writing:
            self.failure = Result(error=f"the grammar cannot be enforced: {cause}", field="grammar")
            self.memory, self._at_end = 0, True
            self._channel.close()
        while self._awaited:
            self._awaited.popleft().set_result(self.failure)

    def _write(self) -> bool:
        """Write what the socket takes, and say whether nothing is left."""
        try:
            del self._unsent[: self._channel.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The lifeline will say why.
            self._unsent.clear()
        return not self._unsent

    def _write_later(self) -> None:
        with self._writing:
            if not self.failure and self._write():
                self._loop.remove_writer(self._channel)
            elif not self.failure:
                self._loop.add_writer(self._channel, self._write_later)

    def _read(self) -> None:
        buffer, before = self._received, self.memory
        try:
            buffer += (data := self._channel.recv(_READ_BYTES))
            self._at_end = not data
        except BlockingIOError:
            return
        except OSError:
            self._at_end = True
        header = protocol.HEADER_BYTES
        while len(buffer) >= (end := header + int.from_bytes(buffer[:header])):
            result = _RESULTS.decode(buffer[header:end])
            del buffer[:end]
            self.memory = result.memory
            self._awaited.popleft().set_result(result)
        if self.memory > before:
            self._loop.call_soon_threadsafe(self._grew)

    def _begin_watch(self, result: Future[Result]) -> None:
        if not self._at_end:
            self._watched.append(result)
            self._loop.add_reader(self._channel, self._read_watched)

    def _read_watched(self) -> None:
        with self._reading:
            self._read()
        self._watched = [result for result in self._watched if not result.done()]
        if self._at_end or not self._watched:
            self._loop.remove_reader(self._channel)

    def _learn_end(self) -> None:
        number = 0
        with contextlib.suppress(OSError):
            number = int.from_bytes(self._lifeline.recv(1))
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RD)
        with self._reading:
            while not self._at_end:  # Its last results may be why it ended.
                self._read()
        self.timed_out = number == signal.SIGPROF
        self.kill(_CAUSES.get(number, "its process ended"))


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
        return Sandbox(channel, lifeline, grew)

    def close(self) -> None:
        """End it and all its children. Any thread may call this once the loop has ended."""
        if self._control:
            _hang_up(self._control)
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
        return _RESULTS.decode(answer[protocol.HEADER_BYTES :]).error


def _hang_up(end: socket.socket) -> None:
    """Close a socket so that its peer notices, even if a forked child of ours has it too."""
    with end, contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
