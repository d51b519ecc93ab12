"""The step loop plans a step and launches it, while the back end still runs the one before."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from rorqual.backends.step import Backend, Chunk, Launched, LogitsRequest, Step
from rorqual.core.request import Sampling
from rorqual.core.service import ServiceStats, TierStats
from rorqual.engine.cache.manager import CacheManager
from rorqual.engine.cache.state import ModelState
from rorqual.engine.cache.thinning import Thinning
from rorqual.engine.connector.loader import Loader
from rorqual.engine.connector.pinned import TransferContext
from rorqual.engine.connector.receiver import KvReceiver
from rorqual.engine.connector.saver import Saver
from rorqual.engine.connector.sender import KvSender
from rorqual.engine.cost import CostModel
from rorqual.engine.interfaces import Message
from rorqual.engine.scheduler import Scheduler, StepPlan
from rorqual.engine.sequence import Sequence
from rorqual.engine.speculative import Speculator
from rorqual.engine.speculative.drafter import DrafterRunner
from rorqual.engine.speculative.phrases import PhraseTable
from rorqual.store.store import Store

STEP_SECONDS = 0.16  # The gap that a stream may see while others' prompts are computed.
_DEADLINE_SECONDS = 0.05  # How closely the deadlines of transfers are kept.
_PREPARING_SECONDS = 1e-4  # Between pieces.
_LEARN_EVERY = 4
# The first touch of memory can take longer than reading a hit into it. So pages are prepared: for a
# while at start, and the rest when the engine is idle, in pieces that delay no request much.
_PREPARING_AT_START = 0.5  # Seconds.
_PREPARED_AT_START, _PREPARED_AT_ONCE = 64 << 20, 4 << 20  # Bytes in a piece.

Speculation = Callable[[Backend, CacheManager, CostModel], Speculator]


def speculate(
    backend: Backend, cache: CacheManager, cost: CostModel, phrases: PhraseTable | None = None
) -> Speculator:
    drafter = DrafterRunner(backend, cost.fixed) if backend.limits.draft_block else None
    return Speculator(cache, cost, drafter, phrases=phrases)


@dataclass(slots=True)
class _Flight:
    plan: StepPlan[Sequence]
    launched: Launched
    paused: bool  # It was planned only when the step before had ended.
    seconds: float = 0


class StepLoop:
    _in_flight: _Flight | None

    def __init__(
        self,
        backend: Backend,
        store: Store,
        wake: Callable[[], None],
        step_seconds: float = STEP_SECONDS,
        speculation: Speculation | None = speculate,
        largest_hit: int = 0,
    ) -> None:
        """`wake` is called, from any thread, when there is reason to `step` again.

        `largest_hit` is the most pages that the first load could bring.
        """
        self._backend, self._store, self._wake = backend, store, wake
        self._step_seconds, self._speculation = step_seconds, speculation
        # One step may be unlucky, and a slow guess would cut short turns into many steps.
        trials = [self.probe(), self.probe()]
        if min(trials) < step_seconds:  # With a slower model, more would delay the start.
            trials += [self.probe(), self.probe()]
        self.cost = CostModel(max(min(trials), 1e-6))
        self._steps = self._computed_tokens = 0
        self._begin()
        self._unprepared = range(min(largest_hit, backend.limits.pages))
        deadline = time.monotonic() + _PREPARING_AT_START
        self._prepare_pages(_PREPARED_AT_START)
        while self._unprepared and time.monotonic() < deadline:
            self._prepare_pages(_PREPARED_AT_START)

    @property
    def idle_timeout(self) -> float | None:
        """How long the next `step` can wait for a request or a wake. None is for ever."""
        if self._moving:
            return 0
        if self.scheduler.running or self.scheduler.waiting:
            return _DEADLINE_SECONDS
        return _PREPARING_SECONDS if self._unprepared else None

    def step(self) -> list[tuple[Sequence, Message]]:
        """Launch the next step, then settle the previous one, unless drafts need that first."""
        previous, self._moving = self._in_flight, bool(self._in_flight)
        first = previous is not None and self._must_settle_first(previous.plan)
        events = self._settle(previous) if previous and first else []
        for transfers in (self._saver, self.loader, self.receiver):
            transfers.poll()
        if plan := self.scheduler.plan():
            self.loader.give_way()
        self._in_flight = _Flight(plan, self._backend.launch(plan.step), first) if plan else None
        self._moving |= bool(plan)
        if previous and not first:
            events = self._settle(previous)
        if self._in_flight:
            self._send_masks(self._in_flight)
            advanced = self._in_flight.plan.advanced
            self.sender.follow(advanced)
            events += [(each, progress) for each in advanced if (progress := each.progress())]
        if previous:  # Only now, so that the back end does not wait for it.
            self._learn(previous)
        self.transfers.step_settled(another_is_running=bool(plan))
        if not self._moving:
            self.loader.compute_ahead(self.scheduler.lone_seconds)
            if not (self.scheduler.running or self.scheduler.waiting):
                self._prepare_pages(_PREPARED_AT_ONCE)
        return events

    def probe(self) -> float:
        """Time a step of one token. It overwrites a page, so none may be in use."""
        step = Step([Chunk([0], 0, [0], [0])], [LogitsRequest(0, Sampling())])
        return self._backend.launch(step).wait().seconds

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Forget the selected tenants' transfers, pages and replies. Cancel their sequences first.

        A step in flight may still write to those pages, but steps run in order, so they can be
        reused. Other kinds of state go with the pages that they are found by.
        """
        transfers = (self._saver, self.loader, self.sender, self.receiver)
        for part in (*transfers, self.state.prefix_cache, self._thinning):
            part.erase(selects)
        if self.speculator:
            self.speculator.erase(selects)

    def reset(self) -> None:
        """Forget every sequence and page."""
        self._revoke_pins()
        self._computed_tokens += self.loader.computed_tokens
        self._begin()

    def close(self) -> None:
        """End every sequence, save what they have computed, and close store and back end."""
        try:
            for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
                self.scheduler.cancel(sequence)
            self.step()
        finally:
            self._store.close()
            self._revoke_pins()
            self._backend.close()

    def stats(self) -> ServiceStats:
        scheduler, sizes = self.scheduler, self.state.block_bytes
        pools = [(kind.pool, sizes[kind.part]) for kind in self.state.kinds if kind.pool]
        held = sum(pool.held * size for pool, size in pools)
        idle = sum(pool.idle * size for pool, size in pools)
        capacity = sum(pool.capacity * size for pool, size in pools)
        hits = self._cache.memory_hits
        memory = TierStats(name="memory", hit_tokens=hits, stored_bytes=held + idle)
        return ServiceStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_bytes_active=held,
            kv_bytes_cached=idle,
            kv_bytes_capacity=capacity,
            steps=self._steps,
            computed_tokens=self._computed_tokens + self.loader.computed_tokens,
            preemptions=scheduler.preemptions,
            tiers=(memory, *self._store.stats()),
            drafts=self.speculator.stats() if self.speculator else (),
        )

    def _begin(self) -> None:
        """Put the parts together. Each knows only those that are made before it."""
        backend, cost = self._backend, self.cost
        self.state = ModelState(backend)
        self.transfers = TransferContext(self._store, backend, self.state, self._wake)
        self.loader, self._saver = Loader(self.transfers, cost), Saver(self.transfers)
        self.sender, self.receiver = KvSender(self.transfers), KvReceiver(self.transfers)
        self._thinning = Thinning(self.state, self._store)
        self._cache = cache = CacheManager(self.state, self.loader, self._saver, self._thinning)
        self.speculator = self._speculation(backend, cache, cost) if self._speculation else None
        self.scheduler = Scheduler(backend.limits, cache, self.speculator, cost, self._step_seconds)
        self._in_flight = None
        self._moving = False
        self._settled_at = 0.0  # By a clock that stands still while a drafter runs.

    def _prepare_pages(self, size: int) -> None:
        """Prepare the next so many bytes of the pages that have never been used."""
        first = max(self._unprepared.start, self.state.prefix_cache.touched)
        end = min(first - (-size // self.state.block_bytes["kv"]), self._unprepared.stop)
        self._unprepared = range(end, self._unprepared.stop)
        if first < end:
            self._backend.prepare_pages(first, end)

    def _revoke_pins(self) -> None:
        for pinned in self.transfers.pinned:
            pinned.revoke()

    def _must_settle_first(self, launched: StepPlan[Sequence]) -> bool:
        """Say whether the next plan needs this one's results: to verify drafts, or to make some."""
        if launched.drafts or not self.speculator:
            return launched.drafts > 0
        streams = [each for each in self.scheduler.running if each.remaining == 1]
        return self.speculator.look_ahead(streams, self.scheduler.room_for_drafts)

    def _settle(self, flight: _Flight) -> list[tuple[Sequence, Message]]:
        outcome = flight.launched.wait()
        flight.seconds = outcome.seconds
        if self.speculator:
            now = time.perf_counter() - self.speculator.drafting_seconds
            if flight.paused:
                self.cost.observe_pause(now - self._settled_at - outcome.seconds)
            self._settled_at = now
        self._steps += 1
        self._computed_tokens += flight.plan.rows
        return self.scheduler.commit(flight.plan, outcome.tokens)

    def _learn(self, flight: _Flight) -> None:
        step = flight.plan.step
        # Plain decode steps are all alike, and learning takes a third of this thread's time.
        if flight.plan.rows > len(step.chunks) or self._steps % _LEARN_EVERY == 0:
            chunks = [(len(chunk.tokens), chunk.start) for chunk in step.chunks]
            self.cost.observe(chunks, len(step.logits_requests), flight.seconds)
        if self.speculator:
            self.speculator.settled(flight.seconds)

    def _send_masks(self, flight: _Flight) -> None:
        """Send the masks that follow the tokens just settled, while the forward pass runs."""
        plan, requests = flight.plan, flight.plan.step.logits_requests
        if any(request.masked for request in requests):
            needed_at = time.monotonic() + self.cost.rows(plan.rows)
            masks: list[bytes] = []
            for index, (sequence, request) in enumerate(zip(plan.receivers, requests, strict=True)):
                if index == len(masks):  # Otherwise it is a draft's, and came with the one before.
                    masks += sequence.masks(needed_at) if request.masked else [b""]
            flight.launched.allow(masks)
