"""Loads a model when a request needs it, and unloads it when another needs its room.

All of this belongs to the server's event loop.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import replace
from typing import NamedTuple, Protocol

from rorqual.core.errors import RorqualError
from rorqual.core.fairness import Owned, QueuePlaces
from rorqual.core.options import ModelKind
from rorqual.core.service import ServiceStats, add_up, counts_of
from rorqual.frontend.pipeline import Pipeline
from rorqual.server.errors import LoadError
from rorqual.server.registry.model import ModelStatus
from rorqual.server.registry.turns import Residency, plan_turns

log = logging.getLogger(__name__)

# Seconds before a failed load is tried again, doubled each time, since a try may unload others.
FIRST_RETRY, LONGEST_RETRY = 5.0, 300.0


class Footprint(NamedTuple):
    """The memory that a loaded model takes."""

    size: int = 0
    device: str = ""
    budget: int = 0  # For all models on that device.


class ModelSource(Protocol):
    """What knows how to load one model, any number of times."""

    kind: ModelKind | None
    pipeline: Pipeline | None  # Once it has been loaded. It counts tokens even after an unload.

    async def measure(self) -> Footprint:
        """Open the checkpoint, and download it if need be."""

    def load(self, on_loss: Callable[[], None]) -> AbstractAsyncContextManager[Pipeline]:
        """Hold the model in memory. `on_loss` is called if it fails for good."""


class _Waiter(NamedTuple):
    arrived_at: float
    lease: ExitStack
    admitted: asyncio.Future[Pipeline]


class Residents:
    """The models that share memory. It carries out the policy's plans."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.models: list[OnDemandModel] = []
        self._timer: asyncio.TimerHandle | None = None

    def review(self) -> None:
        """Plan anew. Call it after any change."""
        now, review_at = self.clock(), math.inf
        for device, budget in {each.footprint[1:] for each in self.models}:
            sharers = [each for each in self.models if each.footprint.device == device]
            plan = plan_turns([each.residency for each in sharers], budget, now)
            review_at = min(review_at, plan.review_at)
            for model in sharers:
                own = model.residency
                model.follow(own in plan.load, own in plan.unload, own in plan.drain)
        if self._timer:
            self._timer.cancel()
        if review_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(review_at - now, self.review)

    async def aclose(self) -> None:
        """Unload all, once their requests have ended. A load under way is abandoned."""
        await asyncio.gather(*(model.close() for model in self.models))


class OnDemandModel:
    """A `ServedModel` that is in memory only while there is room for it."""

    def __init__(self, name: str, source: ModelSource, residents: Residents, max_queue: int):
        self.name = name
        self.footprint, self.residency = Footprint(), Residency()
        self._source, self._residents, self._clock = source, residents, residents.clock
        self._queue = QueuePlaces(max_queue)
        self._waiters: dict[_Waiter, None] = {}  # An ordered set.
        self._life: asyncio.Task[None] | None = None  # From opening to the end of unloading.
        self._moved = asyncio.Event()  # It may stop waiting, or must stop being loaded.
        self._loaded: Pipeline | None = None
        self._draining = self._retiring = False
        self._past = ServiceStats()
        self._loads = self._failed_loads = 0
        self._load_seconds = 0.0
        self._fault: str | None = None
        self._retry_at, self._retry_seconds = -math.inf, FIRST_RETRY
        residents.models.append(self)

    @property
    def kind(self) -> ModelKind | None:
        return self._source.kind

    def status(self) -> ModelStatus:
        state, pipeline = self.residency.state, self._source.pipeline
        stats = self._loaded.service.stats() if self._loaded else ServiceStats()
        total = add_up([self._past, stats, ServiceStats(waiting=len(self._waiters))])
        of_fleet = {name: getattr(stats, name) for name in ("workers", "wanted_workers", "moves")}
        has_failed = self._fault is not None and state == "unloaded"
        return ModelStatus(
            state="failed" if has_failed else "loading" if state == "opening" else state,
            info=pipeline.service.info if pipeline else None,
            stats=replace(total, outage=stats.outage, **of_fleet),
            memory_bytes=self.residency.size * (state in ("loading", "loaded", "unloading")),
            loads=self._loads,
            load_seconds=self._load_seconds,
            failed_loads=self._failed_loads,
            fault=self._fault,
        )

    async def acquire(self, request: Owned, lease: ExitStack, weights: bool = True) -> Pipeline:
        if not weights and (pipeline := self._source.pipeline):  # Another thread may drop it.
            return pipeline
        if self._fault and self._clock() < self._retry_at:
            raise LoadError(self.name, self._fault)
        if self._is_open:
            return self._lend(lease)
        with self._queue.place(request):
            waiter = _Waiter(self._clock(), lease, asyncio.get_running_loop().create_future())
            self._waiters[waiter] = None
            self._review()
            try:
                return await waiter.admitted
            finally:
                if waiter in self._waiters:  # Its client has left.
                    del self._waiters[waiter]
                    self._review()

    def follow(self, load: bool, unload: bool, drain: bool) -> None:
        """Carry out this model's part of a plan."""
        own, self._draining = self.residency, drain
        if load:
            own.state = "loading"
        elif own.state == "loaded" and (unload or (self._retiring and not own.users)):
            own.state = "unloading"
        else:
            self._admit()
            return
        self._moved.set()

    async def close(self) -> None:
        self._retiring = True
        if life := self._life:
            if self.residency.state in ("opening", "waiting", "loading"):
                life.cancel()
            self._review()
            await asyncio.wait([life])

    @property
    def _is_open(self) -> bool:
        return self.residency.state == "loaded" and not (self._draining or self._retiring)

    def _review(self) -> None:
        own = self.residency
        own.wanted_since = next((each.arrived_at for each in self._waiters), math.inf)
        if self._waiters and not self._life:
            own.state, self._life = "opening", asyncio.create_task(self._live())
        elif not self._waiters and own.state == "waiting":  # They have all left.
            own.state = "unloaded"
            self._moved.set()
        self._residents.review()

    async def _live(self) -> None:
        own = self.residency
        try:
            self.footprint = await self._source.measure()
            own.size = min(self.footprint.size, self.footprint.budget)  # A larger one runs alone.
            own.state = "waiting"
            await self._wait_to_be_moved()
            if self.residency.state == "loading":  # Or its requests have all left.
                await self._stay()
        except Exception as error:
            self._fail(error)
        finally:
            own.state, own.loaded_at = "unloaded", math.inf
            self._life, self._loaded, self._retiring = None, None, False
        self._review()

    async def _stay(self) -> None:
        """Load the model, serve until its room is needed, and unload it."""
        own, began = self.residency, self._clock()
        async with self._source.load(self._retire) as self._loaded:
            own.state, own.loaded_at = "loaded", self._clock()
            own.load_seconds = own.loaded_at - began
            self._loads += 1
            self._load_seconds += own.load_seconds
            self._fault, self._retry_seconds = None, FIRST_RETRY
            summary = self._loaded.service.info.summary
            log.info("loaded %s in %.2fs with %s", self.name, own.load_seconds, summary)
            self._draining = False
            self._admit()  # Before any plan could send it away unused.
            await self._wait_to_be_moved()
            self._past = add_up([self._past, counts_of(self._loaded.service.stats())])
            self._loaded = None
        log.info("unloaded %s", self.name)

    async def _wait_to_be_moved(self) -> None:
        self._moved.clear()
        self._review()
        await self._moved.wait()

    def _retire(self) -> None:
        """Unload a model that has failed, so that its next request loads it afresh."""
        if self.residency.state == "loaded":
            self._retiring = True
            self._review()

    def _fail(self, error: Exception) -> None:
        is_bug = not isinstance(error, RorqualError)
        self._fault = type(error).__name__ if is_bug else str(error)
        log.error("%s failed to load: %s", self.name, self._fault, exc_info=is_bug)
        self._failed_loads += 1
        self._retry_at = self._clock() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY)
        for waiter in self._take_waiters():
            waiter.admitted.set_exception(LoadError(self.name, self._fault))

    def _admit(self) -> None:
        for waiter in self._take_waiters() if self._is_open else ():
            waiter.admitted.set_result(self._lend(waiter.lease))

    def _take_waiters(self) -> list[_Waiter]:
        waiters, self._waiters = self._waiters, {}
        self.residency.wanted_since = math.inf
        return [each for each in waiters if not each.admitted.cancelled()]

    def _lend(self, lease: ExitStack) -> Pipeline:
        assert self._loaded
        self.residency.users += 1
        lease.callback(self._release)
        return self._loaded

    def _release(self) -> None:
        self.residency.users -= 1
        if not self.residency.users:
            self.residency.idle_since = self._clock()
            self._review()
