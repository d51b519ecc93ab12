"""Streams go where they even out both the number of streams and the length of their KV."""

from collections.abc import Iterator

import numpy as np

from rorqual.fairness import FairQueue
from rorqual.fleet.policies.work import Costs, Job, Pool

MOST_STREAMS = 128  # What one step can serve.
SHORT_SUFFIX = 64  # Tokens that a decode worker computes itself: a handoff would cost it as much.
_WORTH_SECONDS = 2.0  # A wait for the first token that is as bad as a worker with twice the load.


def skips_prefill(job: Job) -> bool:
    return job.tokens - job.found <= SHORT_SUFFIX


def choose_decoder(job: Job, pool: Pool, costs: Costs, most: int = MOST_STREAMS) -> str | None:
    """None if no worker has room. A long job looks mostly at KV, and a short one at streams."""
    if not len(pool):
        return None
    streams, tokens = pool.streams.mean() + 1, pool.tokens.mean() + job.tokens
    length = job.tokens * streams / tokens  # Against the usual one.
    crowding = (pool.streams / streams + length * pool.tokens / tokens) / (1 + length)
    seconds = _WORTH_SECONDS * crowding + pool.seconds + pool.seconds_for(job, costs)
    full = (pool.streams >= most) | (pool.tokens + job.tokens > pool.capacity)
    return pool.least(np.where(full & (pool.streams > 0), np.inf, seconds))


class DecodeBalancer:
    def __init__(self, most_streams: int = MOST_STREAMS) -> None:
        self.queue = FairQueue[Job]()
        self._most = most_streams

    def add(self, job: Job, costs: Costs) -> None:
        self.queue.add(job, 1)

    def assign(self, pool: Pool, costs: Costs) -> Iterator[tuple[Job, str]]:
        """Jobs that can start now. Add each to its worker's load before taking the next."""
        while True:
            for job in self.queue.heads():
                if name := choose_decoder(job, pool, costs, self._most):
                    break
                if not job.barred:  # Shorter jobs would take its room for ever.
                    return
            else:
                return
            self.queue.serve(job)
            yield job, name
