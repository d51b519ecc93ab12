"""Simulates the gateway, which takes each arrival to a prefill and then a decode worker."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import count, islice

from rorqual.core.request import DEFAULT_TENANT
from rorqual.distributed.policies.decode import SHORT_SUFFIX, skips_prefill
from rorqual.distributed.policies.scaling import Scaler
from rorqual.distributed.policies.work import Job, LoadTable
from rorqual.tools.simulator.baselines import BaselineRouter, make_balancer
from rorqual.tools.simulator.sequence import SimulatedRequest
from rorqual.tools.simulator.worker import SimulatedWorker
from rorqual.tools.simulator.world import ROLES, Role, Setup, Spans, World
from rorqual.tools.traces.timeline import Arrival, Timeline

_SCALING_SECONDS = 5  # Between looks at the demand.
_STARTING_SECONDS = 30  # Assumed, for a new worker.
_RETIRING_SECONDS = 60  # Then it hands over what it is running.


class Leaders:
    """As in the gateway, a request follows the one that is already computing its prefix."""

    def __init__(self, block_tokens: int) -> None:
        self._block = block_tokens
        # Who computes each block, by space; and each leader's blocks and followers.
        self._coming: dict[int, dict[int, SimulatedRequest]] = defaultdict(dict)
        self._led: dict[SimulatedRequest, tuple[list[int], list[SimulatedRequest]]] = {}

    def holds_back(self, request: SimulatedRequest, found: int) -> bool:
        """Say whether a request must wait for a leader. If not, it leads from `found` on."""
        coming, first = self._coming[request.arrival.space], found // self._block
        missing = request.blocks[first : request.arrival.input_tokens // self._block]
        if missing and (leader := coming.get(missing[0])):
            shared = bisect_left(missing, True, key=lambda block: coming.get(block) is not leader)
            if shared * self._block > SHORT_SUFFIX:
                request.found = (first + shared) * self._block
                self._led[leader][1].append(request)
                return True
        own = [each for each in missing if coming.setdefault(each, request) is request]
        self._led[request] = own, []
        return False

    def released(self, leader: SimulatedRequest, done: int) -> list[SimulatedRequest]:
        """Release the followers that need no more than `done` tokens of the leader's prompt."""
        blocks, followers = self._led.get(leader, ([], []))
        released = [each for each in followers if each.found <= done]
        followers[:] = [each for each in followers if each.found > done]
        if done >= leader.arrival.input_tokens and leader in self._led:
            del self._led[leader]
            for block in set(blocks):
                del self._coming[leader.arrival.space][block]
        return released


class SimulatedPool:
    """A pool is the workers of one role, with their balancer and scaler."""

    def __init__(self, role: Role, setup: Setup) -> None:
        self.balancer = make_balancer(setup.balancer, role, setup.profile.streams)
        self.loads, self.scaler = LoadTable(), Scaler(*setup.workers(role))
        self.started: dict[SimulatedWorker, float] = {}  # Since when. Some may still be starting.
        self.waiting: dict[Job, SimulatedRequest] = {}
        self.busy, self.paid = Spans(), Spans()

    def note_load(self, worker: SimulatedWorker) -> None:
        """Record a worker's load. A baseline reads no seconds, and its queues have no bound."""
        timed = not isinstance(self.balancer, BaselineRouter)
        self.loads.set(worker.name, worker.load(timed))


class FleetSimulation:
    def __init__(self, timeline: Timeline, setup: Setup) -> None:
        self.world = World(timeline, setup)
        self.pools = {role: SimulatedPool(role, setup) for role in ROLES}
        self.workers: list[SimulatedWorker] = []
        self.requests: list[SimulatedRequest] = []
        self.refused = 0  # Requests that no worker's memory could hold.
        self._timeline, self._setup = timeline, setup
        self._leaders = Leaders(timeline.block_tokens)
        self._turns: dict[int, deque[Arrival]] = {}  # Those that await a reply, by conversation.
        self._retiring: dict[SimulatedWorker, float] = {}
        self._unfinished = len(timeline.arrivals)
        self._own_ids = count(-1, -1)
        self._uncached_seconds = 0.0  # Since the scaler's last look.

    def run(self) -> None:
        clock = self.world.clock
        for role in ROLES:
            for _ in range(self._setup.workers(role)[0]):
                self._join(self._launch(role))
        if any(least < most for least, most in map(self._setup.workers, ROLES)):
            clock.at(_SCALING_SECONDS, self._scale)
        self._await(iter(self._timeline.arrivals))
        clock.run()
        assert not self._unfinished, "a simulated request was never finished"
        end = max((request.done_at for request in self.requests), default=0)
        for pool in self.pools.values():
            for since in pool.started.values():
                pool.paid.add(min(since, end), end)

    def progressed(self, request: SimulatedRequest, done: int) -> None:
        clock = self.world.clock
        for follower in self._leaders.released(request, done):
            clock.at(clock.now, partial(self._submit, follower))

    def stepped(self, worker: SimulatedWorker, ended: list[SimulatedRequest]) -> None:
        pool, now = self.pools[worker.role], self.world.clock.now
        if worker.name in pool.loads:
            pool.note_load(worker)
        elif worker in self._retiring and not worker.streams:
            pool.paid.add(self._retiring.pop(worker), now)
            worker.cache.forget_all()
        for request in ended:
            self.progressed(request, request.arrival.input_tokens)
            if request.produced < request.arrival.output_tokens:
                self._submit(request)
            else:
                request.done_at, request.blocks = now, []
                self._finish(request.arrival)
        self._dispatch(pool)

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
        self.requests.append(request := SimulatedRequest(arrival, [*arrival.blocks, *own]))
        submitted_at = arrival.seconds + self.world.profile.overhead
        self.world.clock.at(submitted_at, partial(self._submit, request))

    def _submit(self, request: SimulatedRequest) -> None:
        world, space = self.world, request.arrival.space
        tokens = request.arrival.input_tokens + request.produced
        blocks = request.blocks[: tokens // world.block_tokens]
        held = world.index.held(space, blocks)
        stored = world.store.find(world.clock.now, space, blocks) * world.block_tokens
        request.found = tokens - 1 if request.produced else max([request.found, *held.values()])
        job = Job(DEFAULT_TENANT, tokens, max(request.found, stored), held)
        if not request.produced and self._leaders.holds_back(request, job.found):
            return
        self._uncached_seconds += job.least_seconds(world.costs)
        prefills = len(self.pools["prefill"].loads) and not skips_prefill(job)
        pool = self.pools["prefill" if prefills else "decode"]
        pool.waiting[job] = request
        pool.balancer.add(job, world.costs)
        self._dispatch(pool)

    def _dispatch(self, pool: SimulatedPool) -> None:
        costs = self.world.costs
        for job, name in pool.balancer.assign(pool.loads, costs) if pool.waiting else ():
            worker = self.workers[int(name)]
            worker.add(pool.waiting.pop(job), job.seconds(costs, name))
            pool.note_load(worker)

    def _scale(self) -> None:
        clock, decode = self.world.clock, self.pools["decode"]
        if not self._unfinished:
            return
        streams = decode.loads.streams.sum() + len(decode.waiting)
        demands = self._uncached_seconds / _SCALING_SECONDS, streams / self.world.profile.streams
        self._uncached_seconds = 0
        for role, demand in zip(ROLES, demands, strict=True):
            pool = self.pools[role]
            wanted = pool.scaler.observe(clock.now, demand)
            while len(pool.started) < wanted:
                clock.at(clock.now + _STARTING_SECONDS, partial(self._join, self._launch(role)))
            while len(pool.started) > wanted:
                self._retire(min(reversed(pool.started), key=lambda each: each.streams))
        clock.at(clock.now + _SCALING_SECONDS, self._scale)

    def _launch(self, role: Role) -> SimulatedWorker:
        pool = self.pools[role]
        worker = SimulatedWorker(len(self.workers), role, self.world, self, pool.busy)
        self.workers.append(worker)
        pool.started[worker] = self.world.clock.now
        return worker

    def _join(self, worker: SimulatedWorker) -> None:
        pool = self.pools[worker.role]
        pool.loads.add(worker.name, self.world.limits.context)
        self._dispatch(pool)

    def _retire(self, worker: SimulatedWorker) -> None:
        pool, clock = self.pools[worker.role], self.world.clock
        self._retiring[worker] = pool.started.pop(worker)
        pool.loads.remove(worker.name)
        clock.at(clock.now + _RETIRING_SECONDS, worker.hand_over)
        self.stepped(worker, [])
