"""Request traces that name their prefix blocks: the Mooncake and WEKA formats, as JSON lines."""

import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import msgspec

from rorqual.errors import RorqualError

MOONCAKE_BLOCK_TOKENS = 512

_OPENERS: dict[bytes, Callable[..., IO[str]]] = {b"\xfd7": lzma.open, b"\x1f\x8b": gzip.open}
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Time = Annotated[float, msgspec.Meta(ge=0)]


class TraceError(RorqualError):
    pass


class TracedRequest(NamedTuple):
    seconds: float  # Since the start of its conversation, if it has one, or else of the trace.
    input_tokens: int
    output_tokens: int
    block_tokens: int
    blocks: Sequence[int]  # Whole ones only. Each id stands for the input up to its end.
    conversation: int | None = None  # Where there is one, ids hold only within it.


class _Mooncake(msgspec.Struct):
    timestamp: _Time  # Milliseconds.
    input_length: _Count
    output_length: _Count
    hash_ids: list[int]


class _Turn(msgspec.Struct):
    t: _Time
    input: _Count = msgspec.field(name="in")
    out: _Count
    hash_ids: list[int]


class _Weka(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(gt=0)]
    requests: list[dict[str, object]]


def read_trace(path: Path) -> Iterator[TracedRequest]:
    """The requests in file order. The file may be compressed with xz or gzip."""
    number = filled = 0
    try:
        with _open(path) as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007 (errors cite it)
                if line := line.strip(" \t\r\n\ufeff"):
                    filled += 1
                    yield from _requests(line, filled)
    except msgspec.MsgspecError as error:
        raise TraceError(f"{path}, line {number}: {error}") from None
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _open(path: Path) -> IO[str]:
    with path.open("rb") as file:
        start = file.read(2)
    encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    if start in _OPENERS:
        return _OPENERS[start](path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def _requests(line: str, number: int) -> Iterator[TracedRequest]:
    fields = _lower(msgspec.json.decode(line, type=dict[str, object]))
    if "requests" not in fields:
        one, block = msgspec.convert(fields, _Mooncake, strict=False), MOONCAKE_BLOCK_TOKENS
        whole = one.hash_ids[: one.input_length // block]
        yield TracedRequest(one.timestamp / 1000, one.input_length, one.output_length, block, whole)
        return
    conversation = msgspec.convert(fields, _Weka, strict=False)
    for entry in map(_lower, conversation.requests):
        if str(entry.get("type")).lower() != "subagent":  # Those nest a conversation of their own.
            turn, block = msgspec.convert(entry, _Turn, strict=False), conversation.block_size
            whole = turn.hash_ids[: turn.input // block]
            yield TracedRequest(turn.t, turn.input, turn.out, block, whole, number)


def _lower(fields: dict[str, object]) -> dict[str, object]:
    return {name.lower(): value for name, value in fields.items()}
