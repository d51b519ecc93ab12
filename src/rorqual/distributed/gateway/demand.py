"""How many workers of each role the traffic would keep at their quota."""

from collections import Counter

from rorqual.distributed.gateway.registry import WorkerHandle
from rorqual.distributed.gateway.worker_pool import WorkerPool
from rorqual.distributed.policies.decode import MOST_STREAMS

_BACKLOG_SECONDS = 30  # Prompts that wait should be gone in this time.


class Demand:
    """Workers report what all gateways have given them. Only the queues are this gateway's."""

    def __init__(self) -> None:
        self._work: dict[WorkerHandle, float] = {}

    def since(self, seconds: float, worker_pool: WorkerPool) -> dict[str, float]:
        """`seconds` have passed since the last call."""
        demand: dict[str, float] = Counter()  # type: ignore[assignment]
        before, self._work = self._work, {m: m.report.work for m in worker_pool.members.values()}
        for member, work in self._work.items():
            report, load = member.report, member.load
            computing = (work - before.get(member, work)) / seconds
            streaming = max(load.streams / MOST_STREAMS, load.tokens / report.capacity)
            demand[report.role] += computing + streaming
        demand["prefill"] += worker_pool.prefill.queue.cost / _BACKLOG_SECONDS
        for role in ("decode", "all"):
            demand[role] += len(worker_pool.decode.queue) / MOST_STREAMS
        return demand
