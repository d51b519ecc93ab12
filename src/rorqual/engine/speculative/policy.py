"""How many drafts each stream verifies. It has no clock, thread or tensor.

A draft is accepted only if the target samples it too, so no choice made here can change a reply.
That is why the search may look past a dip, which rejection sampling forbids.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rorqual.engine.cost import CostModel


class Stream(NamedTuple):
    context: int
    survivals: Sequence[float] = ()  # For each draft, the chance that it and all before it stand.


Policy = Callable[[Sequence[Stream], CostModel, int], list[int]]


def most_tokens_a_second(streams: Sequence[Stream], cost: CostModel, room: int) -> list[int]:
    """The counts, at most `room` in all, that give the step the highest expected rate."""
    drafts = [(-a, i) for i, stream in enumerate(streams) for a in stream.survivals]
    counts = [0] * len(streams)
    if not drafts:
        return counts
    tokens, rest = float(len(streams)), _attention([each.context for each in streams], cost)
    best, best_rate = 0, tokens / (cost.rows(len(streams)) + rest)
    rest += cost.pause  # The next step must wait for the verdict.
    drafts = sorted(drafts)[:room]
    for taken, (minus_survival, i) in enumerate(drafts, 1):
        tokens -= minus_survival
        rest += _further_token(streams[i].context, cost)
        if (rate := tokens / (cost.rows(len(streams) + taken) + rest)) > best_rate:
            best, best_rate = taken, rate
    for _, i in drafts[:best]:
        counts[i] += 1
    return counts


class DraftCosts(NamedTuple):
    """What things are worth, in tokens, when streams of these lengths run without drafts."""

    second: float
    draft: float  # Verifying one. A draft that is less likely than this loses time.
    pause: float

    @classmethod
    def of(cls, contexts: Sequence[int], cost: CostModel) -> "DraftCosts":
        count, plain = len(contexts), cost.rows(len(contexts))
        second = count / (plain + _attention(contexts, cost))
        row = min((cost.rows(count + more) - plain) / more for more in (1, 4, 16))
        return cls(
            second, second * (row + _further_token(min(contexts), cost)), second * cost.pause
        )

    def gain(self, survivals: Sequence[float]) -> float:
        return sum(survival - self.draft for survival in survivals if survival > self.draft)


def _attention(contexts: Sequence[int], cost: CostModel) -> float:
    return len(contexts) * cost.attention(1, sum(contexts) // len(contexts), 1)


def _further_token(context: int, cost: CostModel) -> float:
    return cost.attention(2, context, 2) - cost.attention(1, context, 1)
