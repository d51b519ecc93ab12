"""The step loop: it keeps the back end one step ahead of the host."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from rorqual.backends.step import Backend, Chunk, Launched, LogitsRequest, Step
from rorqual.core.request import Sampling
from rorqual.core.service import ServiceStats, TierStats
from rorqual.engine.cache.prefix_cache import PrefixCache
from rorqual.engine.cache.sliding_window import Windows
from rorqual.engine.connector import Connector
from rorqual.engine.connector.context import TransferContext
from rorqual.engine.cost import CostModel
from rorqual.engine.scheduler import Scheduler, StepPlan
from rorqual.engine.sequence import Message, Sequence
from rorqual.engine.speculative import Speculator
from rorqual.engine.speculative.drafter import DrafterRunner
from rorqual.store.store import Store

STEP_SECONDS = 0.16  # The gap that a stream may see while others' prompts are computed.
_DEADLINE_SECONDS = 0.05  # How closely the deadlines of transfers are kept.


Speculation = Callable[[Backend, CostModel], Speculator]


def speculate(backend: Backend, cost: CostModel) -> Speculator:
    return Speculator(
        cost, DrafterRunner(backend, cost.fixed) if backend.limits.draft_block else None
    )


@dataclass(slots=True)
class _Flight:
    plan: StepPlan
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
    ) -> None:
        """`wake` is called, from any thread, when there is reason to `step` again."""
        self._backend, self._store, self._wake = backend, store, wake
        self._step_seconds, self._speculation = step_seconds, speculation
        # One step may be unlucky, and a slow guess would cut short turns into many steps.
        quickest = min(self.probe() for _ in range(4))
        self.cost = CostModel(max(quickest, 1e-6))
        self._steps = self._computed_tokens = 0
        self._begin()

    @property
    def rest(self) -> float | None:
        """How long the next `step` can wait for a request or a wake. None is for ever."""
        if self._moving:
            return 0
        return _DEADLINE_SECONDS if self.scheduler.running or self.scheduler.waiting else None

    def step(self) -> list[tuple[Sequence, Message]]:
        """Launch the next step, then settle the previous one, unless drafts need that first."""
        previous, self._moving = self._in_flight, bool(self._in_flight)
        first = previous is not None and self.scheduler.awaits(previous.plan)
        events = self._settle(previous) if previous and first else []
        self.transfers.poll()
        plan = self.scheduler.plan()
        self._in_flight = _Flight(plan, self._backend.launch(plan.step), first) if plan else None
        self._moving |= bool(plan)
        if previous and not first:
            events = self._settle(previous)
        if self._in_flight:
            self._send_masks(self._in_flight)
            advanced = self._in_flight.plan.advanced
            self.transfers.offers.follow(advanced)
            events += [(each, progress) for each in advanced if (progress := each.progress())]
        if previous:  # Only now, so that the back end does not wait for it.
            self._learn(previous)
        self.transfers.dock.step_settled(another_is_running=bool(plan))
        return events

    def probe(self) -> float:
        """Time a step of one token. It overwrites a page, so none may be in use."""
        step = Step([Chunk([0], 0, [0], [0])], [LogitsRequest(0, Sampling())])
        return self._backend.launch(step).wait().seconds

    def reset(self) -> None:
        """Forget every sequence and page."""
        self._revoke_loans()
        self._begin()

    def close(self) -> None:
        """End every sequence, save what they have computed, and close store and back end."""
        try:
            for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
                self.scheduler.cancel(sequence)
            self.step()
        finally:
            self._store.close()
            self._revoke_loans()
            self._backend.close()

    def stats(self) -> ServiceStats:
        scheduler, page_bytes = self.scheduler, self._backend.page_bytes
        window_bytes = self._backend.window_page_bytes if scheduler.windows else 0
        held, idle, capacity = (
            getattr(scheduler.pool, name) * page_bytes
            + getattr(scheduler.windows.pool, name) * window_bytes
            for name in ("held", "idle", "capacity")
        )
        memory = TierStats(
            name="memory", hit_tokens=self.transfers.memory_hits, stored_bytes=held + idle
        )
        return ServiceStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_bytes_active=held,
            kv_bytes_cached=idle,
            kv_bytes_capacity=capacity,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=scheduler.preemptions,
            tiers=(memory, *self._store.stats()),
            drafts=self.speculator.stats() if self.speculator else (),
        )

    def _begin(self) -> None:
        limits = self._backend.limits
        pool = PrefixCache(limits.pages, limits.page_tokens)
        windows = Windows(limits, pool, lambda *snapshot: self.transfers.snapped(*snapshot))
        dock = TransferContext(self._store, self._backend, pool, windows, self._wake)
        self.transfers = Connector(dock, self.cost)
        self.speculator = self._speculation(self._backend, self.cost) if self._speculation else None
        self.scheduler = Scheduler(
            limits, pool, windows, self.transfers, self.speculator, self.cost, self._step_seconds
        )
        self._in_flight = None
        self._moving = False
        self._settled_at = 0.0  # By a clock that stands still while a drafter runs.

    def _revoke_loans(self) -> None:
        for loan in self.transfers.dock.loans:
            loan.revoke()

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
        chunks = [(len(chunk.tokens), chunk.start) for chunk in step.chunks]
        self.cost.observe(chunks, len(step.reads), flight.seconds)
        if self.speculator:
            self.speculator.settled(flight.seconds)

    def _send_masks(self, flight: _Flight) -> None:
        """Masks follow from the tokens just settled, and are made while the forward pass runs."""
        plan = flight.plan
        if any(read.masked for read in plan.step.reads):
            needed_at = time.monotonic() + self.cost.rows(plan.rows)
            masks: list[bytes] = []
            for index, (sequence, read) in enumerate(
                zip(plan.readers, plan.step.reads, strict=True)
            ):
                if index == len(masks):  # Otherwise it is a draft's, and came with the one before.
                    masks += sequence.masks(needed_at) if read.masked else [b""]
            flight.launched.allow(masks)
