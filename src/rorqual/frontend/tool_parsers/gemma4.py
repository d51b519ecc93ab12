"""Gemma 4's form: bare keys, and a token at each end of a string, which is left unescaped.

<|tool_call>call:NAME{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.grammars.schemas import Schema, parameters_of, plain_strings
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, expect, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json, escape
from rorqual.frontend.tool_parsers.literals import LiteralToolParser
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError
from rorqual.frontend.tool_parsers.values import SCALAR, WORD, ValueReader

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
CALL = f"{_OPENER}call:"


class _GemmaReader(ValueReader):
    """This also makes up for either quote of a parameter's string, which Gemma often leaves out."""

    quotes = (_QUOTE, '"', "'")
    is_json = False

    def scalar(self, parameter: str | None) -> Reading[None]:
        scanner, start = self.scanner, self.scanner.position
        is_scalar = re.fullmatch(SCALAR, (yield from scanner.read(WORD)))
        yield from scanner.skip_space()
        ends = not (yield from scanner.peek()) or (yield from scanner.sees(*",}]", _CLOSER))
        scanner.seek(start)
        if (is_scalar and ends) or parameter is None:
            yield from super().scalar(parameter)
            return
        if scanner.since(start - 1).isspace():  # It may or may not be part of the string.
            raise MalformedCallError
        pieces: list[str] = []
        if (yield from scanner.until((_QUOTE, _CLOSER), pieces.append)) != _QUOTE:
            raise MalformedCallError
        self._guess()
        self.emit(dump_json("".join(pieces)))

    def string(self, quote: str, emit: Emit, parameter: str | None) -> Reading[None]:
        if quote != _QUOTE:
            yield from super().string(quote, emit, parameter)
            return
        scanner, has_key = self.scanner, False
        markers = (_QUOTE,) if parameter is None else (_QUOTE, ",", "}")
        while marker := (yield from scanner.until(markers, lambda text: emit(escape(text)))):
            if marker == _QUOTE:
                return
            after, is_unclosed = scanner.position, False
            if marker == "}" and (yield from scanner.take(_QUOTE)):
                yield from scanner.skip_space()
                if not (yield from scanner.sees(",", "}")):  # The two may have changed places.
                    break
            elif marker == "}" and (yield from scanner.take(_CLOSER)):
                is_unclosed = not ((yield from scanner.peek()) or scanner.truncated)
            elif marker == "," and (key := (yield from self._read_key())):
                is_wanted = self.signature and self.signature.takes(key) and key not in self.given
                if is_wanted and (yield from scanner.take(_QUOTE)):
                    is_unclosed = not (yield from scanner.sees(",", "}"))
                has_key |= not is_unclosed
            scanner.seek(after)
            if is_unclosed and not has_key:  # A key in the text may be where the string ended.
                scanner.put_back(marker)
                self._guess()
                return
            emit(marker)
        raise MalformedCallError

    def _read_key(self) -> Reading[str]:
        yield from self.scanner.skip_space()
        key = yield from self.scanner.read(WORD)
        return key if (yield from self.scanner.take(":")) else ""

    def _guess(self) -> None:
        assert self.guess
        self.guess()


class Gemma4ToolParser(LiteralToolParser):
    name = "gemma4"
    openers = (_OPENER,)
    closer = _CLOSER
    markup = (_OPENER, _CLOSER, _QUOTE, "<|channel>")
    stops = ("<|tool_response>",)
    assign, comma = ":", ","

    def leads(self, names: Sequence[str]) -> tuple[str, ...]:
        return ("call:",)

    def write(self, calls: Calls) -> str:
        return "".join(f"{CALL}{name}{self.write_value(given)}{_CLOSER}" for name, given in calls)

    def write_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{{{self.write_members(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write_value, value))}]"
        return _QUOTE + value + _QUOTE if isinstance(value, str) else dump_json(value)

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        is_marked = yield from scanner.take_all("call:")
        name = yield from read_word(scanner)
        yield from expect(scanner, "{")
        yield from _GemmaReader.read_call(scanner, sink, name)
        if not is_marked:
            sink.guess()

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            # The template shows parameters in this order, so the model writes them in it.
            parameters = sorted(parameters_of(tool), key=lambda each: (each.name or "").lower())
            head = lark.text(f"call:{tool.full_name}{{")
            return f"{head} {self.members_rule(lark, parameters)}"

        call = lark.rule(f"{lark.rule(*map(one, tools))} {lark.marker('}' + _CLOSER)}")
        return lark.rule(f"{call} ({lark.marker(_OPENER)} {call})*") if parallel else call

    def string_rule(self, lark: Lark) -> str:
        return lark.rule(f"{lark.marker(_QUOTE)} {lark.through(_QUOTE)}")

    def schema_rule(self, lark: Lark, schema: Schema) -> str:
        if not (strings := plain_strings(schema)):
            return lark.json(schema)
        string = self.string_rule(lark)
        if strings.choices:
            string = f"{lark.marker(_QUOTE)} {lark.one_of(strings.choices, _QUOTE)}"
        return lark.rule(string, *['"null"'] * strings.nullable)
