"""One engine: the real scheduler, whose steps take the time that the cost model gives them."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

from rorqual.core.events import Token
from rorqual.distributed.policies.work import Load
from rorqual.engine.cache.sliding_window import Windows
from rorqual.engine.loop import STEP_SECONDS
from rorqual.engine.scheduler import Scheduler, StepPlan
from rorqual.tools.simulator.link import Link
from rorqual.tools.simulator.memory import Memory
from rorqual.tools.simulator.sequence import SimulatedRequest, SimulatedSequence
from rorqual.tools.simulator.spans import Spans
from rorqual.tools.simulator.world import Role, World

_TOKEN = Token(0)


class Gateway(Protocol):
    def progressed(self, call: SimulatedRequest, done: int) -> None:
        """So many tokens of its prompt can now be fetched."""

    def stepped(self, worker: "Worker", ended: list[SimulatedRequest]) -> None:
        """The worker's load has changed, and it has done its part for these calls."""


@dataclass(eq=False, slots=True)
class _Flight:
    """A step. One that has only streams is repeated until something changes, as one event."""

    plan: StepPlan
    start: float
    seconds: float
    repeats: int

    @property
    def end(self) -> float:
        return self.start + self.seconds * (1 + self.repeats)


class Worker:
    """Like the engine's loop, it plans each step while the one before is running."""

    def __init__(
        self, number: int, role: Role, world: World, gateway: Gateway, busy: Spans
    ) -> None:
        self.name, self.role = str(number), role
        self.memory = Memory(world.limits.pages, world.directory, number)
        pool, link = cast(Any, self.memory), cast(Any, Link(world, self.memory, self._wake))
        windows = Windows(world.limits, pool, lambda *snapshot: None)
        self.scheduler = Scheduler(
            world.limits, pool, windows, link, None, world.cost, STEP_SECONDS
        )
        self._world, self._gateway, self._busy = world, gateway, busy
        self._flights: deque[_Flight] = deque()
        self._prompts: dict[SimulatedSequence, float] = {}  # The seconds that each still needs.
        self.streams = self._tokens = 0

    def load(self, timed: bool) -> Load:
        """Its seconds are left out unless `timed`, since they take a look at every prompt."""
        seconds = self._prompts.values() if timed else ()
        return Load(sum(seconds), max(seconds, default=0), self.streams, self._tokens)

    def add(self, call: SimulatedRequest, seconds: float) -> None:
        """`seconds` is what the balancer expects its prompt to take."""
        draws = 1 if self.role == "prefill" else call.arrival.output_tokens - call.produced
        world = self._world
        sequence = SimulatedSequence(call, draws, world.block_tokens, world.profile.page_tokens)
        self._prompts[sequence] = seconds
        self._count(call, 1)
        self.scheduler.add(sequence)
        self._wake()

    def hand_over(self) -> None:
        """End every call here, finished or not. The steps that are running are lost."""
        sequences = cast(
            list[SimulatedSequence], [*self.scheduler.running, *self.scheduler.waiting]
        )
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
            seconds = world.cost.rows(plan.rows) + world.cost.attention(0, 0, len(plan.readers))
            for chunk in plan.step.chunks:
                seconds += world.cost.attention(len(chunk.tokens), chunk.start + repeats // 2)
            start = flights[-1].end if flights else world.clock.now
            flights.append(flight := _Flight(plan, start, seconds, repeats))
            self._schedule(flight)

    def _most_repeats(self, plan: StepPlan) -> int:
        """Only a step in which every running sequence has one token would be planned again."""
        if not plan.rows == len(plan.advanced) == len(self.scheduler.running):
            return 0
        size = self.memory.page_tokens
        return min(each.most_repeats(size) for each in cast(list[SimulatedSequence], plan.advanced))

    def _schedule(self, flight: _Flight) -> None:
        moment = flight.start + flight.seconds * max(flight.repeats, 1)
        self._world.clock.at(moment, partial(self._reach, flight, flight.repeats))

    def _reach(self, flight: _Flight, repeats: int) -> None:
        if repeats != flight.repeats or flight not in self._flights:  # It was cut short.
            return
        now, readers = self._world.clock.now, cast(list[SimulatedSequence], flight.plan.readers)
        self._busy.add(flight.start, now)
        for sequence in readers:
            if not (call := sequence.call).produced:
                call.first_at, call.cached = flight.start + flight.seconds, sequence.cached or 0
        if not repeats:
            self._settle(self._flights.popleft().plan, readers)
            return
        for sequence in readers:  # Only its last time is left, which is a step like any other.
            sequence.repeat(repeats)
        flight.start, flight.repeats = now, 0
        self._schedule(flight)
        self._launch()

    def _settle(self, plan: StepPlan, readers: list[SimulatedSequence]) -> None:
        self.scheduler.commit(plan, [_TOKEN] * len(readers))
        if self._prompts:
            self._follow_prompts(plan)
        self._launch()
        self._report([each for each in readers if each.finished])

    def _follow_prompts(self, plan: StepPlan) -> None:
        advanced = cast(list[SimulatedSequence], plan.advanced)
        for sequence, chunk in zip(advanced, plan.step.chunks, strict=True):
            if sequence in self._prompts:
                done = chunk.start + len(chunk.tokens)
                self._gateway.progressed(sequence.call, done)
                if done < sequence.known and sequence not in plan.readers:
                    self._prompts[sequence] = self._world.costs.computing(done, sequence.known)
                else:
                    del self._prompts[sequence]

    def _report(self, ended: list[SimulatedSequence]) -> None:
        for sequence in ended:
            self._prompts.pop(sequence, None)
            self._count(sequence.call, -1)
        self._gateway.stepped(self, [each.call for each in ended])

    def _count(self, call: SimulatedRequest, change: int) -> None:
        self.streams += change
        self._tokens += change * call.arrival.input_tokens
