"""The manager, over real workers and a cluster that is a dictionary."""

import asyncio
import itertools
import threading
from dataclasses import replace

import pytest

from rorqual.core.errors import StartupError
from rorqual.distributed.gateway.registry import Listed
from rorqual.distributed.launch.manager import Deployment, Manager
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.policies.rollout import Replica, to_retire
from rorqual.distributed.policies.scaling import Pace
from rorqual.distributed.secret import users_secret
from rorqual.distributed.spec import Orders, WorkerName, WorkerStatus
from tests.distributed import fleets
from tests.distributed.fleets import CONTEXT, SPEC, Fleet, Paced, fake_engine, until
from tests.driving import random_tokens, request_for
from tests.engine.fake_backend import expected_ids


def leaping_clock():
    """Each reading is a day after the last, so that every wait is over."""
    return itertools.count(0, 86400).__next__


class Cluster:
    def __init__(self, fleet, least, most, **timing):
        self.fleet, self.posts, self.restarted = fleet, {}, []
        self.manager = Manager(fleet.gateway, {"all": Deployment(SPEC, least, most)}, **timing)

    async def run_until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await self._go_round()
                await asyncio.sleep(0.02)

    def ready(self):
        return [each.name for each in self.fleet.gateway.stats().workers if each.state == "ready"]

    async def _go_round(self):
        statuses = {
            name: WorkerStatus(1, post.worker.rpc_server.address)
            for name, post in self.posts.items()
        }
        self.fleet.gateway.registry.update(
            {n: Listed("all", s.address) for n, s in statuses.items()}
        )
        workers = self.fleet.gateway.registry.workers.values()
        await until(lambda: all(each.reported for each in workers))  # Or it may seem frozen.
        orders = self.manager.plan(statuses)
        self.restarted += orders.restart
        retired = [name for name, post in self.posts.items() if post.worker.retired.is_set()]
        for name in (*retired, *orders.stop, *orders.restart):
            await self.posts[name].kill()
        for name in orders.stop:
            del self.posts[name]
        for name in (*orders.start, *orders.restart):
            engine = fake_engine(Paced(pages=200))
            self.posts[name] = fleets.Post(
                name, "all", engine, self.fleet.secret, linger_seconds=0.2
            )
            self.fleet.posts.append(self.posts[name])


@pytest.mark.slow
async def test_workers_are_added_under_load_and_retired_after_it():
    pace = Pace(smoothing=0.1, between_rises=0.3, between_falls=1)
    async with Fleet() as fleet:
        cluster = Cluster(fleet, 1, 3, pace=pace)
        await cluster.run_until(cluster.manager.is_ready)
        assert len(cluster.posts) == 1
        replies = []

        def is_grown():
            while sum(not reply.task.done() for reply in replies) < 20:
                request = request_for(random_tokens(600, len(replies)), 50, id=str(len(replies)))
                replies.append(fleet.ask(request))
            return len(cluster.ready()) == 3

        await cluster.run_until(is_grown)
        assert fleet.gateway.stats().wanted_workers == {"all": 3}
        await cluster.run_until(lambda: len(cluster.posts) == 1)
        for reply in replies:
            assert (await reply).ids == expected_ids(reply.request, CONTEXT)
        assert [WorkerName.parse(name).number for name in cluster.posts] == [0]
        assert "failover" not in fleet.moves


@pytest.mark.slow
async def test_a_frozen_worker_is_restarted():
    async with Fleet() as fleet:
        cluster = Cluster(fleet, 2, 2, policy=RestartPolicy(lost_seconds=0.3))
        await cluster.run_until(cluster.manager.is_ready)
        (victim := fleet.posts[0]).freeze()
        await cluster.run_until(lambda: cluster.restarted and len(cluster.ready()) == 2)
        assert cluster.restarted == [victim.name]


async def test_a_worker_that_dies_as_it_loads_ends_the_start():
    async with Fleet() as fleet:
        manager = Manager(fleet.gateway, {"all": Deployment(SPEC, 1, 1)})
        [name] = manager.plan({}).start
        for pid in (1, 1, 2, 2):
            manager.plan({name: WorkerStatus(pid)})
            assert not manager.is_ready()
        manager.plan({name: WorkerStatus(3)})
        with pytest.raises(StartupError, match="dies as it loads"):
            manager.is_ready()


def test_a_worker_with_another_secret_says_so():
    with pytest.raises(StartupError, match="on node is not the gateway's"):
        replace(SPEC, secret_file=str(users_secret())).open_secret("node")


async def test_other_specs_begin_a_generation_and_the_same_ones_do_not():
    async with Fleet() as fleet:

        def starts(spec, statuses):
            manager = Manager(fleet.gateway, {"all": Deployment(spec, 1, 1)}, clock=leaping_clock())
            manager.plan(statuses)  # It first gives those that are there a moment to answer.
            return list(manager.plan(statuses).start)

        [first] = starts(SPEC, {})
        assert starts(SPEC, {first: WorkerStatus(), "someone-else-s.actor": WorkerStatus()}) == []
        [second] = starts(replace(SPEC, model="next"), {first: WorkerStatus()})
        assert (WorkerName.parse(first).generation, WorkerName.parse(second).generation) == (1, 2)


def posts(*names, ready=True):
    return [Replica(name, name.rstrip("0123456789"), ready) for name in names]


def going(old, new, wanted, crowded=False, busy=False):
    return [each.name for each in to_retire(old, new, wanted, crowded, busy)]


def test_old_workers_go_only_as_new_ones_are_ready():
    old, wanted = posts("prefill1", "decode1", "decode2"), {"prefill": 1, "decode": 2}
    assert going(old, posts("decode3", ready=False), wanted) == []
    assert going(old, posts("decode3"), wanted) == ["decode1"]
    assert going(old, [], wanted, crowded=True) == ["prefill1"]
    assert going(old, [], {"all": 1}) == []
    assert len(going(old, posts("all1"), {"all": 1})) == 3
    assert going(posts("all1"), [], {"all": 1}, crowded=True, busy=True) == ["all1"]


async def upgrading(fleet, count, **timing):
    """A manager of another generation than the fleet's workers, and all their statuses."""
    manager = Manager(
        fleet.gateway, {"all": Deployment(replace(SPEC, drain_seconds=60), count, count)}, **timing
    )
    statuses = {
        post.name: WorkerStatus(1, post.worker.rpc_server.address) for post in fleet.posts[::-1]
    }
    return manager, statuses, list(manager.plan(statuses).start)


async def retiring(fleet, manager, statuses):
    workers = fleet.gateway.registry.workers.values()
    for _ in range(5):
        stale = {each: each.report for each in workers}
        await until(lambda: all(each.report is not stale[each] for each in workers))  # noqa: B023
        manager.plan(statuses)
        await asyncio.gather(*manager._calls)
    return [post.worker._retiring is not None for post in fleet.posts]


@pytest.mark.slow
async def test_an_old_decoder_stays_for_the_streams_of_one_that_is_leaving():
    backend = Paced()
    async with Fleet() as fleet:
        await fleet.add("all", fake_engine(backend))
        backend.gate = threading.Event()
        reply = fleet.ask(request_for([1, 2, 3]))
        await until(lambda: fleet.gateway.registry.workers[fleet.posts[0].name].requests)
        await fleet.add("all")
        manager, statuses, names = await upgrading(fleet, 2)
        for name in names:
            post = await fleet.add("all", fake_engine(numerics_id="new"), name)
            statuses[name] = WorkerStatus(1, post.worker.rpc_server.address)
        try:
            assert await retiring(fleet, manager, statuses) == [True, False, False, False]
        finally:
            backend.gate.set()
        await reply
        assert await retiring(fleet, manager, statuses) == [True, True, False, False]


@pytest.mark.slow
async def test_an_upgrade_that_cannot_load_costs_a_full_cluster_no_further_worker():
    async with Fleet("all", "all") as fleet:
        manager, statuses, (one, other) = await upgrading(
            fleet, 2, clock=itertools.count(0, 31).__next__
        )
        for placed in (WorkerStatus(7), WorkerStatus(7, fault="bad")):
            assert not any(
                await retiring(fleet, manager, statuses | {one: placed, other: WorkerStatus()})
            )
        assert await retiring(
            fleet, manager, statuses | {one: WorkerStatus(), other: WorkerStatus()}
        ) == [False, True]


async def test_a_manager_takes_charge_again_once_a_later_generation_has_gone():
    async with Fleet() as fleet:
        manager = Manager(fleet.gateway, {"all": Deployment(SPEC, 1, 1)}, clock=leaping_clock())
        [name] = manager.plan({}).start
        for later in ("all-2.0-00", "all-1.0-zz"):
            assert manager.plan({later: WorkerStatus()}) == Orders()
            assert list(manager.plan({}).start) == [name]
        manager.plan({name: WorkerStatus()})
        assert manager.plan({name: WorkerStatus()}).stop == [name]  # It is mute.
