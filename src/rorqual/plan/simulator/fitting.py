"""What a real fleet loses beside `rorqual bench`, which times one engine with nothing around it."""

from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rorqual.errors import StartupError
from rorqual.plan.measures import waits
from rorqual.plan.simulator.outcome import simulate
from rorqual.plan.simulator.world import Setup
from rorqual.prompt.files import read_users_text
from rorqual.traces.timeline import Timeline

_FIRST_STRIDE = 1.25  # Each round takes the root of the last.
_ROUNDS = 4


class Losses(NamedTuple):
    slowdown: float
    overhead: float  # Seconds.


class _Replay(msgspec.Struct):
    waits: list[tuple[int, Annotated[float, msgspec.Meta(gt=0)]]]


def fit(timeline: Timeline, setup: Setup, replayed: Path) -> Losses:
    """Those that leave the least relative error in each request's first-token time."""
    try:
        real = msgspec.json.decode(read_users_text(replayed), type=_Replay).waits
    except (msgspec.MsgspecError, RecursionError) as error:
        complaint = f"--fit: {replayed} is no result of `rorqual bench --trace --json`: {error}"
        raise StartupError(complaint) from None
    lengths, measured = _by_length(real)
    errors: dict[float, tuple[float, Losses]] = {}

    def error_at(slowdown: float) -> float:
        if slowdown not in errors:
            slowed = replace(setup, profile=setup.profile.slowed(slowdown, 0))
            own_lengths, predicted = _by_length(waits(simulate(timeline, slowed).served))
            if own_lengths != lengths:
                raise StartupError(f"--fit: {replayed} is no whole replay of these requests")
            gaps, weights = np.subtract(measured, predicted), np.reciprocal(measured)
            overhead = max(np.quantile(gaps, 0.5, weights=weights, method="inverted_cdf").item(), 0)
            errors[slowdown] = np.abs(gaps - overhead) @ weights, Losses(slowdown, overhead)
        return errors[slowdown][0]

    best, stride = 1.0, _FIRST_STRIDE
    for _ in range(_ROUNDS):
        while (better := min(best, best * stride, best / stride, key=error_at)) != best:
            best = better
        stride **= 0.5
    return errors[best][1]


def _by_length(pairs: Iterable[tuple[int, float]]) -> tuple[list[int], list[float]]:
    """Turns that wait for replies may be sent in another order, so lengths pair them up."""
    ordered = sorted(pairs, key=itemgetter(0))
    return [length for length, _ in ordered], [seconds for _, seconds in ordered]
