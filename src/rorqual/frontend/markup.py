"""Tells the markers in a model's replies, such as </think>, from text that looks the same."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tokenizers import AddedToken


class Thinking(NamedTuple):
    opener: str
    closer: str

    @property
    def gap(self) -> str:
        """This stands between the tags and the reasoning. Only Mistral's has no line breaks."""
        return "" if self.opener == "[THINK]" else "\n"

    def enclose(self, reasoning: str) -> str:
        """Write reasoning as it stands before a turn's text."""
        gap = self.gap
        return f"{self.opener}{gap}{reasoning}{gap}{self.closer}{gap}{gap}"


THINK = Thinking("<think>", "</think>")
THINKING = (
    THINK,
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)


class Markup:
    """Where the tokenizer has a token for a marker, only that token is the marker.

    A parser sees such a token as a lone surrogate, which no decoded text can hold.
    """

    def __init__(self, added: Mapping[int, AddedToken], markers: Iterable[str]) -> None:
        ids = {token.content: id_ for id_, token in added.items()}
        self.ids = {marker: ids[marker] for marker in markers if marker in ids}
        self.special = {marker for marker, id_ in self.ids.items() if added[id_].special}
        self._stand_in = {marker: chr(0xD800 + rank) for rank, marker in enumerate(self.ids)}
        self.stand_ins = {self.ids[marker]: char for marker, char in self._stand_in.items()}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, self.ids)) or '(?!)'})")
        self._spelled = {ord(char): marker for marker, char in self._stand_in.items()}
        self._shown = self._spelled | {ord(self._stand_in[marker]): "" for marker in self.special}

    def split(self, markup: str) -> list[str]:
        """Split into plain text at the even places, and the spellings of tokens between them."""
        return self._pattern.split(markup)

    def as_parsed(self, markup: str) -> str:
        return self._pattern.sub(lambda found: self._stand_in[found[0]], markup)

    def spell_out(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spelled)

    def show(self, text: str) -> str:
        """Spell the markers out, but hide special tokens, as in any reply."""
        return text if text.isascii() else text.translate(self._shown)


NO_MARKUP = Markup({}, ())
