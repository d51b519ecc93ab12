"""Tokens to text, one at a time."""

import codecs
from collections.abc import Mapping

from rorqual.frontend.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character; if the tokens end there, they are lost."""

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
