"""Lets a parser read text that is still arriving, as if it were all there.

A reader is a generator that yields when it needs more text. It never sees where one piece ended and
the next began, so its result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class Scanner:
    def __init__(self, spell: Callable[[str], str] = str) -> None:
        """`spell` says how a marker appears in the text."""
        self.ended = False
        self._spell = spell
        self._text = ""
        self._at = 0
        self._mark: int | None = None

    def feed(self, text: str) -> None:
        done = self._at if self._mark is None else self._mark
        self._text = self._text[done:] + text
        self._at -= done
        if self._mark is not None:
            self._mark = 0

    def mark(self) -> None:
        """Keep the text from here on, for `rewind`."""
        self._mark = self._at

    def unmark(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        if self._mark is not None:
            self._at, self._mark = self._mark, None

    def peek(self) -> Reading[str]:
        """Give the next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self) -> Reading[str]:
        char = yield from self.peek()
        self._at += len(char)
        return char

    def take(self, *markers: str) -> Reading[str | None]:
        """Consume the marker that comes next, if one does. None may begin another."""
        spelled = [self._spell(marker) for marker in markers]
        while True:
            for marker, spelling in zip(markers, spelled, strict=True):
                if self._text.startswith(spelling, self._at):
                    self._at += len(spelling)
                    return marker
            if self.ended or not self._may_begin(spelled):
                return None
            yield

    def skip(self, marker: str) -> Reading[None]:
        """Consume a marker if it comes next, or as much of it as there is at the end."""
        if not (yield from self.take(marker)) and self._may_begin([self._spell(marker)]):
            self._at = len(self._text)

    def run(self, pattern: re.Pattern[str], emit: Emit = len) -> Reading[None]:
        """Consume what a pattern of the form `[...]*` matches."""
        while True:
            match = pattern.match(self._text, self._at)
            assert match
            self._pass_on(match.end(), emit)
            if self._at < len(self._text) or self.ended:
                return
            yield

    def skip_space(self) -> Reading[None]:
        return self.run(_SPACE)

    def until(self, markers: Sequence[str], emit: Emit = len) -> Reading[str | None]:
        """Pass on the text before the next marker, and consume both. None means the text ended.

        Only a tail that may still become a marker is held back. No marker may lie inside another.
        """
        spelled = {self._spell(marker): marker for marker in markers}
        pattern = re.compile("|".join(map(re.escape, spelled)) or "(?!)")
        beginnings = (each[:size] for each in spelled for size in range(1, len(each)))
        unfinished = re.compile(rf"(?:{'|'.join(map(re.escape, beginnings))}|)\Z")
        longest = max(map(len, spelled), default=0)
        while not (found := pattern.search(self._text, self._at)):
            tail = unfinished.search(self._text, max(self._at, len(self._text) - longest))
            assert tail
            if self.ended:
                # The tail was text after all, unless it holds a control token's stand-in.
                self._pass_on(tail.end() if tail[0].isascii() else tail.start(), emit)
                self._at = tail.end()
                return None
            self._pass_on(tail.start(), emit)
            yield
        self._pass_on(found.start(), emit)
        self._at = found.end()
        return spelled[found[0]]

    def _may_begin(self, spellings: Sequence[str]) -> bool:
        left = len(self._text) - self._at
        return any(left < len(s) and s.startswith(self._text[self._at :]) for s in spellings)

    def _pass_on(self, end: int, emit: Emit) -> None:
        text, self._at = self._text[self._at : end], end
        if text:
            emit(text)
