"""Calls as JSON objects with a name and arguments: Hermes, Granite, Llama 3, Mistral, Nemotron."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, ToolParser, expect, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.signatures import Signature
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError
from rorqual.frontend.tool_parsers.values import WORD, ValueReader

_SEPARATORS = re.compile(r"[,;} \t\r\n]*")
_QUOTES = ValueReader.quotes
_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")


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
    escapes = True

    def __post_init__(self) -> None:
        self.markup = (*self.openers, self.closer) if self.closer else self.openers
        if self.bare:
            self.heads = [
                (f'{{{kind}"name": "'.replace(" ", gap), f'",{gap}"{self.arguments_key}"')
                for kind in ("", '"type": "function", ')
                for gap in (" ", "")
            ]

    def leads(self, names: Sequence[str]) -> tuple[str, ...]:
        return ("[", "{") if self.listed else ("{",)

    def write(self, calls: Calls) -> str:
        objects = [dump_json({"name": name, self.arguments_key: given}) for name, given in calls]
        opener, pad = "" if self.bare else self.openers[0], self.padding
        if self.listed:
            return f"{opener}[{', '.join(objects)}]{self.closer}"
        if self.closer:
            return "\n".join(f"{opener}{pad}{each}{pad}{self.closer}" for each in objects)
        return opener + "; ".join(objects)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        yield from scanner.take_all("[")
        while True:
            yield from read_object(scanner, sink)
            end = scanner.position
            yield from scanner.run(_SEPARATORS)
            if (char := (yield from scanner.peek())) != "{":
                break
        if char not in ("]", ""):
            scanner.seek(end)

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            name = tool.full_name
            heads = [f"{start}{name}{end}:{gap}" for start, end in self.heads for gap in (" ", "")]
            usual = f'{{"name": {dump_json(name)}, "{self.arguments_key}": '
            return f'{lark.one_of(heads or [usual])} {lark.arguments(tool)} "}}"'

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


def read_object(scanner: Scanner, sink: CallSink, *, wrapped: bool = False) -> Reading[None]:
    """Read one call's object. Its name may come before its arguments, or after them."""
    yield from expect(scanner, "{")
    signature: Signature | None = None
    early: list[str] = []  # Arguments that wait for the name.
    others: set[str] = set()
    has_arguments = False
    while key := (yield from _read_key(scanner)):
        if key == "function" and not (signature or wrapped) and (yield from scanner.sees("{")):
            yield from read_object(scanner, sink, wrapped=True)  # As OpenAI's API writes it.
            return
        if key in ("name", "function") and not signature:
            quote = yield from expect(scanner, *_QUOTES)
            name = yield from read_word(scanner)
            yield from expect(scanner, quote)
            signature = sink.start(name)
            if has_arguments:
                sink.arguments("".join(early))
                sink.end()
        elif key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
            if signature:
                yield from ValueReader(scanner, sink.arguments, sink.guess).arguments()
                sink.end()
            else:
                yield from ValueReader(scanner, early.append).arguments()
        elif key in _IDLE_KEYS or (signature and not signature.takes(key) and key != "name"):
            others.add(key)
            yield from ValueReader(scanner, len).value()
        else:  # It may be a parameter that stands outside the arguments.
            raise MalformedCallError
        if not (yield from scanner.take_all(",")):
            break
    closed = yield from scanner.take_all("}")
    if not signature or ("description" in others and not sink.opened):  # That is a definition.
        raise MalformedCallError
    if not has_arguments:
        has_strays = others - {*_IDLE_KEYS} or others & signature.parameters.keys()
        if has_strays or not (closed and (sink.opened or not sink.free)):
            raise MalformedCallError
        sink.arguments("{}")
    elif not closed:
        sink.guess()
    sink.end()


def _read_key(scanner: Scanner) -> Reading[str]:
    """Read a key and its colon, if one comes next."""
    yield from scanner.skip_space()
    quote = yield from scanner.take(*_QUOTES)
    if not (key := (yield from scanner.read(WORD))) and not quote:
        return ""
    if not key or (quote and not (yield from scanner.take(quote))):
        raise MalformedCallError
    yield from expect(scanner, ":")
    yield from scanner.skip_space()
    return key
