"""Calls as JSON objects with a name and arguments: Hermes, Granite, Llama 3, Mistral, Nemotron."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import (
    Calls,
    CallSink,
    MalformedCallError,
    ToolParser,
    expect,
)
from rorqual.frontend.tool_parsers.json_text import dump_json, read_value, stream_value

_SEPARATORS = re.compile(r"[,; \t\r\n]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


@dataclass(eq=False)
class JsonToolParser(ToolParser):
    """The fields say what is written and enforced. Reading takes any of these forms."""

    name: str
    openers: tuple[str, ...]
    closer: str = ""  # With one, each call has its own opener, unless they are listed.
    padding: str = ""  # Between the markers and the object.
    listed: bool = False  # The calls are a JSON list.
    arguments_key: str = "arguments"
    bare: bool = False

    def __post_init__(self) -> None:
        self.markup = (*self.openers, self.closer) if self.closer else self.openers

    def write(self, calls: Calls) -> str:
        objects = [dump_json({"name": name, self.arguments_key: given}) for name, given in calls]
        opener, pad = "" if self.bare else self.openers[0], self.padding
        if self.listed:
            return f"{opener}[{', '.join(objects)}]{self.closer}"
        if self.closer:
            return "\n".join(f"{opener}{pad}{each}{pad}{self.closer}" for each in objects)
        return opener + "; ".join(objects)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        yield from scanner.skip_space()
        listed = yield from scanner.take("[")
        while True:
            yield from _read_call(scanner, sink)
            yield from scanner.run(_SEPARATORS)
            if (yield from scanner.peek()) != "{":
                break
        if listed:
            yield from scanner.take("]")
        if self.closer:
            yield from scanner.skip_space()
            yield from scanner.skip(self.closer)

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            head = f'{{"name": {dump_json(tool.full_name)}, "{self.arguments_key}": '
            return f'{lark.text(head)} {lark.arguments(tool)} "}}"'

        call = lark.rule(*map(one, tools))
        if self.closer and not self.listed:
            pad = lark.text(self.padding)
            call = lark.rule(f"{pad} {call} {pad} {lark.marker(self.closer)}")
            separator = lark.marker("\n" + self.openers[0])
        else:
            separator = '", "' if self.listed else '"; "'
        calls = f"{call} ({separator} {call})*" if parallel else call
        end = lark.marker("]" + self.closer)
        return lark.rule(f'("[" | " [") {calls} {end}' if self.listed else calls)


def _read_call(scanner: Scanner, sink: CallSink) -> Reading[None]:
    """Read one call. Its arguments stream if the name came first, and otherwise wait for it."""
    yield from expect(scanner, "{")
    named = done = False
    waiting: str | None = None
    while True:
        yield from scanner.run(_SEPARATORS)
        if (yield from scanner.peek()) != '"':
            break
        _, key = yield from read_value(scanner)
        if not named and key not in _KEYS:
            raise MalformedCallError
        yield from expect(scanner, ":")
        yield from scanner.skip_space()
        is_arguments = key in _ARGUMENT_KEYS and not done
        if is_arguments and named and (yield from scanner.peek()) == "{":
            yield from stream_value(scanner, sink.arguments)
            waiting = ""
        else:
            text, value = yield from read_value(scanner)
            if is_arguments and value:
                waiting = value if isinstance(value, str) else text
            elif key == "name" and not named and isinstance(value, str):
                sink.start(value)
                named = True
        if named and not done and waiting is not None:
            sink.arguments(waiting)
            sink.end()
            done = True
    closed = yield from scanner.take("}")  # After whole arguments, its absence loses nothing.
    if not done:
        if not (named and closed):
            raise MalformedCallError
        sink.arguments("{}")
        sink.end()
