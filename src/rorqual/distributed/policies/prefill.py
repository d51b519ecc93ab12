"""The prefill balancer: prompts wait until a quota has room, and go where they end soonest."""

import math
from bisect import bisect
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rorqual.core.fairness import FairQueue, Holdings
from rorqual.distributed.policies.work import Costs, Job, Load, LoadTable

TIER_STARTS = (16 << 10, 64 << 10, 256 << 10)  # Tokens of context.
QUOTA_SECONDS = 0.5  # A few steps, so that an engine never waits for its next prompt.
_REMEMBERED_JOBS = 512
_OVERTAKES = 4  # An engine lets a prompt pass one that is this many times as long.
# Passing delays that prompt, and an engine stops allowing it once the prompt is overdue. So a job
# is charged this share of the prompt that it would pass.
_HARM = 0.1


def tier_of(tokens: int) -> int:
    return bisect(TIER_STARTS, tokens)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


class LengthClasses:
    """Gives each tier of context length as many engines as its share of the recent compute."""

    def __init__(self) -> None:
        self.demand = np.zeros(len(TIER_STARTS) + 1)

    def observe(self, tier: int, seconds: float) -> None:
        self.demand *= 1 - 1 / _REMEMBERED_JOBS
        self.demand[tier] += seconds

    def engines(self, tier: int, count: int) -> slice:
        """Give a tier's engines. Tiers lie side by side, so that a change moves few engines."""
        total = self.demand.sum() or 1.0
        start = self.demand[:tier].sum() / total * count
        first = min(int(start + 1e-9), count - 1)
        return slice(first, max(int(np.ceil(start + self.demand[tier] / total * count)), first + 1))


class PrefillBalancer:
    def __init__(self, quota: float = QUOTA_SECONDS) -> None:
        self.queue, self.tiers = FairQueue[Job](), LengthClasses()
        self._quota = quota
        self._milliseconds = Holdings()

    def add(self, job: Job, costs: Costs) -> None:
        self.tiers.observe(tier_of(job.tokens), seconds := job.least_seconds(costs))
        self.queue.add(job, seconds)

    def assign(self, pool: LoadTable, costs: Costs) -> Iterator[tuple[Job, str]]:
        """Give the jobs that can start. Add each to its worker's load before taking the next."""
        while len(pool) and (pool.seconds - pool.longest).min() < self._quota:
            choices = ((job, self._choose(job, pool, costs)) for job in self.queue.heads())
            if not (choice := next(((job, name) for job, name in choices if name), None)):
                return
            self.queue.serve(choice[0])
            yield choice

    def hold(self, job: Job, load: Load) -> None:
        self._milliseconds.add(job, _milliseconds(load.seconds))

    def release(self, job: Job, load: Load) -> None:
        self._milliseconds.remove(job, _milliseconds(load.seconds))

    def cut_in(self, job: Job, pool: LoadTable, costs: Costs) -> str | None:
        """Choose a worker for a job that others have crowded out, whose steps it then shares."""
        if not self._milliseconds.is_owed(job, _milliseconds(job.least_seconds(costs))):
            return None
        return pool.least(pool.seconds + pool.seconds_for(job, costs))

    def wait(self, job: Job, pool: LoadTable, costs: Costs) -> float:
        """Estimate how long a new job would wait."""
        if self.cut_in(job, pool, costs):
            return 0
        ahead = self.queue.ahead_of(job.tenant, job.least_seconds(costs))
        return ahead / len(pool) + float((pool.seconds - pool.longest).min())

    def _choose(self, job: Job, pool: LoadTable, costs: Costs) -> str | None:
        own = pool.seconds_for(job, costs)
        passed = pool.longest * (_OVERTAKES * own < pool.longest)
        ahead = pool.seconds - passed
        pulling = self._may_pull(job, pool) & (ahead < self._quota) & (own < np.inf)
        if not pulling.any():
            return None
        # A worker that holds its prefix is worth a wait, if that is shorter than the load.
        pulling[pool.places(job.held)] = True
        return pool.least(np.where(pulling, ahead + own + _HARM * passed, np.inf))

    def _may_pull(self, job: Job, pool: LoadTable) -> NDArray[np.bool_]:
        """Mark the engines of the job's tier, and any that would otherwise be idle."""
        allowed: NDArray[np.bool_] = pool.seconds == 0
        allowed[self.tiers.engines(tier_of(job.tokens), len(pool))] = True
        return allowed
