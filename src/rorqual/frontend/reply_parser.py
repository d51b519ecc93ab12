"""Parses a reply's text into reasoning, answer and tool calls, as it arrives."""

import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from rorqual.frontend.conversation import Tool
from rorqual.frontend.markup import Markup, Thinking
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers import harmony
from rorqual.frontend.tool_parsers.base import MalformedCallError, ToolParser
from rorqual.frontend.tool_parsers.json_text import parse_json
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Part, Reasoning, Text, ToolCall

_NEWLINES = re.compile(r"\n*")
_HALF_PAIR = re.compile(r"[\ud800-\udfff]")
_NAME = re.compile(r"[^\s\"\ud800-\udfff]{1,256}")

# Where the prompt leaves the model. With "either", it opens its reasoning itself or has none.
Start = Literal["reasoning", "either", "answer"]


@dataclass(frozen=True, slots=True)
class ReplySpec:
    """This says what a reply may hold. By default, it is all text."""

    markup: Markup
    thinking: Thinking | None = None
    start: Start = "answer"
    tool_parser: ToolParser | None = None  # None if no tool may be called.
    tools: Mapping[str, Tool] = field(default_factory=dict)  # By full name.
    parallel: bool = True
    formatted: bool = False  # The answer follows a format, so a marker inside it is data.


class _SurplusCallError(Exception):
    pass


class ReplyParser:
    """The parser gives the same parts, once neighbours are joined, however text is divided."""

    def __init__(self, spec: ReplySpec) -> None:
        self.reasoning = spec.start == "reasoning"
        self.calls = 0  # Finished ones.
        self.cut_off = False  # The reply ended inside a call, or the call's arguments broke.
        self.done = False  # Nothing that follows would count.
        self._spec = spec
        self._markup = spec.markup
        self._scanner = Scanner(spec.markup.as_parsed)
        self._parts: list[Part] = []
        self._newlines = ""  # Held back, since those before a marker are dropped.
        self._spoke = self._truncated = False
        self._opener: str | None = None  # Of the calls being read.
        self._call: ToolCall | None = None
        self._arguments: list[str] = []
        self._reader = self._read()

    def add(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def close(self, *, truncated: bool) -> list[Part]:
        """End the text. `truncated` says that the model was stopped before it had finished."""
        self._scanner.ended = True
        self._truncated = truncated
        return self.add("")

    def start(self, name: str) -> Tool:
        tool = self._spec.tools.get(name)
        # A call to an unknown tool is the client's to refuse. Without an opener it is just JSON.
        if not (tool or (self._opener and _NAME.fullmatch(name))):
            raise MalformedCallError
        if self.calls and not self._spec.parallel:
            raise _SurplusCallError
        tool = tool or Tool(name)
        call_id = f"call_{self.calls:03}_{secrets.token_hex(10)}"
        self._call = ToolCall(call_id, tool.name, "", tool.namespace, tool.custom)
        self._newlines = ""
        self._scanner.unmark()
        self._parts.append(CallStart(self.calls, self._call))
        return tool

    def arguments(self, text: str) -> None:
        assert self._call
        # Arguments that came as a string were unescaped, and may hold what UTF-8 cannot.
        text = _HALF_PAIR.sub("\ufffd", self._markup.spell_out(text))
        self._arguments.append(text)
        if text and not self._call.custom:
            self._parts.append(CallArguments(self.calls, text))

    def end(self) -> None:
        assert self._call
        text = "".join(self._arguments)
        try:
            given = parse_json(text)
        except ValueError:
            given = None
        if not isinstance(given, dict):
            raise MalformedCallError
        if self._call.custom and (text := _free_text(given, text)):
            self._parts.append(CallArguments(self.calls, text))
        self._parts.append(CallEnd(self.calls, replace(self._call, arguments=text)))
        self.calls += 1
        self._call, self._arguments = None, []
        self._scanner.mark()

    def _read(self) -> Reading[None]:
        with suppress(_SurplusCallError):
            if self._spec.thinking is harmony.ANALYSIS:
                yield from self._read_messages()
            else:
                yield from self._answer((yield from self._reason()))
        self.done = True

    def _read_messages(self) -> Reading[None]:
        """Read Harmony's messages while they are the assistant's, as far as the first call."""
        scanner, said = self._scanner, set[harmony.Kind]()
        kind = yield from self._first_kind()
        while kind and kind != "call":
            self.reasoning = kind == "reasoning"
            emit = self._message_emitter(kind, said)
            yield from scanner.until((harmony.END,), emit)
            yield from scanner.skip_space()
            if not (yield from scanner.take(harmony.ASSISTANT)):
                return
            kind = yield from harmony.read_header(scanner)
        self.reasoning = False
        if kind and (tool_parser := self._spec.tool_parser):
            self._opener = harmony.RECIPIENT
            try:
                yield from tool_parser.read(scanner, self)
            except MalformedCallError:
                self.cut_off = True
                return
        yield from scanner.until((harmony.END,))

    def _first_kind(self) -> Reading[harmony.Kind | None]:
        if self._spec.start != "either":
            return self._spec.start
        self._scanner.mark()
        has_header = yield from self._scanner.take(harmony.CHANNEL, " to=")
        self._scanner.rewind()
        return (yield from harmony.read_header(self._scanner)) if has_header else "answer"

    def _message_emitter(self, kind: harmony.Kind, said: set[harmony.Kind]) -> Emit:
        """Emit one message as a paragraph. Reasoning that follows text is dropped."""
        gap = "\n\n" if kind in said else ""

        def emit(text: str) -> None:
            nonlocal gap
            if (text := self._markup.show(text)) and (kind == "answer" or "answer" not in said):
                self._parts.append((Text if kind == "answer" else Reasoning)(gap + text))
                said.add(kind)
                gap = ""

        return emit

    def _reason(self) -> Reading[str | None]:
        """Read the reasoning. Return the opener of calls, if that is what ended it."""
        scanner = self._scanner
        thinking, tool_parser = self._spec.thinking, self._spec.tool_parser
        if thinking and self._spec.start == "either":
            scanner.mark()
            yield from scanner.skip_space()
            self.reasoning = bool((yield from scanner.take(thinking.opener)))
            if not self.reasoning:
                scanner.rewind()
            scanner.unmark()
        if not (thinking and self.reasoning):
            return None
        yield from scanner.run(_NEWLINES)
        openers = tool_parser.openers if tool_parser and tool_parser.ends_reasoning else ()
        end = yield from scanner.until((thinking.closer, *openers), self._emitter(Reasoning))
        self.reasoning, self._newlines = False, ""
        yield from scanner.run(_NEWLINES)
        return None if end == thinking.closer else end

    def _answer(self, opener: str | None) -> Reading[None]:
        scanner = self._scanner
        thinking, tool_parser = self._spec.thinking, self._spec.tool_parser
        openers = tool_parser.openers if tool_parser else ()
        if tool_parser and opener is None:
            opener = yield from self._leading_opener(tool_parser)
        # A stray end of reasoning is dropped, if it is known not to be text.
        strays = [thinking.closer] if thinking and thinking.closer in self._markup.ids else []
        markers = () if self._spec.formatted else (*openers, *strays)
        emit = self._emitter(Text) if tool_parser else self._say
        while True:
            if tool_parser and opener is not None and opener not in strays:
                yield from self._read_calls(tool_parser, opener)
            if self.cut_off:
                return
            if (opener := (yield from scanner.until(markers, emit))) is None:
                self._say(self._newlines)
                return

    def _leading_opener(self, tool_parser: ToolParser) -> Reading[str | None]:
        """Read an opener that begins the answer, past white space. For bare calls it is empty."""
        scanner = self._scanner
        scanner.mark()
        yield from scanner.skip_space()
        opener = yield from scanner.take(*tool_parser.openers)
        if opener is None:
            bare = tool_parser.bare and (yield from scanner.peek()) == "{"
            scanner.rewind()
            return "" if bare else None
        return opener

    def _read_calls(self, tool_parser: ToolParser, opener: str) -> Reading[None]:
        scanner, before, self._opener = self._scanner, self.calls, opener
        scanner.mark()
        try:
            yield from tool_parser.read(scanner, self)
        except MalformedCallError:
            at_end = not (yield from scanner.peek())
            if self._call or (at_end and opener and self._truncated):
                self.cut_off = True
            elif self.calls == before or not at_end:  # It was text after all.
                scanner.rewind()
                if self.calls == before:
                    self._emitter(Text)(self._markup.as_parsed(opener))
        else:
            scanner.unmark()
            yield from scanner.skip_space()
            if self._spoke and (yield from scanner.peek()):
                self._newlines = "\n"  # Text on both sides of calls must not run together.

    def _emitter(self, kind: type[Text | Reasoning]) -> Callable[[str], None]:
        def emit(text: str) -> None:
            text = self._newlines + self._markup.show(text)
            kept = text.rstrip("\n")
            self._newlines = text[len(kept) :]
            if kept:
                self._parts.append(kind(kept))
                self._spoke |= kind is Text

        return emit

    def _say(self, text: str) -> None:
        if text := self._markup.show(text):
            self._parts.append(Text(text))


def _free_text(given: Mapping[str, object], written: str) -> str:
    """Give a custom tool's text from its one string parameter, which a model may misname."""
    text = given.get("input", next(iter(given.values())) if len(given) == 1 else None)
    return text.encode(errors="replace").decode() if isinstance(text, str) else written
