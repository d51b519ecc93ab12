"""Admits requests, and gives each to the workers of one numerics id."""

import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace

from rorqual.core.errors import OverloadedError
from rorqual.core.events import Accepted, Event
from rorqual.core.fairness import QueuePlaces
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Request
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.distributed.gateway.images import Encodings
from rorqual.distributed.gateway.registry import WorkerHandle, WorkerRegistry
from rorqual.distributed.gateway.router import RequestRouter, RoutingContext
from rorqual.distributed.gateway.worker_pool import WorkerPool
from rorqual.distributed.index.index import Index
from rorqual.distributed.rpc.sockets import Sockets
from rorqual.distributed.secret import Secret
from rorqual.engine.grammar import Grammars, GrammarVocabulary

_LONGEST_RETRY_AFTER = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class AdmissionLimits:
    max_queue: int = EngineOptions().max_queue
    max_wait: float = math.inf  # Seconds before a prompt would be begun.
    retention: float = StoreOptions().retention


class Gateway:
    """It belongs to the running event loop. Give its `registry` the cluster's list of workers."""

    def __init__(
        self,
        model: str,
        secret: Secret,
        index: Index,
        admission: AdmissionLimits,
        vocabulary: GrammarVocabulary | None = None,
    ) -> None:
        self._sockets = Sockets(secret)
        self.registry = WorkerRegistry(self._sockets, self._changed)
        self.worker_pool: WorkerPool | None = None  # The one that new requests go to.
        self.wanted: dict[str, int] = {}
        self._model, self._admission, self._vocabulary = model, admission, vocabulary
        self._worker_pools: dict[str, WorkerPool] = {}
        self._queue = QueuePlaces(admission.max_queue)
        self._grammars: Grammars | None = None
        key, retention = secret.key("index"), admission.retention
        self._fleet = RoutingContext(self.registry, index, Encodings(), key, retention, Counter())

    @property
    def info(self) -> ServiceInfo:
        assert self.worker_pool, "no worker has reported"
        return self.worker_pool.info

    def stats(self) -> ServiceStats:
        queued = sum(
            len(c.prefill.queue) + len(c.decode.queue) for c in self._worker_pools.values()
        )
        stats = self.registry.stats()
        moves = dict(self._fleet.moves)
        return replace(
            stats,
            waiting=stats.waiting + queued,
            outage=None if self.worker_pool and self.worker_pool.decoders else "no worker is ready",
            wanted_workers=self.wanted,
            moves=moves,
        )

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        if not (worker_pool := self.worker_pool) or not worker_pool.decoders:
            raise OverloadedError("no worker is ready", retry_after=5)
        request.check(worker_pool.info.vocab_size, worker_pool.info.max_context)
        if request.grammar:  # A bad one must be refused while the status is still open.
            self._grammars = self._grammars or Grammars(
                self._vocabulary, worker_pool.info.vocab_size, 0
            )
            await self._grammars.check(request)
        router = RequestRouter(request, worker_pool, self._fleet)
        job = await router.survey()
        wait = 0 if request in self._queue else worker_pool.wait(job)
        if (excess := wait - self._admission.max_wait) > 0:
            complaint = f"the fleet is overloaded: this prompt would wait {wait:.0f} seconds"
            raise OverloadedError(complaint, _retry_after(excess))
        with ExitStack() as queued:
            queued.enter_context(self._queue.place(request, _retry_after(wait / 2)))
            yield Accepted()
            async with aclosing(router.events(job)) as events:
                async for event in events:
                    if router.is_streaming:
                        queued.close()
                    yield event

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Drop the selected tenants' grammars. Any thread may call."""
        if self._grammars:
            self._grammars.erase(selects)

    def close(self) -> None:
        if self._grammars:
            self._grammars.close()
        self.registry.close()
        self._sockets.close()

    def _changed(self, member: WorkerHandle) -> None:
        if not member.reported or member.report.model != self._model:
            return
        report = member.report
        if not (worker_pool := self._worker_pools.get(report.info.numerics_id)):
            worker_pool = self._worker_pools[report.info.numerics_id] = WorkerPool(
                report.info, report.costs
            )
        worker_pool.update(member)
        worker_pool.learn(member)
        # Of equals the latest, which is where an upgrade is going.
        self.worker_pool = max(reversed(self._worker_pools.values()), key=_strength)


def _strength(worker_pool: WorkerPool) -> tuple[bool, int]:
    return bool(worker_pool.decoders), len(worker_pool.members)


def _retry_after(seconds: float) -> int:
    return min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)
