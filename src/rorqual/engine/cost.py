"""How long a step takes on this machine, learnt from the steps that it runs."""

import math
from collections.abc import Iterable

from rorqual.backends.step import Step

_LEARNING_RATE = 0.5
_MOST_SURPRISE = math.log(4)  # One step that lost its cores must not wreck the fit.


def _work(tokens: int, context: int, reads: int) -> tuple[float, ...]:
    """A chunk's matrix rows, query-key pairs, keys fetched, and uses of the output head."""
    return tokens, tokens * (context + tokens / 2), context + tokens, reads


class CostModel:
    """Seconds are a fixed part, for reading the weights, plus a rate for each kind of work."""

    def __init__(self, one_token_seconds: float) -> None:
        # Proportions that are typical of a CPU. A few steps correct them.
        token = one_token_seconds / 6
        self.fixed = one_token_seconds - token
        self._rates = [token, token / 4000, token / 2000, token / 8]

    def chunk(self, tokens: int, context: int, reads: int = 0) -> float:
        """What a chunk adds to a step."""
        return sum(self._parts(_work(tokens, context, reads)))

    def observe(self, step: Step, seconds: float) -> None:
        """Move each rate by its share of the prediction, in ratio, so that all stay positive."""
        works = [_work(len(chunk.tokens), chunk.start, 0) for chunk in step.chunks]
        totals = map(sum, zip(*works, _work(0, 0, len(step.reads)), strict=True))
        parts = self._parts(totals)
        predicted = self.fixed + sum(parts)
        surprise = math.log(max(seconds, 1e-9) / predicted)
        pull = _LEARNING_RATE * max(-_MOST_SURPRISE, min(surprise, _MOST_SURPRISE)) / predicted
        self.fixed *= math.exp(pull * self.fixed)
        self._rates = [r * math.exp(pull * p) for r, p in zip(self._rates, parts, strict=True)]

    def _parts(self, work: Iterable[float]) -> list[float]:
        return [rate * amount for rate, amount in zip(self._rates, work, strict=True)]
