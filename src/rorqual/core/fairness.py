"""Fair shares: the pure policy by which callers divide whatever is scarce.

It has two levels. Tenants share evenly by the work that they use, however much each of them sends.
Within a tenant, the calls do, so that one with many choices or prompts does not starve the next.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Generic, NamedTuple, Protocol, TypeVar

from rorqual.core.errors import OverloadedError

LOOKAHEAD = 8  # How many jobs are tried, for one that can start when those before it cannot.
# One caller gives way to another only if it holds this many times as much. So near equals never
# take room from each other, back and forth.
_MARGIN = 2


class Owned(Protocol):
    """A job, or anything else that is done for one call of one tenant."""

    @property
    def tenant(self) -> str: ...

    @property
    def call(self) -> Hashable: ...


class Owner(NamedTuple):
    """The plainest `Owned`."""

    tenant: str
    call: Hashable


J = TypeVar("J", bound=Owned)


class VirtualTime:
    """The work that each tenant has had, as virtual time. An idle tenant saves nothing up."""

    def __init__(self) -> None:
        self._had: dict[str, float] = {}
        self._level = 0.0  # What the tenant that was served last had had by then.

    def of(self, tenant: str) -> float:
        return max(self._had.get(tenant, 0), self._level)

    def charge(self, tenant: str, cost: float) -> None:
        self._level = self.of(tenant)
        self._had[tenant] = self._level + cost

    def adjust(self, tenant: str, cost: float) -> None:
        """Add a cost that became known only after the tenant was served."""
        self._had[tenant] = self.of(tenant) + cost


class FairQueue(Generic[J]):
    """Waiting jobs. The tenant that has had the least is next, and its calls take turns.

    Change nothing while iterating.
    """

    def __init__(self) -> None:
        self.cost = 0.0  # Of all that wait.
        self.usage = VirtualTime()
        self._count = 0
        self._waiting: dict[str, OrderedDict[Hashable, OrderedDict[J, float]]] = {}

    def __len__(self) -> int:
        return self._count

    def __contains__(self, job: J) -> bool:
        return job in self._waiting.get(job.tenant, OrderedDict()).get(job.call, ())

    def __iter__(self) -> Iterator[J]:
        return (job for _, calls in self.by_tenant() for jobs in calls for job in jobs)

    def by_tenant(self) -> Iterator[tuple[str, Iterable[Iterable[J]]]]:
        """Each tenant's calls, with their jobs, all in the order that they should be tried."""
        for tenant in sorted(self._waiting, key=self.usage.of):
            yield tenant, self._waiting[tenant].values()

    def heads(self) -> Iterator[J]:
        """The next job of each tenant's first few calls."""
        return (
            next(iter(jobs)) for _, calls in self.by_tenant() for jobs in islice(calls, LOOKAHEAD)
        )

    def add(self, job: J, cost: float, *, first: bool = False) -> None:
        """Queue a job. `first` puts it ahead of its tenant's other jobs."""
        calls = self._waiting.setdefault(job.tenant, OrderedDict())
        jobs = calls.setdefault(job.call, OrderedDict())
        jobs[job] = cost
        if first:
            calls.move_to_end(job.call, last=False)
            jobs.move_to_end(job, last=False)
        self.cost += cost
        self._count += 1

    def serve(self, job: J) -> None:
        """Take the job out, and charge its cost to its tenant."""
        self._waiting[job.tenant].move_to_end(job.call)
        self.usage.charge(job.tenant, self.remove(job))

    def remove(self, job: J) -> float:
        calls = self._waiting[job.tenant]
        cost = calls[job.call].pop(job)
        if not calls[job.call]:
            del calls[job.call]
        if not calls:
            del self._waiting[job.tenant]
        self._count -= 1
        self.cost = self.cost - cost if self._count else 0.0
        return cost

    def ahead_of(self, tenant: str, cost: float) -> float:
        """About how much would be served before a further call of this tenant's was done."""
        totals = {
            name: sum(sum(jobs.values()) for jobs in calls.values())
            for name, calls in self._waiting.items()
            if name != tenant
        }
        calls = self._waiting[tenant].values() if tenant in self._waiting else ()
        own = sum(next(iter(jobs.values())) for jobs in calls)  # Each has one turn before it.
        return own + sum(min(total, own + cost) for total in totals.values())


class Holdings:
    """How much of one resource, such as KV pages, each tenant and each call holds."""

    def __init__(self, amounts: Iterable[tuple[Owned, int]] = ()) -> None:
        self._tenants: Counter[str] = Counter()
        self._calls: Counter[Owner] = Counter()
        self._jobs: Counter[Owner] = Counter()
        self._crowded: set[Owner] = set()  # Calls with several jobs.
        for job, amount in amounts:
            self.add(job, amount)

    @property
    def total(self) -> int:
        return self._tenants.total()

    def add(self, job: Owned, amount: int) -> None:
        self._change(Owner(job.tenant, job.call), amount, 1)

    def remove(self, job: Owned, amount: int) -> None:
        self._change(Owner(job.tenant, job.call), -amount, -1)

    def of(self, job: Owned) -> tuple[int, int]:
        """Give what the job's tenant holds, and what its call does."""
        return self._tenants[job.tenant], self._calls[Owner(job.tenant, job.call)]

    def is_owed_by_others(self, claimant: Owned, amount: int) -> bool:
        """Say whether another tenant gives way to the claimant."""
        others = (Owner(tenant, None) for tenant in self._tenants)
        return any(self.gives_way(each, claimant, amount) for each in others)

    def weight(self, job: Owned) -> tuple[int, int]:
        """A key that is greatest for the jobs that should give way first."""
        owner = Owner(job.tenant, job.call)
        return self._tenants[job.tenant], self._calls[owner] if owner in self._crowded else 0

    def gives_way(self, holder: Owned, claimant: Owned, amount: int) -> bool:
        """Whether the holder has far more than the claimant would, with `amount` added."""
        of_tenant, of_call = self.weight(holder)
        if holder.tenant != claimant.tenant:
            return 0 < of_tenant >= _MARGIN * (self._tenants[claimant.tenant] + amount)
        own = self._calls[Owner(claimant.tenant, claimant.call)]
        return 0 < of_call >= _MARGIN * (own + amount)

    def is_owed(self, claimant: Owned, amount: int) -> bool:
        """Whether anyone gives way to the claimant."""
        return self.is_owed_by_others(claimant, amount) or any(
            self.gives_way(each, claimant, amount) for each in self._crowded
        )

    def _change(self, owner: Owner, amount: int, jobs: int) -> None:
        _add(self._tenants, owner.tenant, amount)
        _add(self._calls, owner, amount)
        if _add(self._jobs, owner, jobs) > 1:
            self._crowded.add(owner)
        else:
            self._crowded.discard(owner)


def is_short(size: int, blocked: int) -> bool:
    """Say whether a job is short enough to start before one that does not fit yet."""
    return _MARGIN * size <= blocked


K = TypeVar("K")


def max_min_shares(demands: Mapping[K, float], capacity: float) -> dict[K, float]:
    """Meet small demands, and divide the rest of the capacity evenly among the large ones.

    No share is cut below the smallest demand, since nobody would gain by that.
    """
    shares, least = {}, min(demands.values(), default=0)
    for done, key in enumerate(sorted(demands, key=demands.__getitem__)):
        shares[key] = min(demands[key], max(capacity / (len(demands) - done), least))
        capacity -= shares[key]
    return shares


class QueuePlaces:
    """Who may wait for a first token. A tenant that fills the queue shuts out only itself.

    A call takes one place, however many choices it has.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._calls: Counter[Hashable] = Counter()
        self._tenants: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._calls)

    def __contains__(self, job: Owned) -> bool:
        return job.call in self._calls

    def join(self, job: Owned, retry_after: int | None = None) -> None:
        if job not in self:
            share = self._places / len({*self._tenants, job.tenant})
            if len(self) >= self._places * (1 if self._tenants[job.tenant] >= share else 2):
                complaint = f"the queue is full: {len(self)} requests are waiting"
                raise OverloadedError(complaint, retry_after)
            self._tenants[job.tenant] += 1
        self._calls[job.call] += 1

    def leave(self, job: Owned) -> None:
        if not _add(self._calls, job.call, -1):
            _add(self._tenants, job.tenant, -1)

    @contextlib.contextmanager
    def place(self, job: Owned, retry_after: int | None = None) -> Iterator[None]:
        self.join(job, retry_after)
        try:
            yield
        finally:
            self.leave(job)


def _add(counts: Counter[K], key: K, amount: int) -> int:
    """Add to a count, and drop it at zero."""
    counts[key] += amount
    return counts[key] or counts.pop(key)
