"""Admits requests, and gives each to the workers of one numerics id."""

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace

from rorqual.core.errors import OverloadedError
from rorqual.core.events import Accepted, Event
from rorqual.core.fairness import QueuePlaces
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Request
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.distributed.gateway.registry import WorkerHandle, WorkerRegistry
from rorqual.distributed.gateway.router import RequestRouter, RoutingContext
from rorqual.distributed.gateway.worker_pool import WorkerPool
from rorqual.distributed.index.index import Index
from rorqual.distributed.rpc.protocol import Transport
from rorqual.engine.grammar import Grammars, GrammarVocabulary

_LONGEST_RETRY_AFTER = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class GatewayOptions:
    max_queue: int = EngineOptions().max_queue
    max_wait: float = math.inf  # Seconds before a prompt would be begun.
    retention: float = StoreOptions().retention
    absence_seconds: float = 120  # How long running requests wait while there is no worker.
    fetch_seconds: float = 5  # The least that a request waits for KV from another worker.


class Gateway:
    """The `Service` of a fleet, on the running event loop. Tell its `registry` of the workers."""

    def __init__(
        self,
        model: str,
        transport: Transport,
        index: Index,
        index_key: bytes,
        options: GatewayOptions,
        vocabulary: GrammarVocabulary | None = None,
    ) -> None:
        self.registry = WorkerRegistry(transport, self._changed)
        self.pool: WorkerPool | None = None  # The one that new requests go to.
        self.wanted: dict[str, int] = {}
        self._model, self._options, self._vocabulary = model, options, vocabulary
        self._pools: dict[str, WorkerPool] = {}
        self._queue = QueuePlaces(options.max_queue)
        self._grammars: Grammars | None = None
        self._context = RoutingContext(
            self.registry, index, index_key, options.fetch_seconds, options.retention
        )

    @property
    def info(self) -> ServiceInfo:
        assert self.pool, "no worker has reported"
        return self.pool.info

    def stats(self) -> ServiceStats:
        queued = sum(len(p.prefill.queue) + len(p.decode.queue) for p in self._pools.values())
        stats = self.registry.stats()
        return replace(
            stats,
            waiting=stats.waiting + queued,
            outage=None if self.pool and self.pool.decoders else "no worker is ready",
            wanted_workers=self.wanted,
            moves=dict(self._context.moves),
        )

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        if not (pool := self.pool) or not pool.decoders:
            raise OverloadedError("no worker is ready", retry_after=5)
        request.check(pool.info.vocab_size, pool.info.max_context)
        unenforced: tuple[str, ...] = ()
        if request.grammar:  # A bad one must be refused while the status is still open.
            self._grammars = self._grammars or Grammars(self._vocabulary, pool.info.vocab_size, 0)
            unenforced = await self._grammars.check(request)
        router = RequestRouter(request, pool, self._context)
        job = await router.survey()
        wait = 0 if request in self._queue else pool.wait(job)
        if (excess := wait - self._options.max_wait) > 0:
            complaint = f"the fleet is overloaded: this prompt would wait {wait:.0f} seconds"
            raise OverloadedError(complaint, _retry_after(excess))
        with ExitStack() as queued:
            queued.enter_context(self._queue.place(request, _retry_after(wait / 2)))
            yield Accepted(unenforced)
            await router.encode_images()
            async with aclosing(router.events()) as events:
                async for event in events:
                    if router.is_streaming:
                        queued.close()
                    yield event

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Drop the selected tenants' grammars and images. Any thread may call."""
        self._context.images.encoders.erase(selects)
        if self._grammars:
            self._grammars.erase(selects)

    def close(self) -> None:
        if self._grammars:
            self._grammars.close()
        self.registry.close()

    def _changed(self, worker: WorkerHandle) -> None:
        if not worker.reported or worker.report.model != self._model:
            return
        info, costs = worker.report.info, worker.report.costs
        if not (pool := self._pools.get(info.numerics_id)):
            pool = WorkerPool(info, costs, self._options.absence_seconds)
            self._pools[info.numerics_id] = pool
        pool.update(worker)
        pool.learn(worker)
        # Of equals the latest, which is where an upgrade is going.
        self.pool = max(reversed(self._pools.values()), key=_strength)


def _strength(pool: WorkerPool) -> tuple[bool, int]:
    return bool(pool.decoders), len(pool.workers)


def _retry_after(seconds: float) -> int:
    return min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)
