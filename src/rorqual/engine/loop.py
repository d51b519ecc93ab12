"""The step loop: it keeps the back end one step ahead of the host."""

from collections.abc import Callable

from rorqual.backends.step import Backend, Chunk, Launched, Read, Step
from rorqual.engine.cost import CostModel
from rorqual.engine.pages import PagePool
from rorqual.engine.scheduler import Plan, Scheduler
from rorqual.engine.sequence import Message, Sequence
from rorqual.engine.transfers import Transfers
from rorqual.engine.transfers.dock import Dock
from rorqual.request import Sampling
from rorqual.service import ServiceStats, TierStats
from rorqual.store.store import Store

STEP_SECONDS = 0.16  # The gap that a stream may see while others' prompts are computed.
_DEADLINE_SECONDS = 0.05  # How closely the deadlines of transfers are kept.


class StepLoop:
    _in_flight: tuple[Plan, Launched] | None

    def __init__(
        self,
        backend: Backend,
        store: Store,
        wake: Callable[[], None],
        step_seconds: float = STEP_SECONDS,
    ) -> None:
        """`wake` is called, from any thread, when there is reason to `step` again."""
        self._backend, self._store, self._wake = backend, store, wake
        self._step_seconds = step_seconds
        probe = Step([Chunk([0], 0, [0], [0])], [Read(0, Sampling())])
        # One step may be unlucky, and a slow guess would cut short turns into many steps.
        quickest = min(backend.launch(probe).wait().seconds for _ in range(4))
        self._cost = CostModel(max(quickest, 1e-6))
        self._steps = self._computed_tokens = 0
        self._begin()

    @property
    def rest(self) -> float | None:
        """How long the next `step` can wait for a request or a wake. None is for ever."""
        if self._moving:
            return 0
        return _DEADLINE_SECONDS if self.scheduler.running or self.scheduler.waiting else None

    def step(self) -> list[tuple[Sequence, Message]]:
        """Launch the next step, then settle the previous one while it runs."""
        self.transfers.poll()
        plan = self.scheduler.plan()
        previous = self._in_flight
        self._in_flight = (plan, self._backend.launch(plan.step)) if plan else None
        self._moving = bool(plan or previous)
        events = self._settle(*previous) if previous else []
        if self._in_flight:
            _send_masks(*self._in_flight)
            advanced = self._in_flight[0].advanced
            events += [(each, progress) for each in advanced if (progress := each.progress())]
        self.transfers.dock.step_settled(another_is_running=bool(plan))
        return events

    def reset(self) -> None:
        """Forget every sequence and page."""
        self._revoke_loans()
        self._begin()

    def close(self) -> None:
        """End every sequence, save what they have computed, and close store and back end."""
        try:
            for sequence in self.scheduler.running + self.scheduler.waiting:
                self.scheduler.cancel(sequence)
            self.step()
        finally:
            self._store.close()
            self._revoke_loans()
            self._backend.close()

    def stats(self) -> ServiceStats:
        scheduler, page_bytes = self.scheduler, self._backend.page_bytes
        pool, hits = scheduler.pool, self.transfers.loader.memory_hits
        in_memory = (pool.held + pool.idle) * page_bytes
        memory = TierStats(name="memory", hit_tokens=hits, stored_bytes=in_memory)
        return ServiceStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_bytes_active=pool.held * page_bytes,
            kv_bytes_cached=pool.idle * page_bytes,
            kv_bytes_capacity=pool.capacity * page_bytes,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=scheduler.preemptions,
            tiers=(memory, *self._store.stats()),
        )

    def _begin(self) -> None:
        limits = self._backend.limits
        pool = PagePool(limits.pages, limits.page_tokens)
        self.transfers = Transfers(Dock(self._store, self._backend, pool, self._wake), self._cost)
        self.scheduler = Scheduler(limits, pool, self.transfers, self._cost, self._step_seconds)
        self._in_flight = None
        self._moving = False

    def _revoke_loans(self) -> None:
        for loan in self.transfers.dock.loans:
            loan.revoke()

    def _settle(self, plan: Plan, launched: Launched) -> list[tuple[Sequence, Message]]:
        outcome = launched.wait()
        self._cost.observe(plan.step, outcome.seconds)
        self._steps += 1
        self._computed_tokens += plan.rows
        return self.scheduler.commit(plan, outcome.tokens)


def _send_masks(plan: Plan, launched: Launched) -> None:
    """They follow from the tokens just settled, and are made while the forward pass runs."""
    if any(read.masked for read in plan.step.reads):
        reads = zip(plan.readers, plan.step.reads, strict=True)
        launched.allow([sequence.mask() if read.masked else b"" for sequence, read in reads])
