"""Builds one reply from a service's events: detokenises, parses and looks for stop strings."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from rorqual.core.events import Event, Finished, Prefilled, Prefilling, Token
from rorqual.core.request import Request
from rorqual.frontend.detokenizer import Detokenizer, StopScanner
from rorqual.frontend.markup import Markup
from rorqual.frontend.reasoning import ReasoningDisplay
from rorqual.frontend.reply_parser import ReplyParser
from rorqual.frontend.text_tokens import TextToken, TextTokens
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Part, Reasoning, Text, ToolCall

# "length" means that a limit was reached, and "tool_calls" that the model ended a reply with calls.
Finish = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Delta:
    """A delta is what a reply has gained since it was last read, which may be all of it."""

    index: int
    first: bool = False
    parts: list[Part] = field(default_factory=list)  # Neighbours of one kind are joined.
    tokens: list[Token] = field(default_factory=list)  # They may run ahead of the text.
    text_tokens: Sequence[TextToken] = ()  # Those that spell its text, if they have scores.
    prompt_scores: Sequence[Token] = ()  # In the first delta, if they were asked for.
    finish: Finish | None = None
    stop_string: str | None = None  # The one that ended the reply, with "stop".

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def calls(self) -> list[ToolCall]:
        """These are the calls that were finished."""
        return [part.call for part in self.parts if isinstance(part, CallEnd)]


@dataclass(eq=False, repr=False)
class Reply:
    """A reply is the output of one engine request, which a reader takes in deltas."""

    index: int
    request: Request
    detokenizer: Detokenizer
    parser: ReplyParser
    stops: StopScanner
    markup: Markup
    display: ReasoningDisplay
    # It is called once, before a reader can learn that the reply is finished.
    on_end: Callable[["Reply"], None] | None = None

    def __post_init__(self) -> None:
        self.finished = False
        self.cached_tokens: int | None = None  # Known once the prompt is computed.
        self.progress = Prefilling(0, 0)
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0  # Among the output tokens.
        self.first_token_at = self.last_token_at = 0.0  # By time.monotonic().
        self._parts: list[Part] = []
        self._unread_characters = 0  # Of the answer, without any reasoning that is shown as text.
        self._text_tokens = TextTokens(self.markup)
        self._faithful = False
        self._unread = Delta(self.index, first=True)

    @property
    def output_tokens(self) -> int:
        return len(self.token_ids)

    def add(self, event: Event) -> bool:
        """Take in an event, and say whether it gave a reader something new."""
        if isinstance(event, Token):
            self._add_token(event)
        elif isinstance(event, Prefilling):
            self.progress = event
        elif isinstance(event, Prefilled):
            self.cached_tokens = event.cached_tokens
            self._unread.prompt_scores = event.scores
        elif isinstance(event, Finished):
            self._faithful = True
            self._add_parts(self.parser.close(truncated=event.reason == "length"))
            self._finish(event.reason)
        return self.finished or bool(self._unread.parts)

    def read(self) -> Delta:
        delta, self._unread = self._unread, Delta(self.index)
        delta.parts = _joined(_without_abandoned(delta.parts))
        delta.text_tokens = self._text_tokens.read(self._unread_characters, self.finished)
        self._unread_characters = 0
        return delta

    def end(self) -> None:
        """Tell `on_end` that nothing more will come, whether or not the reply is finished."""
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(self)

    def whole(self) -> Delta | None:
        """Give all that was said, if the reply is finished and its tokens say the same."""
        if not (self.finished and (self._faithful or self.stops.found)) or self.parser.cut_off:
            return None
        return Delta(self.index, parts=self._parts, stop_string=self.stops.found)

    def _add_token(self, token: Token) -> None:
        self.last_token_at = time.monotonic()
        if not self.token_ids:
            self.first_token_at = self.last_token_at
        self.token_ids.append(token.id)
        self._unread.tokens.append(token)
        if token.id in self.request.stop_tokens:
            return
        was_reasoning = self.parser.reasoning
        self._text_tokens.add(token, text := self.detokenizer.add(token.id))
        self._add_parts(self.parser.add(text))
        self.reasoning_tokens += was_reasoning or self.parser.reasoning
        if self.stops.found is not None or self.parser.done:
            self._finish("stop")

    def _add_parts(self, parts: Sequence[Part]) -> None:
        """Add parsed parts. Stop strings are looked for only in the text."""
        self._text_tokens.place(parts)
        for part in parts:
            if self.stops.found is not None:
                return
            if isinstance(part, Text):
                self._add_text(self.stops.add(part.text))
            else:
                self._add_text(self.stops.flush())
                self._keep(part)

    def _add_text(self, text: str) -> None:
        if text:
            self._unread_characters += len(text)
            self._keep(Text(text))

    def _keep(self, part: Part) -> None:
        self._parts.append(part)
        self._unread.parts += self.display.show(part)

    def _finish(self, reason: Finish) -> None:
        self._add_text(self.stops.flush())
        if self.stops.found is not None:
            reason = "stop"
        if reason == "stop" and any(isinstance(part, CallEnd) for part in self._parts):
            reason = "tool_calls"
        self._unread.finish = reason
        self._unread.stop_string = self.stops.found if reason == "stop" else None
        self.finished = True
        self.end()


def _without_abandoned(parts: list[Part]) -> list[Part]:
    """Leave out a call that turned out to be text, if none of it has been read yet."""
    start = None
    for place, part in enumerate(parts):
        if isinstance(part, CallStart | CallEnd):
            start = place if isinstance(part, CallStart) else None
        elif isinstance(part, Text) and start is not None:
            return parts[:start] + parts[place:]
    return parts


def _joined(parts: list[Part]) -> list[Part]:
    if len(parts) < 2:
        return parts
    joined: list[Part] = []
    for _, group in groupby(parts, type):
        first, *rest = group
        if isinstance(first, Text | Reasoning | CallArguments):
            texts = (part.text for part in rest if isinstance(part, type(first)))
            first = replace(first, text=first.text + "".join(texts))
        joined.append(first)  # Starts and ends alternate, so they have no such neighbours.
    return joined
