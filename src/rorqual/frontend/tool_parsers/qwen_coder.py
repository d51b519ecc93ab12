"""Qwen3-Coder's form: a tag for the function and each parameter, with strings left unescaped.

Nothing marks a value's type, so the tool's schema tells the string `7` from the number.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Parameter, is_any_string, parameters_of
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, CallSink, ToolParser, before, expect
from rorqual.frontend.tool_parsers.json_text import (
    PYTHON_CONSTANTS,
    dump_json,
    parse_json,
    stream_raw_string,
)

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"


class QwenCoderToolParser(ToolParser):
    name = "qwen-coder"
    openers = (_OPENER,)
    markup = (_OPENER, _CLOSER)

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
        yield from expect(scanner, _FUNCTION)
        name, _ = yield from before(scanner, ">")
        tool, separator = sink.start(name), "{"
        while (yield from expect(scanner, _PARAMETER, _FUNCTION_END)) == _PARAMETER:
            key, _ = yield from before(scanner, ">")
            sink.arguments(f"{separator}{dump_json(key)}: ")
            separator = ", "
            yield from scanner.take("\n")
            yield from read_untyped(scanner, sink, tool, key, f"\n{_PARAMETER_END}", _PARAMETER_END)
        sink.arguments("{}" if separator == "{" else "}")
        sink.end()
        yield from scanner.skip_space()
        yield from scanner.skip(_CLOSER)

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            parameters = " ".join(_parameter_rule(lark, each) for each in parameters_of(tool))
            return lark.text(f"\n{_FUNCTION}{tool.full_name}>\n") + " " + parameters

        end, again = lark.marker(f"{_FUNCTION_END}\n{_CLOSER}"), lark.marker(f"\n{_OPENER}")
        call = lark.rule(f"{lark.rule(*map(one, tools))} {end}")
        return lark.rule(f"{call} ({again} {call})*") if parallel else call


def read_untyped(
    scanner: Scanner, sink: CallSink, tool: Tool, key: str, *ends: str
) -> Reading[None]:
    """Pass on the value before the next of `ends`, with the type that the tool's schema gives."""
    types = _types(tool, key)
    if types == {"string"}:
        yield from stream_raw_string(scanner, sink, *ends)
        return
    text, _ = yield from before(scanner, *ends)
    written = PYTHON_CONSTANTS.get(text.strip(), text.strip())  # As some templates write them.
    try:
        is_json = parse_json(written) is None or types != {"string", "null"}
    except ValueError:
        is_json = False
    sink.arguments(written if is_json else dump_json(text))


def _types(tool: Tool, key: str) -> set[str]:
    """Give the types that a parameter may have. With none, it is read as JSON if it is JSON."""
    properties = tool.schema.get("properties")
    schema = properties.get(key) if isinstance(properties, Mapping) else None
    if not isinstance(schema, Mapping) or (tool.strict and not is_any_string(schema)):
        return set()
    options = schema.get("anyOf") or schema.get("oneOf") or schema
    named = (each.get("type") for each in _listed(options) if isinstance(each, Mapping))
    return {str(name) for names in named for name in _listed(names)}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parameter_rule(lark: Lark, parameter: Parameter) -> str:
    name = r"/[^<>\n]+/" if parameter.name is None else lark.text(parameter.name)
    if parameter.name is None or is_any_string(parameter.schema):
        value = lark.through(_PARAMETER_END)
    else:  # A string under constraints is written as JSON too, where every keyword can be enforced.
        value = lark.json(parameter.schema) + " " + lark.text(f"\n{_PARAMETER_END}")
    rule = lark.rule(f'{lark.text(_PARAMETER)} {name} ">\\n" {value} "\\n"')
    return rule + ("*" if parameter.name is None else "" if parameter.required else "?")
