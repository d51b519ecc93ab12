"""Finds the bytes that each token stands for.

The tokenizers library decodes to text only, which loses a token that holds part of a character. So
its description of the decoder is applied here, token by token.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from rorqual.core.errors import StartupError
from rorqual.util.tokenizers_compat import Compiled, describe

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Pieces(dict[int, bytes]):
    """This maps token ids to bytes. It is filled on demand, so that start-up is quick."""

    def __init__(
        self, tokenizer: Compiled, decoder: object, added: Mapping[int, AddedToken]
    ) -> None:
        self._tokenizer = tokenizer
        self._byte_level = self._byte_tokens = False
        self._replacements: list[tuple[str, str]] = []
        self._separator = "" if decoder else " "
        self._joiner = ""  # A token that begins with this has no separator.
        # Whether the encoder puts a space before a text, for the decoder to take off again.
        self.leading_space = bool(self._separator)
        if decoder:
            self._adopt(describe(decoder))
        for token_id, token in added.items():
            if token.special or self._byte_level:  # These are written as plain text.
                self[token_id] = token.content.encode()

    def __missing__(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id)
        # Models often have more rows than their tokenizer has tokens.
        piece = self[token_id] = b"" if token is None else self._decode(token)
        return piece

    def _decode(self, token: str) -> bytes:
        if self._byte_level and all(char in _BYTE_OF for char in token):
            return bytes(_BYTE_OF[char] for char in token)
        if self._byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        for old, new in self._replacements:
            token = token.replace(old, new)
        if self._joiner and token.startswith(self._joiner):
            return token.removeprefix(self._joiner).encode()
        return (self._separator + token).encode()

    def _adopt(self, decoder: dict[str, Any]) -> None:
        match decoder:
            case {"type": "Sequence", "decoders": steps}:
                for step in steps:
                    self._adopt(step)
            case {"type": "ByteLevel"}:
                self._byte_level = True
            case {"type": "ByteFallback"}:
                self._byte_tokens = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self._replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                self._replacements.append((old, " "))
                self.leading_space = scheme != "never"
            case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
                self.leading_space = bool(start)
            case {"type": "WordPiece", "prefix": prefix}:
                self._separator, self._joiner, self.leading_space = " ", prefix, True
            case {"type": "Fuse"}:
                pass
            case _:
                raise StartupError(f"the tokenizer's {decoder['type']} decoder is not supported")
