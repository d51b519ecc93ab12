"""The gateway's part: it takes each arrival to a prefill worker, and then to a decode worker."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count, islice

from rorqual.core.request import DEFAULT_TENANT
from rorqual.distributed.policies.decode import skips_prefill
from rorqual.distributed.policies.scaling import Scaler
from rorqual.distributed.policies.work import Job, LoadTable
from rorqual.tools.simulator.baselines import Router, make_balancer
from rorqual.tools.simulator.leaders import Leaders
from rorqual.tools.simulator.sequence import SimulatedRequest
from rorqual.tools.simulator.spans import Spans
from rorqual.tools.simulator.worker import Worker
from rorqual.tools.simulator.world import ROLES, Role, Setup, World
from rorqual.tools.traces.timeline import Arrival, Timeline

_SCALING_SECONDS = 5  # Between looks at the demand.
_STARTING_SECONDS = 30  # Assumed, for a new worker.
_RETIRING_SECONDS = 60  # Then it hands over what it is running.


class Crew:
    """The workers of one role."""

    def __init__(self, role: Role, setup: Setup) -> None:
        self.balancer = make_balancer(setup.balancer, role, setup.profile.streams)
        self.pool, self.scaler = LoadTable(), Scaler(*setup.workers(role))
        self.hired: dict[Worker, float] = {}  # Since when. Some may still be starting.
        self.waiting: dict[Job, SimulatedRequest] = {}
        self.busy, self.paid = Spans(), Spans()

    def note_load(self, worker: Worker) -> None:
        """A router reads no seconds, and lets a worker's queue grow without bound."""
        self.pool.set(worker.name, worker.load(timed=not isinstance(self.balancer, Router)))


class Fleet:
    def __init__(self, timeline: Timeline, setup: Setup) -> None:
        self.world = World(timeline, setup)
        self.crews = {role: Crew(role, setup) for role in ROLES}
        self.workers: list[Worker] = []
        self.calls: list[SimulatedRequest] = []
        self.refused = 0  # Requests that no worker's memory could hold.
        self._timeline, self._setup = timeline, setup
        self._leaders = Leaders(timeline.block_tokens)
        self._turns: dict[int, deque[Arrival]] = {}  # Those that await a reply, by conversation.
        self._retiring: dict[Worker, float] = {}
        self._unfinished = len(timeline.arrivals)
        self._own_ids = count(-1, -1)
        self._uncached_seconds = 0.0  # Since the scaler's last look.

    def run(self) -> None:
        clock = self.world.clock
        for role in ROLES:
            for _ in range(self._setup.workers(role)[0]):
                self._join(self._hire(role))
        if any(least < most for least, most in map(self._setup.workers, ROLES)):
            clock.at(_SCALING_SECONDS, self._scale)
        self._await(iter(self._timeline.arrivals))
        clock.run()
        assert not self._unfinished, "a simulated request was never finished"
        end = max((call.done_at for call in self.calls), default=0)
        for crew in self.crews.values():
            for since in crew.hired.values():
                crew.paid.add(min(since, end), end)

    def progressed(self, call: SimulatedRequest, done: int) -> None:
        clock = self.world.clock
        for follower in self._leaders.released(call, done):
            clock.at(clock.now, partial(self._submit, follower))

    def stepped(self, worker: Worker, ended: list[SimulatedRequest]) -> None:
        crew, now = self.crews[worker.role], self.world.clock.now
        if worker.name in crew.pool:
            crew.note_load(worker)
        elif worker in self._retiring and not worker.streams:
            crew.paid.add(self._retiring.pop(worker), now)
            worker.cache.forget_all()
        for call in ended:
            self.progressed(call, call.arrival.input_tokens)
            if call.produced < call.arrival.output_tokens:
                self._submit(call)
            else:
                call.done_at, call.blocks = now, []
                self._finish(call.arrival)
        self._dispatch(crew)

    def _await(self, arrivals: Iterator[Arrival]) -> None:
        if arrival := next(arrivals, None):
            self.world.clock.at(arrival.seconds, partial(self._arrive, arrival, arrivals))

    def _arrive(self, arrival: Arrival, later: Iterator[Arrival]) -> None:
        self._await(later)
        if arrival.space in self._turns:
            self._turns[arrival.space].append(arrival)
            return
        if self._timeline.conversational:
            self._turns[arrival.space] = deque()
        self._send(arrival)

    def _finish(self, arrival: Arrival) -> None:
        self._unfinished -= 1
        if turns := self._turns.get(arrival.space):
            self.world.clock.at(self.world.clock.now, partial(self._send, turns.popleft()))
        else:
            self._turns.pop(arrival.space, None)

    def _send(self, arrival: Arrival) -> None:
        arrival = arrival._replace(seconds=self.world.clock.now)
        if (tokens := arrival.input_tokens + arrival.output_tokens) > self.world.limits.context:
            self.refused += 1
            self._finish(arrival)
            return
        own = islice(self._own_ids, tokens // self.world.block_tokens + 1 - len(arrival.blocks))
        self.calls.append(call := SimulatedRequest(arrival, [*arrival.blocks, *own]))
        self.world.clock.at(
            arrival.seconds + self.world.profile.overhead, partial(self._submit, call)
        )

    def _submit(self, call: SimulatedRequest) -> None:
        world, space = self.world, call.arrival.space
        tokens = call.arrival.input_tokens + call.produced
        blocks = call.blocks[: tokens // world.block_tokens]
        held = world.directory.held(space, blocks)
        stored = world.store.find(world.clock.now, space, blocks) * world.block_tokens
        call.found = tokens - 1 if call.produced else max([call.found, *held.values()])
        job = Job(DEFAULT_TENANT, tokens, max(call.found, stored), held)
        if not call.produced and self._leaders.holds_back(call, job.found):
            return
        self._uncached_seconds += job.least_seconds(world.costs)
        prefills = len(self.crews["prefill"].pool) and not skips_prefill(job)
        crew = self.crews["prefill" if prefills else "decode"]
        crew.waiting[job] = call
        crew.balancer.add(job, world.costs)
        self._dispatch(crew)

    def _dispatch(self, crew: Crew) -> None:
        costs = self.world.costs
        for job, name in crew.balancer.assign(crew.pool, costs) if crew.waiting else ():
            worker = self.workers[int(name)]
            worker.add(crew.waiting.pop(job), job.seconds(costs, name))
            crew.note_load(worker)

    def _scale(self) -> None:
        clock, decode = self.world.clock, self.crews["decode"]
        if not self._unfinished:
            return
        streams = decode.pool.streams.sum() + len(decode.waiting)
        demands = self._uncached_seconds / _SCALING_SECONDS, streams / self.world.profile.streams
        self._uncached_seconds = 0
        for role, demand in zip(ROLES, demands, strict=True):
            crew = self.crews[role]
            wanted = crew.scaler.observe(clock.now, demand)
            while len(crew.hired) < wanted:
                clock.at(clock.now + _STARTING_SECONDS, partial(self._join, self._hire(role)))
            while len(crew.hired) > wanted:
                self._retire(min(reversed(crew.hired), key=lambda each: each.streams))
        clock.at(clock.now + _SCALING_SECONDS, self._scale)

    def _hire(self, role: Role) -> Worker:
        crew = self.crews[role]
        self.workers.append(worker := Worker(len(self.workers), role, self.world, self, crew.busy))
        crew.hired[worker] = self.world.clock.now
        return worker

    def _join(self, worker: Worker) -> None:
        crew = self.crews[worker.role]
        crew.pool.add(worker.name, self.world.limits.context)
        self._dispatch(crew)

    def _retire(self, worker: Worker) -> None:
        crew, clock = self.crews[worker.role], self.world.clock
        self._retiring[worker] = crew.hired.pop(worker)
        crew.pool.remove(worker.name)
        clock.at(clock.now + _RETIRING_SECONDS, worker.hand_over)
        self.stepped(worker, [])
