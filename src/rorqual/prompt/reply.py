"""One reply, as it grows from a service's events."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from rorqual.events import Event, Finished, Prefilled, Token
from rorqual.prompt.conversation import ToolCall
from rorqual.prompt.detokenizer import Detokenizer
from rorqual.prompt.parts import CallEnd, Part, Reasoning, Text
from rorqual.prompt.stops import StopScanner
from rorqual.request import Request

# "tool_calls" means that there are calls and that every one is whole. A reply that ends inside a
# call gives "length".
Finish = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Delta:
    """What a reply has gained since it was last read. Read only at its end, that is all of it."""

    index: int
    first: bool = False
    parts: list[Part] = field(default_factory=list)  # Neighbours of one kind are joined.
    tokens: list[Token] = field(default_factory=list)  # They may run ahead of the text.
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
        """Those that were finished."""
        return [part.call for part in self.parts if isinstance(part, CallEnd)]


class Reply:
    def __init__(
        self, index: int, request: Request, detokenizer: Detokenizer, stops: StopScanner
    ) -> None:
        self.request = request
        self.finished = False
        self.cached_tokens: int | None = None  # Known once the prompt is computed.
        self.output_tokens = 0
        self.reasoning_tokens = 0  # Among the output tokens.
        self.first_token_at = self.last_token_at = 0.0  # By time.monotonic().
        self._detokenizer = detokenizer
        self._stops = stops
        self._unread = Delta(index, first=True)

    def add(self, event: Event) -> bool:
        """Take in an event, and say whether it gave a reader something new."""
        if isinstance(event, Token):
            return self._add_token(event)
        if isinstance(event, Prefilled):
            self.cached_tokens = event.cached_tokens
            self._unread.prompt_scores = event.scores
        elif isinstance(event, Finished):
            self._finish(event.reason)
        return self.finished

    def read(self) -> Delta:
        delta, self._unread = self._unread, Delta(self._unread.index)
        return delta

    def _add_token(self, token: Token) -> bool:
        self.last_token_at = time.monotonic()
        if not self.output_tokens:
            self.first_token_at = self.last_token_at
        self.output_tokens += 1
        self._unread.tokens.append(token)
        if token.id in self.request.stop_tokens:
            return False
        text = self._stops.add(self._detokenizer.add(token.id))
        self._add_text(text)
        if self._stops.found is not None:
            self._finish("stop")
        return bool(text) or self.finished

    def _add_text(self, text: str) -> None:
        if text:
            self._unread.parts = [Text(self._unread.text + text)]

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self._add_text(self._stops.flush())
        self._unread.stop_string = self._stops.found
        self._unread.finish = reason
        self.finished = True
