"""DeepSeek's DSML: a tag for each call and each parameter, with strings left unescaped."""

from collections.abc import Mapping, Sequence
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Parameter, constraints, parameters_of, plain_strings
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.sink import CallSink
from rorqual.frontend.tool_parsers.tagged import KEY, Header, TaggedToolParser

TOKEN = "\uff5cDSML\uff5c"
_RAW, _JSON = '" string="true">', '" string="false">'


class DsmlToolParser(TaggedToolParser):
    markup = (TOKEN,)
    listed = ends_reply = True

    def __init__(self, name: str, block: str, space: str = "") -> None:
        """Versions differ in the name of the outer tag, and in a space before the others."""
        self.name = name
        self.openers = (f"<{TOKEN}{block}>",)
        self.closer = f"</{TOKEN}{block}>"
        self.call_opener = f'<{TOKEN}{space}invoke name="'
        self.call_closer = f"</{TOKEN}{space}invoke>"
        self.parameter_opener = f'<{TOKEN}{space}parameter name="'
        self.parameter_closer = f"</{TOKEN}{space}parameter>"

    def write(self, calls: Calls) -> str:
        lines = [*self.openers]
        for name, arguments in calls:
            lines.append(f'{self.call_opener}{name}">')
            for key, value in arguments.items():
                text = _RAW + value if isinstance(value, str) else _JSON + dump_json(value)
                lines.append(f"{self.parameter_opener}{key}{text}{self.parameter_closer}")
            lines.append(self.call_closer)
        return "\n".join([*lines, self.closer])

    def read_name(self, scanner: Scanner, sink: CallSink) -> Reading[str | None]:
        if not (yield from scanner.take(self.call_opener)):
            return None
        name = yield from read_word(scanner)
        return name if (yield from scanner.take('">')) else None

    def read_header(self, scanner: Scanner, *, lined: bool) -> Reading[Header | None]:
        if not (yield from scanner.take(self.parameter_opener)):
            return None
        key = yield from scanner.read(KEY)
        kind = yield from scanner.take(_RAW, _JSON, '">')
        return Header(key, {_RAW: True, _JSON: False}.get(kind)) if key and kind else None

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            parameters = " ".join(self._parameter_rule(lark, each) for each in parameters_of(tool))
            return lark.text(tool.full_name + '">\n') + " " + parameters

        start, end = lark.marker(self.call_opener), lark.marker(self.call_closer + "\n")
        call = lark.rule(f"{start} {lark.rule(*map(one, tools))} {end}")
        return lark.rule(f'"\\n" {call}{"+" if parallel else ""} {lark.marker(self.closer)}')

    def _parameter_rule(self, lark: Lark, parameter: Parameter) -> str:
        name = r'/[^"<>\n]+/' if parameter.name is None else lark.text(parameter.name)
        value = self._value_rule(lark, parameter.schema)
        rule = lark.rule(f'{lark.marker(self.parameter_opener)} {name} {value} "\\n"')
        return rule + ("*" if parameter.name is None else "" if parameter.required else "?")

    def _value_rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        closer, strings = self.parameter_closer, plain_strings(schema)
        listed = strings and strings.choices and lark.one_of(strings.choices, closer)
        raw = f"{lark.text(_RAW)} {listed or lark.through(closer)}"
        if strings:
            return lark.rule(raw, *[lark.marker(f"{_JSON}null{closer}")] * strings.nullable)
        # A string under constraints is written as JSON too, where every keyword can be enforced.
        typed = f"{lark.text(_JSON)} {lark.json(schema)} {lark.marker(closer)}"
        return typed if constraints(schema) else lark.rule(raw, typed)
