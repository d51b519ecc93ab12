"""What a source of drafts proposes, and how far to believe it."""

from dataclasses import dataclass

_BINS = 16
_PRIOR_WEIGHT = 6  # Observations that count as much as what was believed before them.
_MEMORY = 300  # Observations in a bin, beyond which old ones fade.
_SUREST = 0.995


@dataclass(frozen=True, slots=True)
class Guess:
    source: str
    position: int  # Of the first token.
    tokens: list[int]
    claims: list[float]  # The source's own chance for each token, if those before it are right.


class Calibration:
    """Turns a source's claims into the rates that such claims have achieved.

    A sequence has one of its own, which starts from the beliefs of the source's `common` one.
    """

    def __init__(self, common: "Calibration | None" = None) -> None:
        self._common = common
        self._seen, self._right = [0.0] * (_BINS + 1), [0.0] * (_BINS + 1)

    def chance(self, claim: float) -> float:
        prior, at = self._common.chance(claim) if self._common else claim, int(claim * _BINS)
        rate = (self._right[at] + _PRIOR_WEIGHT * prior) / (self._seen[at] + _PRIOR_WEIGHT)
        return min(rate, _SUREST)

    def record(self, claim: float, right: bool) -> None:
        at = int(claim * _BINS)
        self._seen[at] += 1 - self._seen[at] / _MEMORY
        self._right[at] += right - self._right[at] / _MEMORY
        if self._common:
            self._common.record(claim, right)

    def learn(self, guess: Guess, tokens: list[int]) -> None:
        """Score a guess by the tokens that came after all. It need not have been verified."""
        for guessed, claim, token in zip(guess.tokens, guess.claims, tokens, strict=False):
            self.record(claim, guessed == token)
            if guessed != token:
                break
