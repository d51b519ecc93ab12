"""Which segments of a model each stage takes. It has no clock, socket or tensor."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import accumulate

_MOST_WEIGHTS = 1.2  # On one stage, over an even share. The model may only just fit.


def balance(
    seconds: Sequence[Sequence[float]], weights: Sequence[Mapping[Hashable, int]]
) -> list[int]:
    """Give each stage's first segment, and then their count, so that the slowest is quickest.

    `seconds` has each segment's time on each stage. `weights` has the bytes of each matrix that a
    segment reads. No stage holds much more than its share of those, where that can be helped.
    """
    stages, count = len(seconds), len(weights)
    elapsed = [list(accumulate(own, initial=0.0)) for own in seconds]
    held: dict[tuple[int, int], int] = {}
    for start in range(count):
        matrices: dict[Hashable, int] = {}
        for end in range(start + 1, count + 1):
            matrices.update(weights[end - 1])
            held[start, end] = sum(matrices.values())
    least, _ = _minimax(stages, count, lambda _, start, end: held[start, end])
    most = max(least, _MOST_WEIGHTS * held[0, count] / stages)

    def time(stage: int, start: int, end: int) -> float:
        return elapsed[stage][end] - elapsed[stage][start] if held[start, end] <= most else math.inf

    return list(_minimax(stages, count, time)[1])


def _minimax(
    stages: int, count: int, cost: Callable[[int, int, int], float]
) -> tuple[float, tuple[int, ...]]:
    """Find the bounds at which the highest `cost(stage, start, end)` is lowest."""

    @cache
    def best(stage: int, start: int) -> tuple[float, tuple[int, ...]]:
        if stage == stages - 1:
            return cost(stage, start, count), (start, count)
        ends = range(start + 1, count - (stages - stage - 1) + 1)
        rests = ((end, *best(stage + 1, end)) for end in ends)
        return min((max(cost(stage, start, end), c), (start, *rest)) for end, c, rest in rests)

    return best(0, 0)
