"""The fork server: it indexes the vocabulary once, and forks a process for each grammar.

For each, the server passes two sockets. The process talks on the first. The second is its lifeline:
closing it kills the process, and on it comes the number of the signal that ended the process.
"""

import contextlib
import gc
import os
import selectors
import signal
import socket
import sys
from dataclasses import dataclass
from typing import NoReturn

from llguidance import LLTokenizer
from msgspec.msgpack import Decoder

from rorqual.structured_output import protocol
from rorqual.structured_output.compiler import reason
from rorqual.structured_output.process import GrammarProcess

_COSTLY_NICENESS = 10  # It then gets about a tenth of a core that the steps want.


@dataclass(frozen=True, slots=True)
class _Child:
    pid: int
    lifeline: socket.socket
    signals: socket.socket  # It carries a byte when the child proves costly, and ends with it.


class ForkServer:
    def __init__(self, control: socket.socket, tokenizer: LLTokenizer, vocab_size: int) -> None:
        self._control, self._tokenizer, self._vocab_size = control, tokenizer, vocab_size
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ)

    def run(self) -> None:
        """Serve until the server has gone."""
        while True:
            key, _ = self._selector.select()[0]  # Handling one may close the others.
            if child := key.data:
                self._kill(child) if key.fileobj is child.lifeline else self._hear(child)
            elif sockets := socket.recv_fds(self._control, 1, 2)[1]:
                self._fork(*(socket.socket(fileno=each) for each in sockets))
            else:
                return

    def _fork(self, channel: socket.socket, lifeline: socket.socket) -> None:
        signals, theirs = socket.socketpair()
        with channel, theirs:
            try:
                pid = os.fork()
            except OSError:  # Only this grammar fails, as its sockets close.
                return
            if not pid:
                self._run_child(channel, theirs, lifeline, signals)
        child = _Child(pid, lifeline, signals)
        for each in (lifeline, signals):
            self._selector.register(each, selectors.EVENT_READ, child)

    def _run_child(
        self, channel: socket.socket, signals: socket.socket, *others: socket.socket
    ) -> NoReturn:
        status = 1
        try:
            for number in (*self._selector.get_map(), *(each.fileno() for each in others)):
                os.close(number if isinstance(number, int) else number.fileno())
            channel.setblocking(True)
            signals.setblocking(False)
            signal.signal(signal.SIGVTALRM, lambda *_: None)
            signal.set_wakeup_fd(signals.fileno())  # This works even while llguidance runs.
            GrammarProcess(self._tokenizer, self._vocab_size).serve(channel)
            status = 0
        except MemoryError:
            os.abort()  # As Rust does.
        finally:
            os._exit(status)

    def _kill(self, child: _Child) -> None:
        self._selector.unregister(child.lifeline)
        os.kill(child.pid, signal.SIGKILL)

    def _hear(self, child: _Child) -> None:
        if child.signals.recv(4096):
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, child.pid, _COSTLY_NICENESS)
            return
        _, status = os.waitpid(child.pid, 0)
        with contextlib.suppress(OSError):
            child.lifeline.send(bytes([os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0]))
        for each in (child.lifeline, child.signals):
            with contextlib.suppress(KeyError):
                self._selector.unregister(each)
            each.close()


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    control.setblocking(True)  # The server may have a default timeout.
    load = protocol.receive(control, Decoder(protocol.LoadVocabulary))
    try:
        tokenizer = LLTokenizer(load.tokenizer_json, eos_token=load.end_token)
    except ValueError as error:
        control.sendall(protocol.frame(protocol.Result(error=reason(str(error)))))
        return
    server = ForkServer(control, tokenizer, load.vocab_size)
    del load
    gc.freeze()  # A collection in a child would copy all pages that it shares with us.
    control.sendall(protocol.frame(protocol.Result()))
    try:
        server.run()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # The group is this process and its children.


if __name__ == "__main__":
    main()
