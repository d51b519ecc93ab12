"""DeepSeek's DSML: a tag for each call and each parameter, with strings left unescaped."""

from collections.abc import Mapping, Sequence
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Parameter, is_any_string, parameters_of
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, CallSink, ToolParser, before, expect
from rorqual.frontend.tool_parsers.json_text import dump_json, parse_json, stream_raw_string

TOKEN = "\uff5cDSML\uff5c"
_RAW, _JSON = '" string="true">', '" string="false">'


class DsmlToolParser(ToolParser):
    markup = (TOKEN,)
    ends_reasoning = True

    def __init__(self, name: str, block: str, space: str = "") -> None:
        """Versions differ in the name of the outer tag, and in a space before the others."""
        self.name = name
        self.openers = (f"<{TOKEN}{block}>",)
        self._closer = f"</{TOKEN}{block}>"
        self._call = f'<{TOKEN}{space}invoke name="'
        self._call_end = f"</{TOKEN}{space}invoke>"
        self._parameter = f'<{TOKEN}{space}parameter name="'
        self._parameter_end = f"</{TOKEN}{space}parameter>"

    def write(self, calls: Calls) -> str:
        lines = [*self.openers]
        for name, arguments in calls:
            lines.append(f'{self._call}{name}">')
            for key, value in arguments.items():
                text = _RAW + value if isinstance(value, str) else _JSON + dump_json(value)
                lines.append(f"{self._parameter}{key}{text}{self._parameter_end}")
            lines.append(self._call_end)
        return "\n".join([*lines, self._closer])

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        while (yield from expect(scanner, self._call, self._closer)) == self._call:
            name, _ = yield from before(scanner, '">')
            sink.start(name)
            separator = "{"
            while (yield from expect(scanner, self._parameter, self._call_end)) == self._parameter:
                key, kind = yield from before(scanner, _RAW, _JSON)
                sink.arguments(f"{separator}{dump_json(key)}: ")
                separator = ", "
                if kind == _RAW:
                    yield from stream_raw_string(scanner, sink, self._parameter_end)
                else:
                    yield from self._read_json(scanner, sink)
            sink.arguments("{}" if separator == "{" else "}")
            sink.end()
        yield from scanner.until(())  # Nothing after the block counts.

    def _read_json(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        text, _ = yield from before(scanner, self._parameter_end)
        try:
            parse_json(text)
        except ValueError:  # The model mislabelled a string.
            text = dump_json(text)
        sink.arguments(text)

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            parameters = " ".join(self._parameter_rule(lark, each) for each in parameters_of(tool))
            return lark.text(tool.full_name + '">\n') + " " + parameters

        start, end = lark.marker(self._call), lark.marker(self._call_end + "\n")
        call = lark.rule(f"{start} {lark.rule(*map(one, tools))} {end}")
        return lark.rule(f'"\\n" {call}{"+" if parallel else ""} {lark.marker(self._closer)}')

    def _parameter_rule(self, lark: Lark, parameter: Parameter) -> str:
        name = r'/[^"<>\n]+/' if parameter.name is None else lark.text(parameter.name)
        value = self._value_rule(lark, parameter.schema)
        rule = lark.rule(f'{lark.marker(self._parameter)} {name} {value} "\\n"')
        return rule + ("*" if parameter.name is None else "" if parameter.required else "?")

    def _value_rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        raw = f"{lark.text(_RAW)} {lark.through(self._parameter_end)}"
        if is_any_string(schema):
            return raw
        # A string under constraints is written as JSON too, where every keyword can be enforced.
        typed = f"{lark.text(_JSON)} {lark.json(schema)} {lark.marker(self._parameter_end)}"
        return typed if schema else lark.rule(raw, typed)
