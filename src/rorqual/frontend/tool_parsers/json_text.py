"""Finds the end of a JSON value while it is being written."""

import json
import re
from string import hexdigits
from typing import Any, NoReturn

from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import CallSink, MalformedCallError

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN = re.compile(r"[\w.+\-,: \t\r\n]*")
_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')


def parse_json(text: str) -> Any:
    """Parse JSON strictly. Anything else raises `ValueError`."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def dump_json(value: object) -> str:
    return _ENCODER.encode(value)


def escape(text: str) -> str:
    """Give a text as it stands inside a JSON string."""
    return dump_json(text)[1:-1]


def stream_value(scanner: Scanner, emit: Emit) -> Reading[None]:
    """Pass on one value. Only its brackets and strings are checked."""
    yield from scanner.skip_space()
    if (yield from scanner.peek()) not in ("{", "[", '"'):
        yield from scanner.run(_SCALAR, emit)
        return
    depth = 0
    while True:
        char = yield from scanner.next()
        if char not in ("{", "}", "[", "]", '"'):
            raise MalformedCallError
        emit(char)
        if char == '"':
            yield from stream_escaped(scanner, emit)
            emit(char)
        else:
            depth += 1 if char in "{[" else -1
        if not depth:
            return
        yield from scanner.run(_BETWEEN, emit)


def stream_call(scanner: Scanner, sink: CallSink, name: str) -> Reading[None]:
    """Pass on a call whose arguments come next, as a JSON object."""
    sink.start(name)
    yield from stream_value(scanner, sink.arguments)
    sink.end()


def stream_raw_string(scanner: Scanner, sink: CallSink, *ends: str) -> Reading[None]:
    """Pass on the unescaped text before the next of `ends`, as a JSON string."""
    sink.arguments('"')
    yield from stream_raw(scanner, sink.arguments, *ends)
    sink.arguments('"')


def stream_raw(scanner: Scanner, emit: Emit, *ends: str) -> Reading[None]:
    """Pass on the unescaped text before the next of `ends`, as the inside of a JSON string."""
    if not (yield from scanner.until(ends, lambda text: emit(escape(text)))):
        raise MalformedCallError


def read_value(scanner: Scanner) -> Reading[tuple[str, Any]]:
    """Read one whole value, and give both its text and what it means."""
    pieces: list[str] = []
    yield from stream_value(scanner, pieces.append)
    text = "".join(pieces)
    try:
        return text, parse_json(text)
    except ValueError:
        raise MalformedCallError from None


def stream_escaped(scanner: Scanner, emit: Emit) -> Reading[None]:
    """Pass on the inside of a string, escaping the line breaks and backslashes left bare."""
    while True:
        yield from scanner.run(_PLAIN, emit)
        match (yield from scanner.next()):
            case "":
                raise MalformedCallError
            case '"':
                return
            case "\\" if (yield from scanner.peek()) == "u":
                emit((yield from _unicode_escape(scanner)))
            case "\\" if (yield from scanner.peek()) in '"\\/bfnrt':
                emit("\\" + (yield from scanner.next()))
            case unescaped:
                emit(escape(unescaped))


def _unicode_escape(scanner: Scanner) -> Reading[str]:
    """Read a Unicode escape. Without four hex digits, as in a path, the backslash is literal."""
    text = yield from scanner.next()
    while len(text) < 5:
        if not (char := (yield from scanner.peek())) or char not in hexdigits:
            return "\\\\" + text
        text += yield from scanner.next()
    return "\\" + text


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)
_ENCODER = json.JSONEncoder(ensure_ascii=False)
