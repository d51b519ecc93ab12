"""LFM2's form: a Python list of calls, whose arguments are keywords with literal values.

<|tool_call_start|>[NAME(city="Oslo", days=[1, 2]), ...]<|tool_call_end|>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Schema, constraints, parameters_of, plain_strings
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, expect, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.literals import LiteralToolParser
from rorqual.frontend.tool_parsers.sink import CallSink
from rorqual.frontend.tool_parsers.values import ValueReader, python_string

_OPENER, _CLOSER = "<|tool_call_start|>", "<|tool_call_end|>"


class _PythonReader(ValueReader):
    is_json = False

    def string(self, quote: str, emit: Emit, parameter: str | None) -> Reading[None]:
        return python_string(self.scanner, emit, quote)


class PythonicToolParser(LiteralToolParser):
    name = "pythonic"
    openers = (_OPENER,)
    closer = _CLOSER
    markup = (_OPENER, _CLOSER)
    clues = ("List of tools: ",)
    assign, comma = "=", ", "

    def leads(self, names: Sequence[str]) -> tuple[str, ...]:
        return ("[",)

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
        yield from scanner.take_all("[")
        while True:
            yield from scanner.skip_space()
            name = yield from read_word(scanner)
            yield from expect(scanner, "(")
            yield from _PythonReader.read_call(scanner, sink, name, "=", ")")
            if not (yield from scanner.take_all(",")) or (yield from scanner.take_all("]")):
                return

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            members = self.members_rule(lark, parameters_of(tool))
            return f'{lark.text(tool.full_name + "(")} {members} ")"'

        call = lark.rule(*map(one, tools))
        more = f'(", " {call})*' if parallel else ""
        return lark.rule(f'"[" {call} {more} {lark.marker("]" + _CLOSER)}')

    def string_rule(self, lark: Lark) -> str:
        return lark.rule(*(rf"/{q}([^{q}\\]|\\.)*{q}/" for q in _PythonReader.quotes))

    def schema_rule(self, lark: Lark, schema: Schema) -> str:
        if strings := plain_strings(schema):
            quoted = [spell(each) for each in strings.choices or () for spell in (dump_json, repr)]
            string = lark.one_of(quoted) if quoted else self.string_rule(lark)
            return lark.rule(string, *['"None" | "null"'] * strings.nullable)
        # A model that is denied `True` may find `false` likelier than `true`.
        if constraints(schema) == {"type": "boolean"}:
            return lark.rule('"True" | "False" | "true" | "false"')
        return lark.json(schema)
