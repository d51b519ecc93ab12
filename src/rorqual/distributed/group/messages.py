"""What the front end and its ranks say to each other, over Unix sockets in a private folder.

Each call has a connection of its own. So to close it cancels the call, a slow reader slows only
its own writer, and a rank's death ends all its calls at once.
"""

import asyncio
import struct
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Self

from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.errors import EngineError, OverloadedError
from rorqual.core.events import Event
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Request
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.distributed.rpc.wire import Fault, Wire
from rorqual.engine.connector.peer import KvChunk, PullRequest
from rorqual.engine.grammar import GrammarVocabulary

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Recipe:
    """What is alike for all ranks. The threads and memory in `options` are the whole group's."""

    model: str
    options: EngineOptions
    store: StoreOptions
    tokenizer: str  # As JSON, for grammars.
    end_token: int | None

    @classmethod
    def of(
        cls, model: str, options: EngineOptions, store: StoreOptions, vocabulary: GrammarVocabulary
    ) -> Self:
        return cls(model, options, store, vocabulary.read(), vocabulary.end_token)


@dataclass(frozen=True, slots=True)
class Open:
    """The first message to a new process, which answers with `ServiceInfo` or a fault."""

    recipe: Recipe  # With this rank's share of threads and memory.
    rank: Rank
    cpus: tuple[int, ...]
    address: str


@dataclass(frozen=True, slots=True)
class Generate:
    request: Request
    source: str | None = None  # Another rank, which has more of its KV in memory.


@dataclass(frozen=True, slots=True)
class Export:
    request: Request
    wanted: PullRequest


@dataclass(frozen=True, slots=True)
class AskStats:
    pass


@dataclass(frozen=True, slots=True)
class End:
    pass


Call = Generate | Export | AskStats
Reply = Event | KvChunk | ServiceStats
Message = Open | ServiceInfo | Call | Reply | Fault | End

_WIRE: Wire[Message] = Wire(Message)


class LostError(EngineError):
    """The other process has died, or its group has broken."""


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, message: Message) -> None:
        body = _WIRE.encode(message)
        if self._writer.is_closing():
            raise LostError("a rank is gone")
        try:
            self._writer.write(_LENGTH.pack(len(body)) + body)
            await self._writer.drain()
        except OSError:
            raise LostError("a rank is gone") from None

    async def receive(self) -> Message:
        """A fault is raised."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            message = _WIRE.decode(await self._reader.readexactly(length))
        except (OSError, EOFError):
            raise LostError("a rank is gone") from None
        if isinstance(message, Fault):
            raise message.error()
        return message

    async def hung_up(self) -> None:
        """For an end that expects no more messages."""
        try:
            await self._reader.read()
        except OSError:
            return

    def hang_up(self) -> None:
        """Close it, even if a forked child holds the socket too."""
        with suppress(OSError):
            self._writer.write_eof()
        self.close()

    def close(self) -> None:
        self._writer.close()


async def call(address: str, question: Call) -> AsyncGenerator[Message, None]:
    try:
        line = Line(*await asyncio.open_unix_connection(address))
    except (ConnectionError, FileNotFoundError):
        raise LostError("a rank is gone") from None
    except OSError as error:  # Such as too many open files.
        raise OverloadedError(f"a rank cannot be called now: {error}") from None
    with closing(line):
        await line.send(question)
        while not isinstance(reply := await line.receive(), End):
            yield reply
