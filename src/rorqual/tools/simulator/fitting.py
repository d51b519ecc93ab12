"""Fits the simulator to a real fleet, from the replay of a trace against it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rorqual.core.errors import StartupError
from rorqual.tools.plan.measures import waits
from rorqual.tools.plan.profile import Losses
from rorqual.tools.simulator.outcome import simulate
from rorqual.tools.simulator.world import Setup
from rorqual.tools.traces.timeline import Timeline
from rorqual.util.files import read_text

_FIRST_STRIDE = 1.25  # Each round takes the root of the last.
_ROUNDS = 4
_MOST_SLOWDOWN = 1000

_Seconds = Annotated[float, msgspec.Meta(ge=1e-7, le=1e7)]


class _Attempt(NamedTuple):
    error: float
    losses: Losses
    lag: float  # The real per-token time, over the simulated one.


class _Replay(msgspec.Struct):
    waits: list[tuple[int, _Seconds]]
    per_token_seconds: dict[str, _Seconds]


def fit(timeline: Timeline, setup: Setup, replayed: Path) -> Losses:
    """Find the losses that match the median TPOT, and each TTFT as nearly as they can."""
    try:
        real = msgspec.json.decode(read_text(replayed), type=_Replay)
    except (msgspec.MsgspecError, RecursionError) as error:
        complaint = f"--fit: {replayed} is no result of `rorqual bench --trace --json`: {error}"
        raise StartupError(complaint) from None
    lengths, measured = _by_length(real.waits)
    weights = np.reciprocal(measured)  # Errors are relative.

    @cache
    def attempt(prompts: float, streams: float) -> _Attempt:
        slowed = replace(setup, profile=setup.profile.slowed(Losses(prompts, streams)))
        outcome = simulate(timeline, slowed)
        own_lengths, predicted = _by_length(waits(outcome.served))
        if own_lengths != lengths:
            raise StartupError(f"--fit: {replayed} is no whole replay of these requests")
        if not 1 / _MOST_SLOWDOWN < prompts < _MOST_SLOWDOWN:
            raise StartupError(f"--fit: {replayed} is far from the profile; check --bench")
        gaps = np.subtract(measured, predicted)
        overhead = max(np.quantile(gaps, 0.5, weights=weights, method="inverted_cdf").item(), 0)
        per_token = outcome.measures.per_token_seconds.get("p50")
        lag = real.per_token_seconds.get("p50", per_token) / per_token if per_token else 1
        return _Attempt(np.abs(gaps - overhead) @ weights, Losses(prompts, streams, overhead), lag)

    best, stride = attempt(1, 1), _FIRST_STRIDE
    for _ in range(_ROUNDS):
        best, before = attempt(best.losses.prompts, best.losses.streams * best.lag), None
        while best is not before:
            prompts, streams, _overhead = (before := best).losses
            best = min(best, *(attempt(prompts * by, streams) for by in (stride, 1 / stride)))
        stride **= 0.5
    return best.losses


def _by_length(pairs: Iterable[tuple[int, float]]) -> tuple[list[int], list[float]]:
    """Sort waits by prompt length, since turns that await replies may be sent in any order."""
    ordered = sorted(pairs, key=itemgetter(0))
    return [length for length, _ in ordered], [seconds for _, seconds in ordered]
