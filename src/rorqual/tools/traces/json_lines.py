"""Reads the traces that name their prefix blocks: Mooncake's, WEKA's and `--trace-log`'s."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from rorqual.tools.traces.request import MOST_TOKENS, LineError, TracedRequest

MOONCAKE_BLOCK_TOKENS = 512

_Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)]
_Block = Annotated[int, msgspec.Meta(gt=0, le=MOST_TOKENS)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e14)]


class TraceLine(msgspec.Struct):
    """This is a line of Mooncake's format. `serve --trace-log` adds the last two fields."""

    timestamp: _Time  # Milliseconds.
    input_length: _Count
    output_length: _Count
    hash_ids: list[int]
    block_size: _Block = MOONCAKE_BLOCK_TOKENS
    reply_ids: tuple[int, ...] = ()


class _Turn(msgspec.Struct):
    t: _Time
    input: _Count = msgspec.field(name="in")
    out: _Count
    hash_ids: list[int]


class _Weka(msgspec.Struct):
    block_size: _Block
    requests: list[dict[str, object]]


def read_json_lines(lines: Iterable[tuple[int, str]]) -> Iterator[TracedRequest]:
    for filled, (number, line) in enumerate(lines, 1):
        try:
            fields = _lower(msgspec.json.decode(line, type=dict[str, object]))
            if "requests" in fields:
                yield from _turns(msgspec.convert(fields, _Weka, strict=False), filled)
            else:
                request = _request(msgspec.convert(fields, TraceLine, strict=False))
                if filled == 1 and 1e9 < request.seconds * 1000 < 4e9:
                    raise LineError(number, "timestamp looks like Unix seconds; give milliseconds")
                yield request
        except msgspec.ValidationError as error:
            raise LineError(number, error) from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise LineError(number, f"{error}; a trace has one JSON object on each line") from None


def _request(line: TraceLine) -> TracedRequest:
    block, wanted = line.block_size, line.input_length // line.block_size
    whole = line.hash_ids[:wanted]
    completed = (line.input_length + line.output_length) // block - wanted
    reply = line.reply_ids[:completed] if len(whole) == wanted else ()
    return TracedRequest(
        line.timestamp / 1000, line.input_length, line.output_length, block, whole, None, reply
    )


def _turns(conversation: _Weka, number: int) -> Iterator[TracedRequest]:
    for entry in map(_lower, conversation.requests):
        if str(entry.get("type")).strip().lower() != "subagent":  # Those nest a conversation.
            turn, block = msgspec.convert(entry, _Turn, strict=False), conversation.block_size
            whole = turn.hash_ids[: turn.input // block]
            yield TracedRequest(turn.t, turn.input, turn.out, block, whole, number)


def _lower(fields: dict[str, object]) -> dict[str, object]:
    return {name.lower(): value for name, value in fields.items()}
