"""How long a step takes on this machine, learnt from the steps that it runs."""

import copy
import math
from bisect import bisect
from collections.abc import Iterable
from itertools import accumulate, pairwise
from operator import mul

import numpy as np

# A further row costs little while reading the weights hides it, and much while it wakes further
# experts. So each stretch of row counts has a rate of its own.
_STARTS = (1, 2, 4, 8, 16, 48)
_WIDTHS = (*(end - start for start, end in pairwise(_STARTS)), math.inf)
_COUNT = len(_STARTS) + 4

# Variances of logarithms. The whole machine changes speed often, and its proportions hardly ever.
_OF_WORK = np.array([0] + [1] * (_COUNT - 1))
_AT_FIRST = 0.1 + 0.3 * np.outer(_OF_WORK, _OF_WORK) + 0.06 * np.diag(_OF_WORK)
_LEAST_NOISE = 0.002
_DRIFT = 0.05  # Of the machine's speed in a step, as a share of the noise.
# A rate that seems too high is never tried again, so differences between them must fade.
_FADING = 5e-4
_MOST_SURPRISE = 2.5  # Deviations. One step that lost its cores must not wreck the fit.


class CostModel:
    """Predicts a step's seconds: a fixed part, for the weights, plus a rate for each kind of work.

    A Kalman filter follows the logarithms of these, which keeps them positive.
    """

    def __init__(self, one_token_seconds: float) -> None:
        # Proportions that are typical of a CPU. A few steps correct them.
        row = one_token_seconds / 10
        rates = [one_token_seconds, *(row for _ in _STARTS), row / 2500, row / 1200, row / 8]
        self._logs, self._doubt = np.log(rates), _AT_FIRST.copy()
        self._noise = 0.05  # On a busy machine it grows, and each step then teaches less.
        self._unpack(rates)
        self.pause = one_token_seconds / 50  # What a step loses by waiting for the one before.

    @classmethod
    def known(
        cls, fixed: float, early_row: float, row: float, pair: float, key: float, read: float
    ) -> "CostModel":
        """Make a model of given rates, for a simulation. Up to the eighth, a row is early."""
        model = cls(fixed)
        model._unpack([fixed, *(early_row if at < 8 else row for at in _STARTS), pair, key, read])
        return model

    def after_waiting(self, seconds: float) -> "CostModel":
        """Give the costs of a step that has had its pause already, and then waited so long."""
        late = copy.copy(self)
        late._at_starts, late.pause = [at + self.pause + seconds for at in self._at_starts], 0
        return late

    def rows(self, count: int) -> float:
        """What a step of so many tokens takes, beside their attention and their logits."""
        at = bisect(_STARTS, count) - 1
        return self._at_starts[at] + self._row_rates[at] * (count - _STARTS[at])

    def attention(self, tokens: int, context: int, logits: int = 0) -> float:
        """The rest of a chunk's time."""
        pairs, keys = _attended(tokens, context)
        return self._pair * pairs + self._key * keys + self._read * logits

    def chunk(self, tokens: int, context: int, logits: int = 0) -> float:
        """What a chunk adds to a large step."""
        return self._row_rates[-1] * tokens + self.attention(tokens, context, logits)

    def observe(self, chunks: Iterable[tuple[int, int]], logits: int, seconds: float) -> None:
        """Learn from a step's time. Each chunk is (tokens, context)."""
        works = ((tokens, *_attended(tokens, context)) for tokens, context in chunks)
        rows, pairs, keys = map(sum, zip(*works, strict=True))
        parts = np.exp(self._logs) * (1, *_stretched(rows), pairs, keys, logits)
        predicted = parts.sum()
        shares = parts / predicted
        pull = self._doubt @ shares
        variance = shares @ pull + self._noise
        most = _MOST_SURPRISE * math.sqrt(variance)
        surprise = max(-most, min(math.log(max(seconds, 1e-9) / predicted), most))
        self._logs += pull * (surprise / variance)
        self._noise += (max(surprise * surprise, _LEAST_NOISE) - self._noise) / 16
        self._doubt -= np.outer(pull, pull / variance)
        self._doubt += _DRIFT * self._noise + _FADING * (_AT_FIRST - self._doubt)
        of_rows = self._logs[1 : 1 + len(_STARTS)]
        of_rows += _FADING * (of_rows.sum() / len(of_rows) - of_rows)
        self._unpack(np.exp(self._logs).tolist())

    def observe_pause(self, seconds: float) -> None:
        self.pause += (min(max(seconds, 0), 3 * self.pause + 1e-4) - self.pause) / 16

    def _unpack(self, rates: list[float]) -> None:
        self.fixed, *self._row_rates, self._pair, self._key, self._read = rates
        self._at_starts = list(accumulate(map(mul, self._row_rates, _WIDTHS), initial=self.fixed))


def _stretched(rows: float) -> list[float]:
    return [min(max(rows - start, 0), width) for start, width in zip(_STARTS, _WIDTHS, strict=True)]


def _attended(tokens: int, context: int) -> tuple[float, float]:
    """A chunk's query-key pairs, and the keys that it fetches."""
    return tokens * (context + tokens / 2), context + tokens
