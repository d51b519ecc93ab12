"""Holds a reply's reasoning to its budget, by masking the few tokens that close it."""

import codecs
import copy
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from rorqual.core.request import Marker, ReasoningBudget

_REST_OF_CHARACTER = 3  # Tokens that a character may need after its first.
_PATIENCE = 16  # Tokens past the budget, after which a character is taken never to end.


class _Phase(Enum):
    OPENING = auto()  # The reply may yet begin to reason.
    REASONING = auto()
    OVER = auto()


class ReasoningTracker:
    """A tracker follows one reply, and says which tokens may come next once its budget is spent.

    Its state depends only on the tokens that it has taken, so a reply that is submitted again
    carries on unchanged. Until the budget is near, or once reasoning is over, it asks for no mask.
    """

    def __init__(
        self, budget: ReasoningBudget, pieces: Mapping[int, bytes], vocab_size: int
    ) -> None:
        self._closings = [tuple(closing) for closing in budget.closings]
        self._pieces, self._mask_bytes = pieces, -(-vocab_size // 8)
        # A marker's tokens are read as lone surrogates, which no decoded text can hold.
        markers = (budget.opener, budget.reopener, *budget.closers)
        tokens = sorted({each for marker in markers for each in marker if isinstance(each, int)})
        self._stand_ins = {token: chr(0xD800 + rank) for rank, token in enumerate(tokens)}
        self._opener, self._reopener, *self._closers = map(self._spell, markers)
        self._look_back = max(map(len, self._closers))
        self._limit = budget.tokens - max(map(len, self._closings))  # Where a closing must begin.

        self._phase = _Phase.OPENING if self._opener else _Phase.REASONING
        self._count = 0
        self._text = ""  # The last characters, with which a marker may have begun.
        self._held = b""  # Of an unfinished character.
        self._margin = 0  # Room to finish a character, kept once the reply has split one.
        self._forced: tuple[int, ...] = ()  # Of a closing, so far.

    def may_force(self, index: int) -> bool:
        """Say whether the reply's token at this index may need a mask, whatever comes before it."""
        return self._phase is not _Phase.OVER and index >= self._limit - _REST_OF_CHARACTER

    def take(self, token: int) -> None:
        if self._phase is _Phase.OVER:
            return
        if token in self._choices():
            self._forced += (token,)
            if self._forced in self._closings:
                self._phase = _Phase.OVER
        else:
            self._forced = ()
            self._read(self._decode(token))
        self._count += 1

    def narrow(self, masks: Sequence[bytes], drafts: Sequence[int]) -> list[bytes]:
        """Narrow the mask of the next token, and those after each draft. Empty ones allow all."""
        trial, narrowed = copy.copy(self), [self._narrow(masks[0])]
        for draft, mask in zip(drafts, masks[1:], strict=True):
            trial.take(draft)
            narrowed.append(trial._narrow(mask))
        return narrowed

    def _narrow(self, mask: bytes) -> bytes:
        choices = [t for t in self._choices() if not mask or mask[t // 8] >> t % 8 & 1]
        if not choices:  # A grammar that allows no closing here has the last word.
            return mask
        narrowed = bytearray(self._mask_bytes)
        for token in choices:
            narrowed[token // 8] |= 1 << token % 8
        return bytes(narrowed)

    def _choices(self) -> set[int]:
        """Give the tokens that carry a closing on, or none while the reply is free."""
        due = self._limit + _PATIENCE if self._held else self._limit - self._margin
        if self._phase is not _Phase.REASONING or self._count < due:
            return set()
        done = len(self._forced)
        return {closing[done] for closing in self._closings if closing[:done] == self._forced}

    def _decode(self, token: int) -> str:
        if token in self._stand_ins:
            self._held = b""
            return self._stand_ins[token]
        data = self._held + self._pieces[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        if self._held:
            self._margin = _REST_OF_CHARACTER
        return text

    def _read(self, text: str) -> None:
        self._text += text
        if self._phase is _Phase.OPENING:
            self._text = self._text.lstrip(" \t\r\n")
            if self._text.startswith(self._opener):
                self._phase, self._text = _Phase.REASONING, self._text[len(self._opener) :]
            elif not self._opener.startswith(self._text):
                self._phase = _Phase.OVER
        elif any(map(self._text.__contains__, self._closers)):
            self._opener, self._text = self._reopener, ""
            self._phase = _Phase.OPENING if self._reopener else _Phase.OVER
        else:
            self._text = self._text[-self._look_back :]

    def _spell(self, marker: Marker) -> str:
        return "".join(each if isinstance(each, str) else self._stand_ins[each] for each in marker)
