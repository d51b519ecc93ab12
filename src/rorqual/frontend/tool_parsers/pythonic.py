"""LFM2's form: a Python list of calls, whose arguments are keywords with literal values.

<|tool_call_start|>[NAME(city="Oslo", days=[1, 2]), ...]<|tool_call_end|>
"""

import re
import sys
from collections.abc import Mapping, Sequence
from string import hexdigits
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Schema, constraints, is_any_string, parameters_of
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import (
    Calls,
    CallSink,
    MalformedCallError,
    expect,
    read_word,
)
from rorqual.frontend.tool_parsers.json_text import dump_json, escape
from rorqual.frontend.tool_parsers.literals import LiteralToolParser

_OPENER, _CLOSER = "<|tool_call_start|>", "<|tool_call_end|>"
_PLAIN = re.compile(r"""[^"'\\]*""")
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class PythonicToolParser(LiteralToolParser):
    name = "pythonic"
    openers = (_OPENER,)
    markup = (_OPENER, _CLOSER)
    clues = ("List of tools: ",)
    quotes = ('"', "'")
    assign, comma = "=", ", "

    def write(self, calls: Calls) -> str:
        written = (f"{name}({self.write_members(given)})" for name, given in calls)
        return f"{_OPENER}[{', '.join(written)}]{_CLOSER}"

    def write_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            members = (f"{dump_json(key)}: {self.write_value(each)}" for key, each in value.items())
            return f"{{{', '.join(members)}}}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.write_value, value))}]"
        return dump_json(value) if isinstance(value, str) else repr(value)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        yield from expect(scanner, "[")
        while True:
            yield from scanner.skip_space()
            name = yield from read_word(scanner)
            yield from expect(scanner, "(")
            sink.start(name)
            yield from self.stream_members(scanner, sink.arguments, "=", ")")
            yield from scanner.skip_space()
            # Anything else shows that a quote which the model left bare ended a string too soon.
            more = (yield from scanner.peek()) and (yield from expect(scanner, ",", "]", _CLOSER))
            sink.end()
            yield from scanner.skip_space()
            if more != "," or (yield from scanner.take("]")):
                break
        yield from scanner.skip(_CLOSER)

    def stream_string(self, scanner: Scanner, emit: Emit, quote: str) -> Reading[None]:
        while True:
            yield from scanner.run(_PLAIN, lambda text: emit(escape(text)))
            if (char := (yield from scanner.next())) == quote:
                return
            if not char:
                raise MalformedCallError
            emit((yield from _read_escape(scanner)) if char == "\\" else escape(char))

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            members = self.members_rule(lark, parameters_of(tool))
            return f'{lark.text(tool.full_name + "(")} {members} ")"'

        call = lark.rule(*map(one, tools))
        more = f'(", " {call})*' if parallel else ""
        return lark.rule(f'"[" {call} {more} {lark.marker("]" + _CLOSER)}')

    def string_rule(self, lark: Lark) -> str:
        return lark.rule(*(rf"/{q}([^{q}\\]|\\.)*{q}/" for q in self.quotes))

    def schema_rule(self, lark: Lark, schema: Schema) -> str:
        if is_any_string(schema):
            return self.string_rule(lark)
        # A model that is denied `True` may find `false` likelier than `true`.
        if constraints(schema) == {"type": "boolean"}:
            return lark.rule('"True" | "False" | "true" | "false"')
        return lark.json(schema)


def _read_escape(scanner: Scanner) -> Reading[str]:
    """Read what follows a backslash, as JSON. As in Python, an unknown escape stands for itself."""
    letter = yield from scanner.next()
    if letter not in _HEX_DIGITS:
        return escape(_ESCAPES.get(letter, "\\" + letter))
    digits = ""
    while len(digits) < _HEX_DIGITS[letter]:
        if not (char := (yield from scanner.peek())) or char not in hexdigits:
            return escape(f"\\{letter}{digits}")
        digits += yield from scanner.next()
    if (code := int(digits, 16)) > sys.maxunicode:
        return escape(f"\\{letter}{digits}")
    return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)
