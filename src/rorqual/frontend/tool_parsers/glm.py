"""GLM's form: the name, and then tags around each key and value, with strings left unescaped.

<tool_call>NAME<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>

GLM-4.5 and 4.6 begin a line at each tag that opens, and at the last. Nothing marks a value's type.
"""

from collections.abc import Sequence

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Parameter, is_any_string, parameters_of
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import (
    Calls,
    CallSink,
    ToolParser,
    before,
    expect,
    read_word,
)
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.qwen_coder import read_untyped

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_BREAK = r'"\n"?'


class GlmToolParser(ToolParser):
    name = "glm"
    openers = (_OPENER,)
    markup = (_OPENER, _CLOSER, _KEY, _KEY_END, _VALUE, _VALUE_END)
    stops = ("<|user|>", "<|observation|>")  # Its turns have no closer of their own.

    def write(self, calls: Calls) -> str:
        pieces = []
        for name, arguments in calls:
            pieces += [_OPENER, name]
            for key, value in arguments.items():
                text = value if isinstance(value, str) else dump_json(value)
                pieces += [_KEY, key, _KEY_END, _VALUE, text, _VALUE_END]
            pieces.append(_CLOSER)
        return "".join(pieces)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        yield from scanner.skip_space()
        name = yield from read_word(scanner)
        tag = yield from expect(scanner, _KEY, _CLOSER)
        tool, separator = sink.start(name), "{"
        while tag == _KEY:
            key, _ = yield from before(scanner, _KEY_END)
            yield from expect(scanner, _VALUE)
            sink.arguments(f"{separator}{dump_json(key)}: ")
            separator = ", "
            yield from read_untyped(scanner, sink, tool, key, _VALUE_END)
            tag = yield from expect(scanner, _KEY, _CLOSER)
        sink.arguments("{}" if separator == "{" else "}")
        sink.end()

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            parameters = " ".join(_parameter_rule(lark, each) for each in parameters_of(tool))
            return f"{lark.text(tool.full_name)} {_BREAK} {parameters}"

        call = lark.rule(f"{lark.rule(*map(one, tools))} {lark.marker(_CLOSER)}")
        return lark.rule(f"{call} ({_BREAK} {lark.marker(_OPENER)} {call})*") if parallel else call


def _parameter_rule(lark: Lark, parameter: Parameter) -> str:
    name = r"/[^<>\n]+/" if parameter.name is None else lark.text(parameter.name)
    if parameter.name is None or is_any_string(parameter.schema):
        value = lark.through(_VALUE_END)
    else:  # A string under constraints is written as JSON too, where every keyword can be enforced.
        value = f"{lark.json(parameter.schema)} {lark.marker(_VALUE_END)}"
    key = f"{lark.marker(_KEY)} {name} {lark.marker(_KEY_END)}"
    rule = lark.rule(f"{key} {_BREAK} {lark.marker(_VALUE)} {value} {_BREAK}")
    return rule + ("*" if parameter.name is None else "" if parameter.required else "?")
