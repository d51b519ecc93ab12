"""Finds the smallest fleet that meets latency targets."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from rorqual.core.errors import StartupError
from rorqual.tools.plan.measures import Measures
from rorqual.tools.simulator.demand import demand
from rorqual.tools.simulator.outcome import Outcome, simulate
from rorqual.tools.simulator.world import MOST_WORKERS, ROLES, Setup
from rorqual.tools.traces.timeline import Timeline
from rorqual.util.units import format_seconds

# Each takes one worker away in all. The pools can do a little of each other's work.
_NEIGHBOURS = ((-1, 0), (0, -1), (1, -2), (-2, 1))


@dataclass(frozen=True, slots=True)
class Trial:
    prefill: int
    decode: int
    first_token_seconds: float
    per_token_seconds: float
    meets: bool

    def __str__(self) -> str:
        first, later = map(format_seconds, (self.first_token_seconds, self.per_token_seconds))
        return (
            f"{self.prefill} + {self.decode} workers give {first} to the first token, "
            f"and {later} a token"
        )


@dataclass(frozen=True, slots=True)
class Targets:
    first_token: float = math.inf
    per_token: float = math.inf
    percentile: int = 99

    def judge(self, setup: Setup, measures: Measures) -> Trial:
        rank = f"p{self.percentile}"
        first, later = measures.first_token_seconds[rank], measures.per_token_seconds.get(rank, 0)
        meets = first <= self.first_token and later <= self.per_token
        return Trial(setup.prefill, setup.decode, first, later, meets)


class Search:
    """A search varies only a setup's sizes. It has a prefill pool only if the setup has one."""

    def __init__(
        self, timeline: Timeline, setup: Setup, targets: Targets, tell: Callable[[Trial], object]
    ) -> None:
        self.trials: dict[tuple[int, int], Trial] = {}
        self._timeline, self._setup, self._targets, self._tell = timeline, setup, targets, tell
        self._least = min(setup.prefill, 1)

    def smallest(self) -> Outcome:
        """Find a fleet that meets the targets, where no neighbour with one worker fewer does."""
        self._best = self._enough()
        while True:
            most_prefill, most_decode = self._sizes
            bisect_left(range(most_prefill), True, key=lambda n: self._improves(n, self._sizes[1]))
            bisect_left(range(most_decode), True, key=lambda n: self._improves(self._sizes[0], n))
            prefill, decode = self._sizes
            if not any(self._improves(prefill + p, decode + d) for p, d in _NEIGHBOURS):
                return self._best

    @property
    def _sizes(self) -> tuple[int, int]:
        return self._best.setup.prefill, self._best.setup.decode

    def _enough(self) -> Outcome:
        """Find a fleet that is large enough, by doubling each pool that was ever wholly busy."""
        work = demand(self._timeline, self._setup).sum(axis=0).max(axis=1)
        means = [math.ceil(each / max(self._timeline.seconds, 1)) for each in work]
        sizes = [min(max(mean, 1), MOST_WORKERS) for mean in means]
        sizes[0] *= self._least
        while not (outcome := self._run(*sizes)).refused:
            if (trial := self.trials[sizes[0], sizes[1]]).meets:
                return outcome
            larger = [
                min(2 * size, MOST_WORKERS) if outcome.busy[role].most_at_once() >= size else size
                for role, size in zip(ROLES, sizes, strict=True)
            ]
            if larger == sizes:
                raise StartupError(f"no fleet meets the targets: even {trial}")
            sizes = larger
        raise StartupError(f"no fleet can serve {outcome.refused} of the requests: raise --memory")

    def _improves(self, prefill: int, decode: int) -> bool:
        if decode < 1 or min(prefill, 1) != self._least or (prefill, decode) in self.trials:
            return False  # One that was tried and met the targets has been bettered since.
        outcome = self._run(prefill, decode)
        if meets := self.trials[prefill, decode].meets:
            self._best = outcome
        return meets

    def _run(self, prefill: int, decode: int) -> Outcome:
        outcome = simulate(self._timeline, replace(self._setup, prefill=prefill, decode=decode))
        self.trials[prefill, decode] = self._targets.judge(outcome.setup, outcome.measures)
        self._tell(self.trials[prefill, decode])
        return outcome
