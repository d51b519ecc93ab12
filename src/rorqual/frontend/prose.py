"""Follows an answer's Markdown far enough to tell a call that is shown from one that is made."""

import re

_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})(.*)")
_MID_SENTENCE = re.compile(r"""(?:[^\s.!?:\u2026\u3002] |["'(`])\Z""")
_HEAD = 120  # As much of a line as it takes to tell a fence.


class Prose:
    """This is the state of a text at its end."""

    def __init__(self) -> None:
        self._fence = ""  # The one that is open.
        self._head = self._tail = ""  # Of the last line.
        self._backticks = 0

    @property
    def in_code(self) -> bool:
        return bool(self._fence or self._backticks % 2)

    @property
    def quotes(self) -> bool:
        """Whether what comes next is in code, or in the middle of a sentence."""
        return self.in_code or bool(_MID_SENTENCE.search(self._tail))

    def add(self, text: str) -> None:
        for number, piece in enumerate(text.split("\n")):
            if number:
                self._end_line()
            self._head = (self._head + piece)[:_HEAD]
            self._tail = (self._tail + piece)[-2:]
            self._backticks += piece.count("`")

    def _end_line(self) -> None:
        if found := _FENCE.match(self._head):
            if not self._fence:
                self._fence = found[1]
            elif found[1].startswith(self._fence) and not found[2].strip():
                self._fence = ""
        self._head = self._tail = ""
        self._backticks = 0
