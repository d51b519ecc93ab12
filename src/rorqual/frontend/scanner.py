"""Lets a parser read text that is still arriving, as if it were all there.

A reader is a generator that yields when it needs more text. It never sees where one piece ended and
the next began, so its result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class Scanner:
    def __init__(self, spell: Callable[[str], str] = str) -> None:
        """`spell` says how a marker appears in the text."""
        self.ended = False
        self.truncated = False  # It ended before its writer had finished.
        self._spell = spell
        self._spellings: dict[tuple[str, ...], dict[str, str]] = {}
        self._past: list[str] = []  # In pieces, so that a long text is not copied as it grows.
        self._past_size = 0
        self._text = ""
        self._at = 0

    @property
    def position(self) -> int:
        return self._past_size + self._at

    def feed(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._past_size += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    def close(self, *, truncated: bool = False) -> None:
        self.ended, self.truncated = True, truncated

    def seek(self, position: int) -> None:
        """Go to a position that was reached before."""
        pieces = [self._text]
        while self._past_size > position:
            # Only what is needed of a piece returns, or going back often would make one grow.
            piece = self._past.pop()
            kept = max(len(piece) - (self._past_size - position), 0)
            self._past += [piece[:kept]] if kept else []
            pieces.append(piece[kept:])
            self._past_size -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), position - self._past_size

    def put_back(self, marker: str) -> None:
        """Go back to before the marker that was just consumed."""
        self.seek(self.position - len(self._spell(marker)))

    def since(self, position: int) -> str:
        """Give the text that was consumed from a position on."""
        size = self.position - position
        self.seek(position)
        self._at += size
        return self._text[self._at - size : self._at]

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
        spelled = self._spelled(markers)
        while True:
            for spelling, marker in spelled.items():
                if self._text.startswith(spelling, self._at):
                    self._at += len(spelling)
                    return marker
            if self.ended or not any(map(self._may_begin, spelled)):
                return None
            yield

    def sees(self, *markers: str) -> Reading[bool]:
        """Say whether one of the markers comes next."""
        if marker := (yield from self.take(*markers)):
            self.put_back(marker)
        return bool(marker)

    def take_all(self, *markers: str) -> Reading[bool]:
        """Consume as many of the markers as come next, and the white space before each."""
        start = end = self.position
        while True:
            yield from self.skip_space()
            if not (yield from self.take(*markers)):
                self.seek(end)
                return end > start
            end = self.position

    def run(self, pattern: re.Pattern[str], emit: Emit = len) -> Reading[None]:
        """Consume what a pattern of the form `[...]*` matches."""
        while True:
            match = pattern.match(self._text, self._at)
            assert match
            self._pass_on(match.end(), emit)
            if self._at < len(self._text) or self.ended:
                return
            yield

    def read(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Consume and give what a pattern of the form `[...]*` matches."""
        pieces: list[str] = []
        yield from self.run(pattern, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        return self.read(_SPACE)

    def until(self, markers: Sequence[str], emit: Emit = len) -> Reading[str | None]:
        """Pass on the text before the next marker, and consume both. None means the text ended.

        Only a tail that may still become a marker is held back. No marker may lie inside another.
        """
        spelled = self._spelled(tuple(markers))
        pattern, unfinished, longest = _searches(tuple(spelled))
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
        self._at += len(found[0])
        return spelled[found[0]]

    def _spelled(self, markers: tuple[str, ...]) -> dict[str, str]:
        """Give the markers by their spellings. An empty one stands for none."""
        if markers not in self._spellings:
            self._spellings[markers] = {self._spell(each): each for each in markers if each}
        return self._spellings[markers]

    def _may_begin(self, spelling: str) -> bool:
        left = len(self._text) - self._at
        return left < len(spelling) and spelling.startswith(self._text[self._at :])

    def _pass_on(self, end: int, emit: Emit) -> None:
        text, self._at = self._text[self._at : end], end
        if text:
            emit(text)


@lru_cache(256)
def _searches(spellings: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Give patterns for a spelling and for one that the text ends in, and the greatest length."""
    beginnings = (each[:size] for each in spellings for size in range(1, len(each)))
    return (
        re.compile("|".join(map(re.escape, spellings)) or "(?!)"),
        re.compile(rf"(?:{'|'.join(map(re.escape, beginnings))}|)\Z"),
        max(map(len, spellings), default=0),
    )
