"""Drafts that need no model: what followed the same tokens earlier."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import FIFOCache

from rorqual.core.request import Scope
from rorqual.engine.speculative.guess import Guess

MOST_DRAFTS = 31
REMEMBERED_TOKENS = 1 << 15  # Of each scope's replies. With their index, they take 640 KiB.
REMEMBERED_SCOPES = 64

_ORDERS = (2, 4, 8)  # The lengths of suffix that are indexed.
_GAP = 1 << 30  # No token: it parts texts.
_LONGEST = 64  # A longer match is no surer.
_CLAIMS = [length / (length + 5) for length in range(_LONGEST + MOST_DRAFTS)]


def _hashes(newest_first: Iterable[Any]) -> list[Any]:
    """Hash each order's suffix. It takes tokens, or arrays of them."""
    found, value = [], 0
    for length, token in enumerate(newest_first, 1):
        value = (value + token + 1) * 0x9E3779B1 & 0xFFFFFFFF
        if length in _ORDERS:
            found.append(value)
    return found


class NgramIndex:
    """Tokens, and a table of where each short run of them was last continued.

    The table has a fixed size. A run that loses its slot to another costs only a draft.
    """

    def __init__(self, expected: int) -> None:
        self.tokens = array("I", [_GAP] * _ORDERS[-1])
        bits = (4 * expected - 1).bit_length()
        self._table, self._shift = array("I", bytes(4 << bits)), 32 - bits
        self.hashes = self._hash_end()  # Of the last tokens, which nothing has continued yet.

    def extend(self, tokens: Sequence[int]) -> None:
        if len(tokens) < 16:
            for token in tokens:
                for value in self.hashes:
                    self._table[value >> self._shift] = len(self.tokens)
                self.tokens.append(token)
                self.hashes = self._hash_end()
            return
        first = len(self.tokens)
        self.tokens.extend(tokens)
        self.hashes = self._hash_end()
        run = np.array(self.tokens[first - _ORDERS[-1] :], np.uint64)
        before = (run[start : start + len(tokens)] for start in reversed(range(_ORDERS[-1])))
        table = np.frombuffer(self._table, np.uint32)
        for values in _hashes(before):
            table[values >> self._shift] = np.arange(first, len(self.tokens))

    def longest_match(self, other: "NgramIndex") -> "_Match | None":
        """A place here that follows what `other` ends with."""
        ours, theirs = self.tokens, other.tokens
        for order, value in zip(reversed(_ORDERS), reversed(other.hashes), strict=True):
            position, length = self._table[value >> self._shift], 0
            while position and length < _LONGEST:
                if (token := ours[position - 1 - length]) != theirs[-1 - length] or token == _GAP:
                    break
                length += 1
            if length >= order:
                return _Match(self, position, length)
        return None

    def _hash_end(self) -> list[int]:
        return _hashes(self.tokens[: -1 - _ORDERS[-1] : -1])


@dataclass(slots=True)
class _Match:
    text: NgramIndex
    position: int  # Of the token that it predicts.
    length: int


class Replies:
    """Each scope's latest replies. No scope sees another's, or timing would tell of them."""

    def __init__(self) -> None:
        self._texts: FIFOCache[Scope, NgramIndex] = FIFOCache(REMEMBERED_SCOPES)

    def of(self, scope: Scope) -> NgramIndex | None:
        return self._texts.get(scope)

    def add(self, scope: Scope, reply: Sequence[int]) -> None:
        new = [*reply[-REMEMBERED_TOKENS // 2 :], _GAP]
        text = self._texts.pop(scope, None)
        if text is None or len(text.tokens) + len(new) > REMEMBERED_TOKENS:
            kept = text.tokens[len(new) - REMEMBERED_TOKENS * 3 // 4 :] if text else ()
            text = NgramIndex(REMEMBERED_TOKENS)
            text.extend(kept)
        text.extend(new)
        self._texts[scope] = text

    def erase(self, selects: Callable[[str], bool]) -> None:
        for scope in [scope for scope in self._texts if selects(scope.tenant)]:
            del self._texts[scope]


class NgramLookup:
    """Follows one sequence. It stays with a match for as long as that predicts well."""

    def __init__(self, length: int) -> None:
        self.length = 0
        self._own = NgramIndex(length + 2048)
        self._match: _Match | None = None
        self._alert_until = 0

    def is_due(self, length: int, price: float) -> bool:
        """Say whether to look again. Dear drafts need long matches, which rare looks find."""
        patience = 0 if self.length < self._alert_until else 48 * price * price
        return length - self.length > int(patience) or not self.length

    def extend(self, tokens: list[int]) -> None:
        self.length += len(tokens)
        self._own.extend(tokens)
        if match := self._match:
            start, match.position = match.position, match.position + len(tokens)
            match.length += len(tokens)
            if match.text.tokens[start : match.position].tolist() != tokens:
                self._match = None

    def guess(self, replies: NgramIndex | None) -> Guess | None:
        if not self._match or self._match.length < _ORDERS[-1]:
            for text in (self._own, replies) if replies else (self._own,):
                found = text.longest_match(self._own)
                if found and (not self._match or found.length > self._match.length):
                    self._match = found
        if not (match := self._match):
            return None
        tokens = match.text.tokens[match.position : match.position + MOST_DRAFTS].tolist()
        if _GAP in tokens:
            del tokens[tokens.index(_GAP) :]
        elif len(tokens) < MOST_DRAFTS:  # It runs into the present, so the text is repeating.
            tokens = (tokens * MOST_DRAFTS)[:MOST_DRAFTS]
        if match.length >= _ORDERS[1]:  # If it breaks off, that may be only for an edit.
            self._alert_until = self.length + min(match.length // 2, 12)
        first = min(match.length, _LONGEST)
        return Guess("lookup", self.length, tokens, _CLAIMS[first : first + len(tokens)])
