"""Turns a reply's tokens into text as they come, and finds where that text must stop."""

import codecs
import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rorqual.frontend.tokenizer import Tokenizer


class Detokenizer:
    """A detokenizer turns tokens into text, one at a time.

    It holds back the bytes of an unfinished character; if the tokens end there, they are lost.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        new_text: bool,
        show_special: bool = False,
        stand_ins: Mapping[int, str] | None = None,
    ) -> None:
        """`new_text` says that the tokens begin a text, rather than continue one."""
        self._stand_ins = stand_ins or {}
        self._pieces = tokenizer.pieces
        self._hidden = frozenset() if show_special else tokenizer.special_ids
        self._strip = new_text and tokenizer.pieces.leading_space
        self._held = b""

    def add(self, token_id: int) -> str:
        if token_id in self._stand_ins:
            self._held = b""
            return self._stand_ins[token_id]
        if token_id in self._hidden:
            return ""
        data = self._held + self._pieces[token_id]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        if self._strip and text:
            self._strip = False
            return text.removeprefix(" ")
        return text


class StopScanner:
    """This cuts the text before the stop string that is complete first, however it is divided."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """Add text, and return what can no longer become part of a stop string."""
        if not self._stops:
            return text
        held, text = len(self._held), self._held + text
        matches = [
            (at + len(stop), at)
            for stop in self._stops  # None ends in what was held, so most of that need not be read.
            if (at := text.find(stop, max(held - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.found, self._held = text[start:end], ""
            return text[:start]
        safe = 0
        while not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)


class LineLimits(NamedTuple):
    """These end a reply between two lines."""

    indent: int  # Before a line that begins with fewer spaces or tabs. Blank lines pass.
    seconds: float  # At the first line break that comes so long after its first text.


class LineScanner(StopScanner):
    """This is a stop scanner that also cuts at line limits, and has then found an empty string."""

    def __init__(self, stops: Sequence[str], limits: LineLimits) -> None:
        super().__init__(stops)
        self._limits = limits
        self._deadline: float | None = None
        self._gap = (
            ""  # A line break and the white space after it, until the line shows its indent.
        )

    def add(self, text: str) -> str:
        return self._cut(super().add(text))

    def flush(self) -> str:
        if self.found == "":
            return ""
        text = self._cut(super().flush())
        gap, self._gap = self._gap, ""
        return text + gap

    def _cut(self, text: str) -> str:
        now, kept = time.monotonic(), ""
        self._deadline = self._deadline or now + self._limits.seconds
        for char in text:
            if char == "\n":
                ends = now > self._deadline
            else:
                indent = len(self._gap) - self._gap.rfind("\n") - 1
                ends = bool(self._gap) and not char.isspace() and indent < self._limits.indent
            if ends:
                self.found, self._gap = "", ""
                break
            if char == "\n" or (self._gap and char.isspace()):
                self._gap += char
            else:
                kept, self._gap = kept + self._gap + char, ""
        return kept
