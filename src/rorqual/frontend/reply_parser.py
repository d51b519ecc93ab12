"""Parses a reply's text into reasoning, answer and tool calls, as it arrives."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from rorqual.frontend.conversation import Tool
from rorqual.frontend.markup import Markup, Thinking
from rorqual.frontend.prose import Prose
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers import harmony
from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.frontend.tool_parsers.signatures import Signatures
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError, SurplusCallError
from rorqual.prompt.parts import CallStart, Part, Reasoning, Text

_NEWLINES = re.compile(r"\n*")

# Where the prompt leaves the model. With "either", it opens its reasoning itself or has none.
Start = Literal["reasoning", "either", "answer"]

# What a trial finds at an opener: no call, one that breaks, calls that text follows, or calls with
# which the reply ends.
_Finding = Literal["mention", "broken", "shown", "last"]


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


class ReplyParser:
    """The parser gives the same parts, once neighbours are joined, however text is divided.

    It decides where calls count. In reasoning, in code and in mid-sentence, a model mostly drafts
    or shows them, so there they count only if the reply ends with them. A trial finds that out.
    """

    def __init__(self, spec: ReplySpec) -> None:
        self.reasoning = spec.start == "reasoning"
        self.cut_off = False  # The reply was truncated inside a call.
        self.done = False  # Nothing that follows would count.
        self._spec = spec
        self._markup = spec.markup
        self._scanner = Scanner(spec.markup.as_parsed)
        self._signatures = Signatures(spec.tools)
        self._sink = CallSink(
            self._scanner, spec.markup, self._signatures, self._add_call_part, spec.parallel
        )
        self._prose = Prose()
        self._parts: list[Part] = []
        self._newlines = 0  # Held back, since those before a marker are dropped.
        self._spoke = False
        self._tried = 0  # Trials have read this far. No text is tried twice, so time is linear.
        # A stray end of reasoning is dropped, if it is known not to be text.
        closer = spec.thinking.closer if spec.thinking else ""
        self._stray = closer if closer in spec.markup.ids else ""
        self._reader = self._read()

    def add(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def close(self, *, truncated: bool) -> list[Part]:
        """End the text. `truncated` says that the model was stopped before it had finished."""
        self._scanner.close(truncated=truncated)
        return self.add("")

    def _read(self) -> Reading[None]:
        with suppress(SurplusCallError):
            if self._spec.thinking is harmony.ANALYSIS:
                yield from self._read_messages()
            else:
                yield from self._reason()
                yield from self._answer()
        self.done = True

    def _read_messages(self) -> Reading[None]:
        """Read Harmony's messages while they are the assistant's, as far as the first call."""
        scanner, said, names = self._scanner, set[harmony.Kind](), list(self._spec.tools)
        kind: harmony.Kind | None = "answer"
        if self._spec.start != "either":
            kind = self._spec.start
        elif (yield from scanner.sees(*harmony.HEADER_STARTS)):
            kind = yield from harmony.read_header(scanner, names)
        while kind and kind != "call":
            self.reasoning = kind == "reasoning"
            if not (yield from harmony.read_body(scanner, self._message_emitter(kind, said))):
                return
            self._sink.begin(scanner.position)
            kind = yield from harmony.read_header(scanner, names)
        self.reasoning = False
        if kind:
            self._newlines = 2 * ("answer" in said)
            tool_parser, recipient = self._spec.tool_parser, scanner.position
            if tool_parser and (yield from self._read_block(tool_parser)):
                yield from scanner.until((harmony.END,))
            elif not self.cut_off:
                scanner.seek(recipient)
                yield from scanner.until((harmony.END,), self._write_markup)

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

    def _reason(self) -> Reading[None]:
        """Read the reasoning, as far as its closer or the calls that take the closer's place."""
        scanner = self._scanner
        thinking, tool_parser = self._spec.thinking, self._spec.tool_parser
        if thinking and self._spec.start == "either":
            yield from scanner.skip_space()
            self.reasoning = bool((yield from scanner.take(thinking.opener)))
            if not self.reasoning:
                scanner.seek(0)
        if not (thinking and self.reasoning):
            return
        yield from scanner.run(_NEWLINES)
        markers = (thinking.closer, *(tool_parser.starts if tool_parser else ()))
        while marker := (yield from scanner.until(markers, self._think)):
            if marker == thinking.closer or not tool_parser:
                break
            scanner.put_back(marker)
            if (yield from self._ends_reasoning(tool_parser, thinking.closer)):
                self._stray = thinking.closer
                break
            yield from scanner.take(marker)
            self._think(marker)
        self.reasoning, self._newlines, self._tried = False, 0, 0
        yield from scanner.run(_NEWLINES)

    def _ends_reasoning(self, tool_parser: ToolParser, closer: str) -> Reading[bool]:
        """Say whether the calls ahead are all that the reply has for an answer."""
        scanner, start = self._scanner, self._scanner.position
        finding = yield from self._try(tool_parser, closer)
        if finding == "broken":
            scanner.seek(start)
            yield from scanner.until((closer,))
            yield from scanner.skip_space()
            self._tried = max(self._tried, scanner.position)
            if not (yield from scanner.peek()):
                finding = "last"
        scanner.seek(start)
        return finding == "last" and not scanner.truncated

    def _answer(self) -> Reading[None]:
        scanner, tool_parser = self._scanner, self._spec.tool_parser
        if not tool_parser:
            while (yield from scanner.until([self._stray] * (not self._spec.formatted), self._say)):
                pass
            return
        leads, markers = tool_parser.leads(list(self._spec.tools)), [self._stray]
        if self._spec.formatted:
            leads, markers = leads if tool_parser.bare else (), []
        else:
            markers += [*tool_parser.starts, "\n" if leads else ""]
        yield from self._read_calls(tool_parser, leads, first=True)
        while marker := (yield from scanner.until(markers, self._write)):
            if marker == "\n":
                self._write(marker)
                if not self._prose.in_code and (yield from scanner.sees(*leads)):
                    yield from self._read_calls(tool_parser, leads)
            elif marker != self._stray:
                scanner.put_back(marker)
                if not (self._prose.quotes and (yield from self._read_quoted(tool_parser, marker))):
                    yield from self._read_calls(tool_parser, leads)
        if not self.cut_off:
            self._say("\n" * self._newlines)

    def _read_quoted(self, tool_parser: ToolParser, marker: str) -> Reading[bool]:
        """Pass on the markup ahead as text, unless it is calls with which the reply ends."""
        scanner, start = self._scanner, self._scanner.position
        finding = yield from self._try(tool_parser, self._stray)
        if scanner.truncated:
            is_call = finding in ("broken", "last") and not self._prose.in_code
        else:
            is_call = finding == "last"
        if is_call and marker in tool_parser.openers:
            scanner.seek(start)
            return False
        if finding in ("mention", "broken"):
            scanner.seek(start)
            yield from scanner.take(marker)
        self._write_markup(scanner.since(start))
        return True

    def _try(self, tool_parser: ToolParser, closer: str) -> Reading[_Finding]:
        """Read the calls ahead without passing them on. A closer of reasoning may follow them."""
        scanner = self._scanner
        if scanner.position < self._tried:
            return "mention"
        sink = CallSink(scanner, self._markup, self._signatures)
        try:
            while (yield from scanner.sees(*tool_parser.starts)):
                # No grammar holds in reasoning.
                sink.begin(scanner.position, free=self.reasoning)
                yield from tool_parser.read_block(scanner, sink, closer)
                yield from scanner.skip_space()
        except MalformedCallError:
            return "broken" if sink.named else "mention"
        finally:
            self._tried = scanner.position
        yield from scanner.take_all(closer)
        yield from scanner.skip_space()
        return "shown" if (yield from scanner.peek()) else "last"

    def _read_calls(
        self, tool_parser: ToolParser, leads: tuple[str, ...], *, first: bool = False
    ) -> Reading[None]:
        """Read the calls that come next, past white space. `first` says that no text came yet."""
        scanner, sink, called = self._scanner, self._sink, False
        while True:
            start = scanner.position
            yield from scanner.skip_space()
            if not (yield from scanner.sees(*tool_parser.starts, *leads)):
                break
            is_opened = yield from scanner.sees(*tool_parser.openers)
            is_held = is_opened or (first and (yield from self._may_be_bare(tool_parser)))
            sink.begin(start, free=not is_held)
            if called := (yield from self._read_block(tool_parser)):
                self._prose.add("\n")
                self._newlines = int(self._spoke)  # Text on both sides must not run together.
            elif self.cut_off or not (yield from self._pass_broken(tool_parser, start)):
                return
        if not called:
            scanner.seek(start)
        elif tool_parser.ends_reply:
            self._newlines = 0
            yield from scanner.until(())
        else:
            yield from scanner.take_all(self._stray)
            yield from scanner.skip_space()
            self._newlines *= bool((yield from scanner.peek()))

    def _may_be_bare(self, tool_parser: ToolParser) -> Reading[bool]:
        """Say whether a call needs no opener here. A grammar takes other spellings for text."""
        tools = self._spec.tools
        if not (tool_parser.bare and any(tool.strict for tool in tools.values())):
            return tool_parser.bare
        heads = (start + name + end for start, end in tool_parser.heads for name in tools)
        return (yield from self._scanner.sees(*heads))

    def _read_block(self, tool_parser: ToolParser) -> Reading[bool]:
        """Read what one opener begins, and say whether all of it was calls."""
        scanner, sink = self._scanner, self._sink
        try:
            yield from tool_parser.read_block(scanner, sink, self._stray)
        except MalformedCallError:
            if scanner.truncated and (sink.opened or sink.named):
                self.cut_off = True
                sink.cut_off()
                yield from scanner.until(())
            return False
        return True

    def _pass_broken(self, tool_parser: ToolParser, start: int) -> Reading[bool]:
        """Pass on as text what failed to be a call, and say whether another surely begins next.

        What looks like a later call may stand in a value of this one. So the rest of the reply is
        text, unless the next opener comes straight after this call's closer.
        """
        scanner, sink, spelled = self._scanner, self._sink, self._markup.as_parsed
        self._newlines += bool(sink.abandoned and self._spoke and not self._newlines)
        self._write_markup(scanner.since(sink.unread))
        opener = spelled(tool_parser.openers[0])
        is_mention = not sink.opened or scanner.since(start).lstrip().startswith(opener + " ")
        if is_mention and (tool_parser.escapes or not sink.named):
            return False
        if marker := (yield from scanner.until(tool_parser.openers, self._write_markup)):
            scanner.put_back(marker)
            text = scanner.since(start).strip().removeprefix(opener)
            is_closed = tool_parser.closer and text.endswith(spelled(tool_parser.closer))
            if is_closed and opener not in text and not sink.abandoned:
                sink.distrust(*tool_parser.tags)
                return True
            yield from scanner.until((), self._write_markup)
        return False

    def _add_call_part(self, part: Part) -> None:
        if isinstance(part, CallStart):
            self._newlines = 0
        self._parts.append(part)

    def _think(self, text: str) -> None:
        self._emit(Reasoning, self._markup.show(text))

    def _write(self, text: str) -> None:
        self._prose.add(text := self._markup.show(text))
        self._emit(Text, text)

    def _write_markup(self, text: str) -> None:
        """Write what is no call as the model wrote it, with its special tokens spelled out."""
        self._write(self._markup.spell_out(text))

    def _emit(self, kind: type[Text | Reasoning], text: str) -> None:
        if kept := text.rstrip("\n"):
            self._parts.append(kind("\n" * self._newlines + kept))
            self._spoke |= kind is Text
            self._newlines = 0
        self._newlines += len(text) - len(kept)

    def _say(self, text: str) -> None:
        if text := self._markup.show(text):
            self._parts.append(Text(text))
