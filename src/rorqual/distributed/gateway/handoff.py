"""From a prefill worker to a decode worker."""

import asyncio
import contextlib
from dataclasses import replace

from rorqual.core.errors import RorqualError
from rorqual.core.request import Request
from rorqual.distributed.gateway.worker_pool import Needs, Reservation, WorkerPool
from rorqual.distributed.messages import Fetch, prefix_of
from rorqual.distributed.policies.work import Job, Load

_LEAST_PATIENCE = 5.0


def patience(worker_pool: WorkerPool, job: Job) -> float:
    """Seconds to wait for KV from another worker."""
    return max(worker_pool.costs.computing(0, job.tokens), _LEAST_PATIENCE)


class Handoff:
    """Finds a decode worker, which reads the KV while the prefill worker is computing it."""

    def __init__(
        self, worker_pool: WorkerPool, source: Reservation, request: Request, job: Job, needs: Needs
    ) -> None:
        self._worker_pool, self._source, self._job = worker_pool, source, job
        self._computing = True
        self._claiming = asyncio.create_task(
            worker_pool.claim(worker_pool.decode, replace(job, found=job.tokens), needs)
        )
        self._fetching = asyncio.create_task(self._fetch(prefix_of(request)))

    def __enter__(self) -> "Handoff":
        return self

    def __exit__(self, *exception: object) -> None:
        self._fetching.cancel()
        self._claiming.cancel()
        self._claiming.add_done_callback(_close_claim)

    async def complete(self) -> Reservation | None:
        """Call it when the prompt is computed. What has not arrived is loaded or computed."""
        self._computing = False
        self._source.close()
        claim = await self._claiming
        await asyncio.wait([self._fetching], timeout=patience(self._worker_pool, self._job))
        self._fetching.cancel()
        return claim

    async def _fetch(self, request: Request) -> None:
        with contextlib.suppress(RorqualError):
            claim = await asyncio.shield(self._claiming)
            if claim and claim.member is not self._source.member:
                load = Load(streams=1, tokens=self._job.tokens)
                source = self._source.member.address
                await claim.link.finish(Fetch(request, source, self._computing, load))


def _close_claim(claiming: asyncio.Task[Reservation | None]) -> None:
    if not claiming.cancelled() and not claiming.exception() and (claim := claiming.result()):
        claim.close()
