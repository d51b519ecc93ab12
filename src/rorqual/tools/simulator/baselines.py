"""Our balancers, and the usual ones to compare them with."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count

from rorqual.distributed.policies.decode import DecodeBalancer
from rorqual.distributed.policies.prefill import PrefillBalancer
from rorqual.distributed.policies.work import Costs, Job, LoadTable
from rorqual.tools.simulator.world import Role

_LEAST_MATCH = 0.5  # Of a prompt, for its holder to be preferred.
_MOST_EXCESS = 4  # Requests beyond twice the mean, at which a holder is passed over.


class BaselineRouter:
    """A baseline sends each request on at once, and knows a worker's load only by its streams."""

    def __init__(self, choose: Callable[[Job, LoadTable, int], int]) -> None:
        self._choose, self._turns = choose, count()
        self._jobs: deque[Job] = deque()

    def add(self, job: Job, costs: Costs) -> None:
        self._jobs.append(job)

    def assign(self, pool: LoadTable, costs: Costs) -> Iterator[tuple[Job, str]]:
        while self._jobs:
            job = self._jobs.popleft()
            yield job, pool.names[self._choose(job, pool, next(self._turns))]


def _round_robin(job: Job, pool: LoadTable, turn: int) -> int:
    return turn % len(pool)


def _least_requests(job: Job, pool: LoadTable, turn: int) -> int:
    [tied] = (pool.streams == pool.streams.min()).nonzero()
    return int(tied[turn % len(tied)])


def _cache_affinity(job: Job, pool: LoadTable, turn: int) -> int:
    """Choose the longest prefix in memory, unless it is short or its worker is far too busy."""
    most = 2 * pool.streams.mean() + _MOST_EXCESS
    matches = {name: held for name, held in job.held.items() if held >= _LEAST_MATCH * job.tokens}
    places = [place for place in pool.places(matches) if pool.streams[place] < most]
    if not places:
        return _least_requests(job, pool, turn)
    return max(places, key=lambda place: (matches[pool.names[place]], -pool.streams[place]))


_BASELINES = {
    "round-robin": _round_robin,
    "least-requests": _least_requests,
    "cache-affinity": _cache_affinity,
}
BALANCERS = ("ours", *_BASELINES)


def make_balancer(
    name: str, role: Role, streams: int
) -> BaselineRouter | PrefillBalancer | DecodeBalancer:
    if name in _BASELINES:
        return BaselineRouter(_BASELINES[name])
    return PrefillBalancer() if role == "prefill" else DecodeBalancer(streams)
