"""Gemma 4's form: bare keys, and a token at each end of a string, which is left unescaped.

<|tool_call>call:NAME{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Schema, is_any_string, parameters_of, string_choices
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, CallSink, expect, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json, stream_escaped, stream_raw
from rorqual.frontend.tool_parsers.literals import LiteralToolParser

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
CALL = f"{_OPENER}call:"


class Gemma4ToolParser(LiteralToolParser):
    name = "gemma4"
    openers = (_OPENER,)
    markup = (_OPENER, _CLOSER, _QUOTE, "<|channel>")
    stops = ("<|tool_response>",)
    quotes = (_QUOTE, '"')
    assign, comma = ":", ","

    def write(self, calls: Calls) -> str:
        return "".join(f"{CALL}{name}{self.write_value(given)}{_CLOSER}" for name, given in calls)

    def write_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{{{self.write_members(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write_value, value))}]"
        return _QUOTE + value + _QUOTE if isinstance(value, str) else dump_json(value)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        yield from expect(scanner, "call:")
        name = yield from read_word(scanner)
        yield from expect(scanner, "{")
        sink.start(name)
        yield from self.stream_members(scanner, sink.arguments, ":", "}")
        sink.end()
        yield from scanner.skip_space()
        yield from scanner.skip(_CLOSER)

    def stream_string(self, scanner: Scanner, emit: Emit, quote: str) -> Reading[None]:
        return (
            stream_raw(scanner, emit, quote) if quote == _QUOTE else stream_escaped(scanner, emit)
        )

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            # The template shows parameters in this order, so the model writes them in it.
            parameters = sorted(parameters_of(tool), key=lambda each: (each.name or "").lower())
            head = lark.text(f"call:{tool.full_name}{{")
            return f"{head} {self.members_rule(lark, parameters)}"

        call = lark.rule(f"{lark.rule(*map(one, tools))} {lark.marker('}' + _CLOSER)}")
        return lark.rule(f"{call} ({lark.marker(_OPENER)} {call})*") if parallel else call

    def string_rule(self, lark: Lark) -> str:
        return lark.rule(f"{lark.marker(_QUOTE)} {lark.through(_QUOTE)}")

    def schema_rule(self, lark: Lark, schema: Schema) -> str:
        if is_any_string(schema):
            return self.string_rule(lark)
        if (choices := string_choices(schema)) and not any(_QUOTE in each for each in choices):
            quote = lark.marker(_QUOTE)
            return lark.rule(*(f"{quote} {lark.text(each)} {quote}" for each in choices))
        return lark.json(schema)
