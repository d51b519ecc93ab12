"""Drafts from a drafter, for as long as they are worth the time that it takes."""

import time
from collections.abc import Callable

import numpy as np

from rorqual.backends.step import RECENT, Anchor, Backend, Chunk
from rorqual.engine.cache.manager import CacheManager
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Sequence
from rorqual.engine.speculative.guess import Guess
from rorqual.engine.speculative.policy import DraftCosts

_FIRST = 12  # Blocks that are drafted before any is judged.
_SAMPLE = 192  # Recent blocks, by which the next are judged. One hard reply must not fill it.
_MARGIN = 1.1  # Gains are priced at the cheapest rows.
_LEARN_EVERY = 8  # Runs, after the first. The next step waits while their cost is learnt.
_REST = 32  # Steps for which a refusal stands. Deciding takes time from the kernels' threads.
_TRIAL_SHARE = 0.0025  # Of the time, to notice when a drafter that does not pay begins to.


class DrafterRunner:
    def __init__(
        self, backend: Backend, step_seconds: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.block = backend.limits.draft_block
        self._backend, self._clock = backend, clock
        self._cost = CostModel(step_seconds / 8)
        self._recent = np.zeros((_SAMPLE, self.block))  # Survivals.
        self._noted = self._runs = 0
        self.spent = 0.0  # Seconds.
        self._savings = 0.0  # Seconds that trials may spend.
        self._resting = 0, 0  # For how many streams it was not due, and for how many more steps.

    def step_took(self, seconds: float) -> None:
        self._savings += _TRIAL_SHARE * seconds

    def is_due(self, streams: list[Sequence], costs: DraftCosts) -> bool:
        """Say whether it would draft for streams that have no other drafts."""
        count, steps = self._resting
        if steps and count == len(streams):
            self._resting = count, steps - 1
            return False
        due = bool(self.choose(dict.fromkeys(streams, 0.0), costs))
        self._resting = len(streams), 0 if due else _REST
        return due

    def choose(self, gains: dict[Sequence, float], costs: DraftCosts) -> list[Sequence]:
        """Whom to draft for, given what each gains from the drafts that it has already."""
        if self._noted < _FIRST:
            return list(gains)[:_FIRST]
        usual = float(np.maximum(self._recent - costs.draft, 0).sum()) / min(self._noted, _SAMPLE)
        needy = [sequence for sequence, gain in gains.items() if gain < usual]
        price = costs.second * self._seconds(needy) + costs.pause
        if sum(usual - gains[each] for each in needy) > _MARGIN * price:
            return needy
        trial = list(gains)[:1]
        return trial if self._savings > self._seconds(trial) + costs.pause / costs.second else []

    def run(self, sequences: list[Sequence], cache: CacheManager) -> list[Guess]:
        anchors = [_anchor(each, cache) for each in sequences]
        began = self._clock()
        blocks = self._backend.draft(anchors)
        seconds, self._runs = self._clock() - began, self._runs + 1
        if self._runs < 4 * _FIRST or self._runs % _LEARN_EVERY == 0:
            chunks = [(self.block, anchor.position) for anchor in anchors]
            self._cost.observe(chunks, self.block * len(anchors), seconds)
        self.spent += seconds
        self._savings = 0
        return [
            Guess("drafter", anchor.position + 1, block.tokens, block.confidences)
            for anchor, block in zip(anchors, blocks, strict=True)
        ]

    def note(self, survivals: list[float]) -> None:
        """Record what a block was expected to be worth, once calibrated."""
        self._recent[self._noted % _SAMPLE] = (survivals + [0.0] * self.block)[: self.block]
        self._noted += 1

    def _seconds(self, sequences: list[Sequence]) -> float:
        rest = sum(
            self._cost.attention(self.block, each.computed, self.block) for each in sequences
        )
        return self._cost.rows(self.block * len(sequences)) + rest


def _anchor(sequence: Sequence, cache: CacheManager) -> Anchor:
    cache.describe(sequence, chunk := Chunk(sequence.ids(sequence.computed, sequence.known), 0))
    [token], sampling = chunk.tokens, sequence.request.sampling
    start = max(chunk.attention_start, chunk.decoder_start)
    position = sequence.computed
    lag = position - max(sequence.rope_positions.at(position))
    recent = sequence.ids(max(sequence.known - RECENT, 0), sequence.known)
    return Anchor(token, position, [*chunk.pages], sampling, chunk.window_pages, start, lag, recent)
