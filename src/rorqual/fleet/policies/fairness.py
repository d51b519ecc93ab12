"""A queue in which tenants share capacity evenly, however much each of them sends."""

from collections import OrderedDict
from collections.abc import Iterator

from rorqual.fleet.policies.work import Job

_BACKLOG_SOUGHT = 8  # Of one tenant's jobs, for one that can start when those before it cannot.


class FairQueue:
    """The tenant that has had the least is next. An idle tenant saves nothing up."""

    def __init__(self) -> None:
        self.cost = 0.0  # Of all that wait.
        self._waiting: dict[str, OrderedDict[Job, float]] = {}
        self._had: dict[str, float] = {}
        self._level = 0.0  # What the tenant that was served last had had by then.

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def __contains__(self, job: Job) -> bool:
        return job in self._waiting.get(job.tenant, ())

    def __iter__(self) -> Iterator[Job]:
        """The first few jobs, in the order that they should be tried. Change nothing meanwhile."""
        for tenant in sorted(self._waiting, key=self._had.__getitem__):
            for _, job in zip(range(_BACKLOG_SOUGHT), self._waiting[tenant], strict=False):
                yield job

    def add(self, job: Job, cost: float) -> None:
        if job.tenant not in self._waiting:
            self._had[job.tenant] = max(self._had.get(job.tenant, 0), self._level)
        self._waiting.setdefault(job.tenant, OrderedDict())[job] = cost
        self.cost += cost

    def serve(self, job: Job) -> None:
        self._level = max(self._level, self._had[job.tenant])
        self._had[job.tenant] += self.remove(job)

    def remove(self, job: Job) -> float:
        cost = self._waiting[job.tenant].pop(job)
        if not self._waiting[job.tenant]:
            del self._waiting[job.tenant]
        self.cost = self.cost - cost if self._waiting else 0.0
        return cost

    def ahead_of(self, tenant: str, cost: float) -> float:
        """About how much would be served before a further job of this tenant's was done."""
        own = sum(self._waiting.get(tenant, {}).values()) + cost
        return sum(min(sum(jobs.values()), own) for jobs in self._waiting.values())
