"""The decode balancer, which evens out both the number of streams and the length of their KV."""

from collections.abc import Iterator

import numpy as np

from rorqual.core.fairness import FairQueue, Holdings, is_short
from rorqual.distributed.policies.work import Costs, Job, Load, LoadTable

MOST_STREAMS = 128  # What one step can serve.
SHORT_SUFFIX = 64  # Tokens that a decode worker computes itself: a handoff would cost it as much.
_WORTH_SECONDS = 2.0  # A wait for the first token that is as bad as a worker with twice the load.


def skips_prefill(job: Job) -> bool:
    return job.tokens - job.found <= SHORT_SUFFIX


def choose_decoder(
    job: Job, pool: LoadTable, costs: Costs, most: int | None = MOST_STREAMS
) -> str | None:
    """Choose a worker with room, or any worker if there is no `most` streams.

    A long job looks mostly at KV, and a short one at streams.
    """
    if not len(pool):
        return None
    streams, tokens = pool.streams.mean() + 1, pool.tokens.mean() + job.tokens
    length = job.tokens * streams / tokens  # Against the usual one.
    crowding = (pool.streams / streams + length * pool.tokens / tokens) / (1 + length)
    seconds = _WORTH_SECONDS * crowding + pool.seconds + pool.seconds_for(job, costs)
    if most is None:
        return pool.least(seconds)
    full = (pool.streams >= most) | (pool.tokens + job.tokens > pool.capacity)
    return pool.least(np.where(full & (pool.streams > 0), np.inf, seconds))


class DecodeBalancer:
    def __init__(self, most_streams: int = MOST_STREAMS) -> None:
        self.queue = FairQueue[Job]()
        self._most = most_streams
        self._streams, self._tokens = Holdings(), Holdings()
        self._blocked: Job | None = None  # The job that was last found not to fit.
        self._overtaken = 0  # Tokens, of the jobs that have passed it.
        self._running: set[Job] = set()
        self._earlier: set[Job] = set()  # Those that have run since before it was blocked.

    def add(self, job: Job, costs: Costs) -> None:
        self.queue.add(job, 1)

    def assign(self, pool: LoadTable, costs: Costs) -> Iterator[tuple[Job, str]]:
        """Give the jobs that can start. Add each to its worker's load before taking the next."""
        while choice := self._next(pool, costs):
            self.queue.serve(choice[0])
            yield choice

    def hold(self, job: Job, load: Load) -> None:
        self._streams.add(job, load.streams)
        self._tokens.add(job, load.tokens)
        self._running.add(job)

    def release(self, job: Job, load: Load) -> None:
        self._streams.remove(job, load.streams)
        self._tokens.remove(job, load.tokens)
        self._running.discard(job)
        self._earlier.discard(job)

    def cut_in(self, job: Job, pool: LoadTable, costs: Costs) -> str | None:
        """Choose a worker for a job that others have crowded out. Its scheduler makes room."""
        owed = self._streams.is_owed(job, 1) or self._tokens.is_owed(job, job.tokens)
        return choose_decoder(job, pool, costs, None) if owed else None

    def _next(self, pool: LoadTable, costs: Costs) -> tuple[Job, str] | None:
        blocked = None
        for job in self.queue.heads():
            if blocked and not self._may_overtake(job, blocked, pool):
                continue
            if name := choose_decoder(job, pool, costs, self._most):
                self._overtaken += job.tokens if blocked else 0
                return job, name
            if not (blocked or job.barred):
                blocked = job
                if job is not self._blocked:
                    self._blocked, self._overtaken = job, 0
                    self._earlier = self._running.copy()
        return None

    def _may_overtake(self, job: Job, blocked: Job, pool: LoadTable) -> bool:
        """A short job may pass while the blocked one waits for earlier jobs, or if both fit."""
        both_fit = self._overtaken + job.tokens + blocked.tokens <= pool.capacity.max(initial=0)
        return is_short(job.tokens, blocked.tokens) and bool(self._earlier or both_fit)
