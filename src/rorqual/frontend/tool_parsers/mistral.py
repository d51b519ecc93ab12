"""Mistral's newer form: `[TOOL_CALLS]name[ARGS]{...}` for each call."""

import re
from collections.abc import Sequence

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import CallSink, WrittenCall, expect
from rorqual.frontend.tool_parsers.json_text import dump_json, stream_value

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_WORD = re.compile(r"[\w.:/-]*")


class MistralToolParser:
    name = "mistral-named"
    openers = (_OPENER,)
    markup = (_OPENER, _ID, _ARGUMENTS)
    bare = ends_reasoning = False

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "".join(f"{_OPENER}{name}{_ARGUMENTS}{dump_json(given)}" for name, given in calls)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        name: list[str] = []
        yield from scanner.run(_WORD, name.append)
        if (yield from expect(scanner, _ID, _ARGUMENTS)) == _ID:
            yield from scanner.run(_WORD)
            yield from expect(scanner, _ARGUMENTS)
        sink.start("".join(name))
        yield from stream_value(scanner, sink.arguments)
        sink.end()

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        middle = lark.rule(f"({lark.marker(_ID)} /[a-zA-Z0-9]{{9}}/)? {lark.marker(_ARGUMENTS)}")
        call = lark.rule(
            *(f"{lark.text(tool.full_name)} {middle} {lark.arguments(tool)}" for tool in tools)
        )
        return lark.rule(f"{call} ({lark.marker(_OPENER)} {call})*") if parallel else call
