"""The handoff of a request's KV from a prefill worker to a decode worker."""

import asyncio
import contextlib
from dataclasses import replace

from rorqual.core.errors import RorqualError
from rorqual.core.request import Request
from rorqual.distributed.gateway.worker_pool import Needs, Reservation, WorkerPool
from rorqual.distributed.messages import Fetch, prefix_of
from rorqual.distributed.policies.work import Job, Load


class Handoff:
    """Reserves a decode worker, which reads the KV while the prefill worker is computing it."""

    def __init__(
        self, pool: WorkerPool, source: Reservation, request: Request, job: Job, needs: Needs
    ) -> None:
        self._pool, self._source, self._job = pool, source, job
        self._computing = True
        self._reserving = asyncio.create_task(
            pool.reserve(pool.decode, replace(job, found=job.tokens), needs)
        )
        self._fetching = asyncio.create_task(self._fetch(prefix_of(request)))

    def __enter__(self) -> "Handoff":
        return self

    def __exit__(self, *exception: object) -> None:
        self._fetching.cancel()
        self._reserving.cancel()
        self._reserving.add_done_callback(_release)

    async def complete(self, timeout: float) -> Reservation | None:
        """Once the prompt is computed, wait for its KV to arrive, for `timeout` at most."""
        self._computing = False
        self._source.close()
        reservation = await self._reserving
        await asyncio.wait([self._fetching], timeout=timeout)
        self._fetching.cancel()
        return reservation

    async def _fetch(self, request: Request) -> None:
        with contextlib.suppress(RorqualError):
            reservation = await asyncio.shield(self._reserving)
            if reservation and reservation.worker is not self._source.worker:
                load = Load(streams=1, tokens=self._job.tokens)
                source = self._source.worker.address
                await reservation.client.finish(Fetch(request, source, self._computing, load))


def _release(reserving: asyncio.Task[Reservation | None]) -> None:
    if (
        not reserving.cancelled()
        and not reserving.exception()
        and (reservation := reserving.result())
    ):
        reservation.close()
