"""GLM's form: the name, and then tags around each key and value, with strings left unescaped.

<tool_call>NAME<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>

GLM-4.5 and 4.6 begin a line at each tag that opens, and at the last. Nothing marks a value's type.
"""

from collections.abc import Sequence

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Parameter, parameters_of
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.sink import CallSink
from rorqual.frontend.tool_parsers.tagged import KEY, Header, TaggedToolParser

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_BREAK = r'"\n"?'


class GlmToolParser(TaggedToolParser):
    name = "glm"
    openers = (_OPENER,)
    closer = call_closer = _CLOSER
    parameter_opener, parameter_closer = _KEY, _VALUE_END
    header_tags = (_KEY_END, _VALUE)
    lined = False
    markup = (_OPENER, _CLOSER, _KEY, _KEY_END, _VALUE, _VALUE_END)
    stops = ("<|user|>", "<|observation|>")  # Its turns have no closer of their own.

    def leads(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(names)

    def write(self, calls: Calls) -> str:
        pieces = []
        for name, arguments in calls:
            pieces += [_OPENER, name]
            for key, value in arguments.items():
                text = value if isinstance(value, str) else dump_json(value)
                pieces += [_KEY, key, _KEY_END, _VALUE, text, _VALUE_END]
            pieces.append(_CLOSER)
        return "".join(pieces)

    def read_name(self, scanner: Scanner, sink: CallSink) -> Reading[str | None]:
        start = scanner.position
        word = yield from read_word(scanner)
        if (yield from scanner.sees(_KEY_END)):  # The first key has run into the name.
            find = sink.signatures.find
            names = [name for name in sink.signatures.tools if word.startswith(name)]
            names = [name for name in names if word[len(name) :] in find(name).parameters]
            if len(names) != 1:
                return None
            scanner.seek(start + len(names[0]))
            return names[0]
        end = scanner.position
        yield from scanner.skip_space()
        if (yield from scanner.sees(_CLOSER)):  # It may have cut a tool's name short.
            tools = sink.signatures.tools
            word *= word in tools or not any(name.startswith(word) for name in tools)
        elif not (yield from scanner.sees(_KEY)):
            if (yield from read_word(scanner)):
                is_name = yield from scanner.sees(_KEY_END)
            else:
                is_name = sink.opened and word in sink.signatures.tools
            word *= is_name
        scanner.seek(end)
        return word

    def read_header(self, scanner: Scanner, *, lined: bool) -> Reading[Header | None]:
        lacking = [] if (yield from scanner.take_all(_KEY)) else [_KEY]
        key = (yield from scanner.read(KEY)).strip()
        lacking += [] if (yield from scanner.take_all(_KEY_END)) else [_KEY_END]
        end = scanner.position
        yield from scanner.skip_space()
        if not (yield from scanner.take(_VALUE)):
            lacking.append(_VALUE)
            scanner.seek(end)
            if lined:
                yield from scanner.take("\n")
        return Header(key, None, "".join(lacking)) if key and len(lacking) < 2 else None

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            parameters = " ".join(_parameter_rule(lark, each) for each in parameters_of(tool))
            return f"{lark.text(tool.full_name)} {_BREAK} {parameters}"

        call = lark.rule(f"{lark.rule(*map(one, tools))} {lark.marker(_CLOSER)}")
        return lark.rule(f"{call} ({_BREAK} {lark.marker(_OPENER)} {call})*") if parallel else call


def _parameter_rule(lark: Lark, parameter: Parameter) -> str:
    name = r'/[^"<>\n]+/' if parameter.name is None else lark.text(parameter.name)
    value = lark.tagged_value(parameter.schema, _VALUE_END)
    key = f"{lark.marker(_KEY)} {name} {lark.marker(_KEY_END)}"
    rule = lark.rule(f"{key} {_BREAK} {lark.marker(_VALUE)} {value} {_BREAK}")
    return rule + ("*" if parameter.name is None else "" if parameter.required else "?")
