"""Mistral's newer form: `[TOOL_CALLS]name[ARGS]{...}` for each call."""

from collections.abc import Sequence

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, ToolParser, read_word, want
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError
from rorqual.frontend.tool_parsers.values import read_json_call

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class MistralToolParser(ToolParser):
    name = "mistral-named"
    openers = (_OPENER,)
    markup = (_OPENER, _ID, _ARGUMENTS)

    def leads(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(names)

    def write(self, calls: Calls) -> str:
        return "".join(f"{_OPENER}{name}{_ARGUMENTS}{dump_json(given)}" for name, given in calls)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        name = yield from read_word(scanner)
        if has_id := (yield from scanner.take_all(_ID)):
            yield from read_word(scanner)
        is_marked = yield from want(scanner, sink, _ARGUMENTS)
        if not (is_marked or ((sink.opened or has_id) and (yield from scanner.sees("{")))):
            raise MalformedCallError
        yield from read_json_call(scanner, sink, name)
        if not is_marked:
            sink.guess()

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        middle = lark.rule(f"({lark.marker(_ID)} /[a-zA-Z0-9]{{9}}/)? {lark.marker(_ARGUMENTS)}")
        call = lark.rule(
            *(f"{lark.text(tool.full_name)} {middle} {lark.arguments(tool)}" for tool in tools)
        )
        return lark.rule(f"{call} ({lark.marker(_OPENER)} {call})*") if parallel else call
