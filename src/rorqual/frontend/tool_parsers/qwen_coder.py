"""Qwen3-Coder's form: a tag for the function and each parameter, with strings left unescaped.

Nothing marks a value's type, so the tool's schema tells the string `7` from the number.
"""

from collections.abc import Sequence

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Parameter, parameters_of
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, read_word
from rorqual.frontend.tool_parsers.json_calls import read_object
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.sink import CallSink
from rorqual.frontend.tool_parsers.tagged import KEY, Header, TaggedToolParser

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"


class QwenCoderToolParser(TaggedToolParser):
    name = "qwen-coder"
    openers = (_OPENER,)
    closer = _CLOSER
    call_opener, call_closer = _FUNCTION, _FUNCTION_END
    parameter_opener, parameter_closer = _PARAMETER, _PARAMETER_END
    markup = (_OPENER, _CLOSER)
    padded = True

    def write(self, calls: Calls) -> str:
        lines = []
        for name, arguments in calls:
            lines += [_OPENER, f"{_FUNCTION}{name}>"]
            for key, value in arguments.items():
                text = value if isinstance(value, str) else dump_json(value)
                lines += [f"{_PARAMETER}{key}>", text, _PARAMETER_END]
            lines += [_FUNCTION_END, _CLOSER]
        return "\n".join(lines)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        if (yield from scanner.sees("{")):  # These models fall back on their forebears' JSON.
            yield from read_object(scanner, sink)
        else:
            yield from super().read(scanner, sink)

    def read_name(self, scanner: Scanner, sink: CallSink) -> Reading[str | None]:
        if not (yield from scanner.take(_FUNCTION)):
            return None
        name = yield from read_word(scanner)
        return name if (yield from scanner.take(">")) else None

    def read_header(self, scanner: Scanner, *, lined: bool) -> Reading[Header | None]:
        if not (yield from scanner.take(_PARAMETER)):
            return None
        key = (yield from scanner.read(KEY)).strip()
        return Header(key) if key and (yield from scanner.take(">")) else None

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            parameters = " ".join(_parameter_rule(lark, each) for each in parameters_of(tool))
            return lark.text(f"\n{_FUNCTION}{tool.full_name}>\n") + " " + parameters

        end, again = lark.marker(f"{_FUNCTION_END}\n{_CLOSER}"), lark.marker(f"\n{_OPENER}")
        call = lark.rule(f"{lark.rule(*map(one, tools))} {end}")
        return lark.rule(f"{call} ({again} {call})*") if parallel else call


def _parameter_rule(lark: Lark, parameter: Parameter) -> str:
    name = r'/[^"<>\n]+/' if parameter.name is None else lark.text(parameter.name)
    value = lark.tagged_value(parameter.schema, _PARAMETER_END, "\n")
    rule = lark.rule(f'{lark.text(_PARAMETER)} {name} ">\\n" {value} "\\n"')
    return rule + ("*" if parameter.name is None else "" if parameter.required else "?")
