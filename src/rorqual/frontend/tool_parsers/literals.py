"""Arguments in a notation that is like JSON, but for its strings and keys: Gemma's and Python's."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from rorqual.frontend.grammars.lark import ITSELF, Lark
from rorqual.frontend.grammars.schemas import Parameter, Schema
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import MalformedCallError, ToolParser, expect
from rorqual.frontend.tool_parsers.json_text import PYTHON_CONSTANTS, dump_json

_MAX_DEPTH = 100  # Each level takes a few frames of Python's stack.
_PLAIN_KEY = "[A-Za-z0-9_$.-]+"  # Other keys are written as strings.
_BARE_KEY = re.compile(r"""[^:=,{}()\[\]"'\n\ud800-\udfff]*""")
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null|True|False|None"


class LiteralToolParser(ToolParser):
    """A literal tool parser turns such arguments into JSON as they arrive.

    It reads JSON's values too, so a grammar can hold a value to any keyword of its schema.
    """

    quotes: tuple[str, ...]  # Each opens and closes a string.
    assign: str  # Between a parameter and its value.
    comma: str

    @abstractmethod
    def write_value(self, value: Any) -> str: ...

    @abstractmethod
    def stream_string(self, scanner: Scanner, emit: Emit, quote: str) -> Reading[None]:
        """Pass on the rest of a string that `quote` opened, as the inside of a JSON string."""

    @abstractmethod
    def string_rule(self, lark: Lark) -> str: ...

    @abstractmethod
    def schema_rule(self, lark: Lark, schema: Schema) -> str:
        """Match the values of a schema that is not empty."""

    def write_members(self, members: Mapping[str, Any]) -> str:
        written = (self._write_key(key) + self.write_value(each) for key, each in members.items())
        return self.comma.join(written)

    def _write_key(self, key: str) -> str:
        return (key if re.fullmatch(_PLAIN_KEY, key) else self.write_value(key)) + self.assign

    def stream_members(
        self, scanner: Scanner, emit: Emit, assign: str, closer: str, depth: int = 0
    ) -> Reading[None]:
        """Pass on keys and values as far as `closer`, as a JSON object."""
        emit("{")
        separator = ""
        while (yield from _has_more(scanner, closer, first=not separator)):
            emit(separator)
            separator = ", "
            if not (yield from self._stream_quoted(scanner, emit)):
                if not (key := (yield from _read(scanner, _BARE_KEY))):
                    raise MalformedCallError
                emit(dump_json(key))
            yield from expect(scanner, assign)
            emit(": ")
            yield from self._stream_value(scanner, emit, depth + 1)
        emit("}")

    def _stream_value(self, scanner: Scanner, emit: Emit, depth: int) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise MalformedCallError
        yield from scanner.skip_space()
        if (yield from scanner.take("{")):
            yield from self.stream_members(scanner, emit, ":", "}", depth)
        elif (yield from scanner.take("[")):
            emit("[")
            separator = ""
            while (yield from _has_more(scanner, "]", first=not separator)):
                emit(separator)
                separator = ", "
                yield from self._stream_value(scanner, emit, depth + 1)
            emit("]")
        elif not (yield from self._stream_quoted(scanner, emit)):
            if not re.fullmatch(_SCALAR, word := (yield from _read(scanner, _WORD))):
                raise MalformedCallError
            emit(PYTHON_CONSTANTS.get(word, word))

    def _stream_quoted(self, scanner: Scanner, emit: Emit) -> Reading[bool]:
        """Pass on a string, if one comes next."""
        if quote := (yield from scanner.take(*self.quotes)):
            emit('"')
            yield from self.stream_string(scanner, emit, quote)
            emit('"')
        return bool(quote)

    def members_rule(self, lark: Lark, parameters: Iterable[Parameter]) -> str:
        """Match the parameters in this order, with commas between those that are given."""
        comma, string = lark.text(self.comma), self.string_rule(lark)
        key = lark.rule(f"/{_PLAIN_KEY}/", string)
        member = f'{key} ":" " "? {ITSELF}'
        anything = lark.rule(
            string,
            f"/{_SCALAR}/",
            f'"[" ({ITSELF} ("," " "? {ITSELF})*)? "]"',
            f'"{{" ({member} ("," " "? {member})*)? "}}"',
        )
        # From the last parameter back: the rest if none came before it, and the rest if one did.
        alone = following = ""
        for name, schema, required in reversed(list(parameters)):
            value = self.schema_rule(lark, schema) if schema else anything
            if name is None:
                one = lark.rule(f"{key} {lark.text(self.assign)} {value}")
            else:
                one = lark.rule(f"{lark.marker(self._write_key(name))} {value}")
            count = "*" if name is None else "" if required else "?"
            rest = lark.rule(f"({comma} {one}){count} {following}")
            given = f"{one} {rest if name is None else following}"
            if required:
                alone = lark.rule(given)
            else:
                alone = lark.rule(given, alone) if alone else lark.rule(given) + "?"
            following = rest
        return alone


def _has_more(scanner: Scanner, closer: str, *, first: bool) -> Reading[bool]:
    """Consume what comes before the next item, or else the closer. A last comma is allowed."""
    if not first and (yield from expect(scanner, ",", closer)) == closer:
        return False
    yield from scanner.skip_space()
    return not (yield from scanner.take(closer))


def _read(scanner: Scanner, pattern: re.Pattern[str]) -> Reading[str]:
    pieces: list[str] = []
    yield from scanner.run(pattern, pieces.append)
    return "".join(pieces).strip()
