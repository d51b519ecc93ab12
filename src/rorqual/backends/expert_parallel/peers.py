"""A rank's messages to and from the others, and its knowledge that the group has broken."""

import contextlib
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from queue import SimpleQueue

from rorqual.backends.expert_parallel.communicator import Communicator
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.errors import EngineError

_ROUND, _PIECE, _DIRECT = b"b", b"p", b"d"
_NUMBER = struct.Struct("<q")


class Peers:
    def __init__(self, rank: Rank, communicator: Communicator) -> None:
        self.rank = rank
        self.broken: Future[str] = Future()  # With the first cause. A group never mends.
        self.on_round: Callable[[int], None] = lambda number: None
        self.on_message: Callable[[memoryview], None] = lambda message: None  # What `send` sent.
        self._communicator = communicator
        self._sending = {other: threading.Lock() for other in rank.others}
        self._pieces: dict[int, SimpleQueue[bytes | None]] = {r: SimpleQueue() for r in rank.others}
        self._listeners = [
            threading.Thread(target=self._listen, args=[other], name="rorqual-peer", daemon=True)
            for other in rank.others
        ]
        for listener in self._listeners:
            listener.start()

    def announce_round(self, number: int) -> None:
        self._tell(self.rank.others, _ROUND + _NUMBER.pack(number))

    def send(self, other: int, message: bytes) -> None:
        self._tell([other], _DIRECT + message)

    def gather(self, piece: bytes) -> list[bytes]:
        """All-gather a piece from every rank. All make these calls in one order, one at a time."""
        self._tell(self.rank.others, _PIECE + piece)
        pieces = []
        for index in range(self.rank.world_size):
            if (found := piece if index == self.rank.index else self._pieces[index].get()) is None:
                raise self.error()
            pieces.append(found)
        return pieces

    def highest(self, number: int) -> int:
        return max(int(_NUMBER.unpack(each)[0]) for each in self.gather(_NUMBER.pack(number)))

    def fail(self, cause: str) -> None:
        """Break the group, for all its ranks."""
        with contextlib.suppress(InvalidStateError):
            self.broken.set_result(cause)
            self._communicator.sever()
            for pieces in self._pieces.values():
                pieces.put(None)

    def error(self) -> EngineError:
        return EngineError(f"the group of ranks has broken: {self.broken.result()}")

    @contextlib.contextmanager
    def failing_together(self, *harmless: type[Exception]) -> Iterator[None]:
        """Break the group if the block fails, since the other ranks would wait for it in vain.

        Errors that are `harmless` leave no exchange half done.
        """
        try:
            yield
        except harmless:
            raise
        except Exception as error:
            self.fail(str(error).partition("\n")[0] or repr(error))
            raise self.error() from error

    def close(self) -> None:
        self.fail(f"rank {self.rank.index} was closed")
        for listener in self._listeners:
            listener.join()

    def _tell(self, others: list[int], message: bytes) -> None:
        if self.broken.done():
            raise self.error()
        for other in others:
            with self._sending[other], self.failing_together():
                self._communicator.send(other, message)

    def _listen(self, other: int) -> None:
        try:
            while True:
                message = self._communicator.receive(other)
                if message.startswith(_ROUND):
                    self.on_round(*_NUMBER.unpack_from(message, 1))
                elif message.startswith(_DIRECT):
                    self.on_message(memoryview(message)[1:])
                else:
                    self._pieces[other].put(message[1:])
        except (OSError, RuntimeError, EngineError):
            self.fail(f"the connection to rank {other} was lost")
