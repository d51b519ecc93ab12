"""Finds the tokens that spell a reply's text, among those of its reasoning, markers and calls."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rorqual.core.events import Token
from rorqual.frontend.markup import Markup
from rorqual.prompt.parts import Part, Text

_LOOK_BACK = 32  # Tokens. The parser may hold the start of a text while it gives what came before.


class TextToken(NamedTuple):
    offset: int  # Of its first character, in all of the reply's text.
    token: Token


class TextTokens:
    """This matches the parser's text with the tokens that it was read from.

    The parser and the stop strings both hold text back, and drop some. So a token counts only once
    a character of it has reached the reader. Part of a character goes with the rest of it.
    """

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._unplaced: list[tuple[Token | None, str]] = []  # None for the rest of a placed one.
        self._placed: deque[TextToken] = deque()
        self._parsed = self._read = 0  # Characters of text.
        self._last: Part | None = None

    def add(self, token: Token, text: str) -> None:
        """Note a token with what it decodes to, if it has a log-probability to report."""
        if token.logprob is not None and ((shown := self._markup.show(text)) or not text):
            self._unplaced.append((token, shown))

    def place(self, parts: Sequence[Part]) -> None:
        """Note what the parser has made of the tokens so far."""
        for part in parts:
            if isinstance(part, Text):
                if self._unplaced:
                    self._place(part.text)
                self._parsed += len(part.text)
            self._last = part
        if parts and not isinstance(self._last, Text):
            del self._unplaced[:-_LOOK_BACK]

    def read(self, characters: int, finished: bool) -> list[TextToken]:
        """Give the tokens that begin in the next characters of the text."""
        self._read += characters
        tokens = []
        while self._placed and self._placed[0].offset < self._read:
            tokens.append(self._placed.popleft())
        ends_in_text = (
            finished and self._read == self._parsed and isinstance(self._last, Text | None)
        )
        if ends_in_text and not any(text for _, text in self._unplaced):  # As half a character is.
            tokens += [TextToken(self._read, token) for token, _ in self._unplaced if token]
            self._unplaced.clear()
        return tokens

    def _place(self, text: str) -> None:
        start, end = self._span(text)
        at, rest = 0, list[tuple[Token | None, str]]()
        for token, piece in self._unplaced:
            if at >= end:
                rest.append((token, piece))
            elif at >= start or at + len(piece) > start:
                if token:
                    offset = min(max(at - start, 0), len(text) - 1)
                    self._placed.append(TextToken(self._parsed + offset, token))
                if at + len(piece) > end:
                    rest.append((None, piece[end - at :]))
            at += len(piece)
        self._unplaced = rest

    def _span(self, text: str) -> tuple[int, int]:
        """Find a text in the unplaced tokens. One that does not carry on is among the latest."""
        written = "".join(piece for _, piece in self._unplaced)
        if isinstance(self._last, Text) and written.startswith(text):
            return 0, len(text)
        for sought in (text, text.lstrip("\n")):  # The parser may put line breaks before a text.
            if sought and (start := written.rfind(sought)) >= 0:
                return start, start + len(sought)
        return max(len(written) - len(text), 0), len(written)
