"""The step loop: it keeps the back end one step ahead of the host."""

from rorqual.backends.step import Backend, Chunk, Launched, Read, Step
from rorqual.engine.cost import CostModel
from rorqual.engine.scheduler import Plan, Scheduler
from rorqual.engine.sequence import Sequence
from rorqual.events import Event
from rorqual.request import Sampling
from rorqual.service import ServiceStats

STEP_SECONDS = 0.2  # The gap that a stream may see while others' prompts are computed.


class StepLoop:
    def __init__(self, backend: Backend, step_seconds: float = STEP_SECONDS) -> None:
        self._backend = backend
        self._step_seconds = step_seconds
        probe = Step([Chunk([0], 0, [0])], [Read(0, Sampling())])
        self._cost = CostModel(max(backend.launch(probe).wait().seconds, 1e-6))
        self._steps = self._computed_tokens = 0
        self.reset()

    def reset(self) -> None:
        """Forget every sequence and page."""
        self.scheduler = Scheduler(self._backend.limits, self._cost, self._step_seconds)
        self._in_flight: tuple[Plan, Launched] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[tuple[Sequence, Event]]:
        """Launch the next step, then settle the previous one while it runs."""
        plan = self.scheduler.plan()
        previous = self._in_flight
        self._in_flight = (plan, self._backend.launch(plan.step)) if plan else None
        return self._settle(*previous) if previous else []

    def stats(self) -> ServiceStats:
        scheduler, page_bytes = self.scheduler, self._backend.page_bytes
        return ServiceStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_bytes_active=scheduler.pool.held * page_bytes,
            kv_bytes_cached=scheduler.pool.idle * page_bytes,
            kv_bytes_capacity=scheduler.pool.capacity * page_bytes,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=scheduler.preemptions,
        )

    def _settle(self, plan: Plan, launched: Launched) -> list[tuple[Sequence, Event]]:
        outcome = launched.wait()
        self._cost.observe(plan.step, outcome.seconds)
        self._steps += 1
        self._computed_tokens += plan.rows
        return self.scheduler.commit(plan, outcome.tokens)
