"""The limits of a grammar's process, and the messages that it exchanges with the server."""

import socket
from typing import Any, Literal

import msgspec

# Time is CPU time, so that a busy machine fails no grammar.
COMPILE_SECONDS = 3.0
MEAN_MASK_SECONDS = 0.05
MASK_SECONDS = 1.0  # How far masks may be ahead of that mean.
MEMORY_BYTES = 192 << 20  # Beyond what the process has from its start.
STACK_BYTES = 8 << 20

HEADER_BYTES = 4  # The length of the message that follows.
MOST_UNENFORCED = 64  # Of the fields that a result names.

# What a caller insists on: that all of a schema is enforced, that it is a valid one, or nothing.
Demand = Literal["all", "valid", "any"]


class Origin(msgspec.Struct):
    """An origin is a part of a grammar that the caller wrote."""

    grammar: dict[str, Any]  # Empty if the reply is not held to it at all.
    owner: str  # In words.
    path: str  # In the request.
    demand: Demand = "all"
    by_parameter: bool = False  # It is a tool's schema, of which each parameter is matched alone.


class LoadVocabulary(msgspec.Struct):
    """The first message to the fork server. The `Result` says whether the vocabulary is usable."""

    tokenizer_json: str
    end_token: int | None
    vocab_size: int  # The model's, which may differ from the tokenizer's.


class Compile(msgspec.Struct):
    """The first message to a grammar's process."""

    grammar: str
    seconds: float


class Open(msgspec.Struct, tag=True):
    """Start a matcher for one reply, after its output so far."""

    matcher: int
    output: list[int]
    stop_tokens: frozenset[int]


class Advance(msgspec.Struct, tag=True):
    """Consume tokens that were sampled."""

    matcher: int
    tokens: list[int]


class Preview(msgspec.Struct, tag=True):
    """Ask for the mask after each draft, for as long as the drafts are allowed."""

    matcher: int
    drafts: list[int]


class Close(msgspec.Struct, tag=True):
    """Drop a matcher."""

    matcher: int


Command = Open | Advance | Preview | Close


class Result(msgspec.Struct, omit_defaults=True):
    """The answer to any message. Replies come in the order of their messages."""

    masks: list[bytes] = []  # An empty mask means that the grammar is complete.
    forced: list[int] = []  # The next tokens, as far as there is no choice.
    error: str | None = None  # It stands in place of the next mask.
    field: str | None = None  # The part of the request that the error is about.
    unenforced: list[str] = []  # The keywords that compiling gave up, as parts of the request.
    memory: int = 0  # Bytes that the process has gained.


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def receive(channel: socket.socket, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    """Wait for one message, and read nothing beyond it. None means that the peer has gone."""
    if not (header := _read(channel, HEADER_BYTES)):
        return None
    return decoder.decode(_read(channel, int.from_bytes(header)))


def _read(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size and (more := channel.recv(size - len(data), socket.MSG_WAITALL)):
        data += more
    return data
