"""One engine: the real scheduler, whose steps take the time that the cost model gives them."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from rorqual.core.events import Token
from rorqual.distributed.policies.work import Load
from rorqual.engine.loop import STEP_SECONDS
from rorqual.engine.scheduler import Scheduler, StepPlan
from rorqual.tools.simulator.cache import SimulatedCache
from rorqual.tools.simulator.sequence import SimulatedRequest, SimulatedSequence
from rorqual.tools.simulator.world import Role, Spans, World

_TOKEN = Token(0)


class WorkerListener(Protocol):
    def progressed(self, request: SimulatedRequest, done: int) -> None:
        """So many tokens of its prompt can now be fetched."""

    def stepped(self, worker: "SimulatedWorker", ended: list[SimulatedRequest]) -> None:
        """The worker's load has changed, and it has done its part for these requests."""


@dataclass(eq=False, slots=True)
class _Flight:
    """This is a step in flight. One of only decodes repeats until a change, as one event."""

    plan: StepPlan[SimulatedSequence]
    start: float
    seconds: float
    repeats: int

    @property
    def end(self) -> float:
        return self.start + self.seconds * (1 + self.repeats)


class SimulatedWorker:
    """A worker plans each step while the one before is running, as the engine's loop does."""

    def __init__(
        self, number: int, role: Role, world: World, gateway: WorkerListener, busy: Spans
    ) -> None:
        self.name, self.role = str(number), role
        self.cache = SimulatedCache(world, number, self._wake)
        self.scheduler = Scheduler(world.limits, self.cache, None, world.cost, STEP_SECONDS)
        self._world, self._gateway, self._busy = world, gateway, busy
        self._flights: deque[_Flight] = deque()
        self._prompts: dict[SimulatedSequence, float] = {}  # The seconds that each still needs.
        self.streams = self._tokens = 0

    def load(self, timed: bool) -> Load:
        """Give the load, with seconds only if `timed`, since they take a look at every prompt."""
        seconds = self._prompts.values() if timed else ()
        return Load(sum(seconds), max(seconds, default=0), self.streams, self._tokens)

    def add(self, request: SimulatedRequest, seconds: float) -> None:
        """Add a request, whose prompt the balancer expects to take `seconds`."""
        samples = 1 if self.role == "prefill" else request.arrival.output_tokens - request.produced
        block_tokens, page_tokens = self._world.block_tokens, self._world.profile.page_tokens
        sequence = SimulatedSequence(request, samples, block_tokens, page_tokens)
        self._prompts[sequence] = seconds
        self._count(request, 1)
        self.scheduler.add(sequence)
        self._wake()

    def hand_over(self) -> None:
        """End every request here, finished or not. The steps that are running are lost."""
        sequences = [*self.scheduler.running, *self.scheduler.waiting]
        self._flights.clear()
        for sequence in sequences:
            self.scheduler.cancel(sequence)
        self._report(sequences)

    def _wake(self) -> None:
        if not self._flights:
            self._launch()
        elif (last := self._flights[-1]).repeats:
            # The step that is running ends, and so does the one that was planned behind it.
            begun = (self._world.clock.now - last.start) // last.seconds
            if (repeats := max(int(begun) + 1, 0)) < last.repeats:
                last.repeats = repeats
                self._schedule(last)

    def _launch(self) -> None:
        flights, world = self._flights, self._world
        while len(flights) < 2 and not (flights and flights[-1].repeats):
            if not (plan := self.scheduler.plan()):
                return
            repeats = self._most_repeats(plan)
            seconds = world.cost.rows(plan.rows) + world.cost.attention(0, 0, len(plan.receivers))
            for chunk in plan.step.chunks:
                seconds += world.cost.attention(len(chunk.tokens), chunk.start + repeats // 2)
            start = flights[-1].end if flights else world.clock.now
            flights.append(flight := _Flight(plan, start, seconds, repeats))
            self._schedule(flight)

    def _most_repeats(self, plan: StepPlan[SimulatedSequence]) -> int:
        """Count how often a step may repeat. Only one with a token for every sequence does."""
        if not plan.rows == len(plan.advanced) == len(self.scheduler.running):
            return 0
        size, pages = self.cache.page_tokens, self.cache.pages
        return min(each.most_repeats(len(pages(each)) * size) for each in plan.advanced)

    def _schedule(self, flight: _Flight) -> None:
        moment = flight.start + flight.seconds * max(flight.repeats, 1)
        self._world.clock.at(moment, partial(self._reach, flight, flight.repeats))

    def _reach(self, flight: _Flight, repeats: int) -> None:
        if repeats != flight.repeats or flight not in self._flights:  # It was cut short.
            return
        now, receivers = self._world.clock.now, flight.plan.receivers
        self._busy.add(flight.start, now)
        for sequence in receivers:
            if not (request := sequence.request).produced:
                request.first_at = flight.start + flight.seconds
                request.cached = sequence.cached or 0
        if not repeats:
            self._settle(self._flights.popleft().plan, receivers)
            return
        for sequence in receivers:  # Only its last time is left, which is a step like any other.
            sequence.repeat(repeats)
        flight.start, flight.repeats = now, 0
        self._schedule(flight)
        self._launch()

    def _settle(
        self, plan: StepPlan[SimulatedSequence], receivers: list[SimulatedSequence]
    ) -> None:
        self.scheduler.commit(plan, [_TOKEN] * len(receivers))
        if self._prompts:
            self._follow_prompts(plan)
        self._launch()
        self._report([each for each in receivers if each.finished])

    def _follow_prompts(self, plan: StepPlan[SimulatedSequence]) -> None:
        advanced = plan.advanced
        for sequence, chunk in zip(advanced, plan.step.chunks, strict=True):
            if sequence in self._prompts:
                done = chunk.start + len(chunk.tokens)
                self._gateway.progressed(sequence.request, done)
                if done < sequence.known and sequence not in plan.receivers:
                    self._prompts[sequence] = self._world.costs.computing(done, sequence.known)
                else:
                    del self._prompts[sequence]

    def _report(self, ended: list[SimulatedSequence]) -> None:
        for sequence in ended:
            self._prompts.pop(sequence, None)
            self._count(sequence.request, -1)
        self._gateway.stepped(self, [each.request for each in ended])

    def _count(self, request: SimulatedRequest, change: int) -> None:
        self.streams += change
        self._tokens += change * request.arrival.input_tokens
