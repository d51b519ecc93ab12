"""The manager, over real workers and a cluster that is a dictionary."""

import asyncio
import threading
from dataclasses import replace

import pytest

from rorqual.core.errors import StartupError
from rorqual.distributed.gateway.registry import Listed
from rorqual.distributed.launch import manager
from rorqual.distributed.launch.actor import _serve
from rorqual.distributed.launch.manager import Manager, Staff
from rorqual.distributed.launch.orders import Name, Orders, WorkerStatus
from rorqual.distributed.policies.rollout import Post, replaced
from rorqual.distributed.policies.scaling import Pace, Scaler
from rorqual.distributed.secret import users_secret
from tests.distributed import fleets
from tests.distributed.fleets import CONTEXT, SPEC, Fleet, Paced, fake_engine, until
from tests.driving import random_tokens, request_for
from tests.engine.fake_backend import expected_ids

pytestmark = pytest.mark.usefixtures("quick_beats")


class Cluster:
    def __init__(self, fleet, least, most):
        self.fleet, self.posts, self.restarted = fleet, {}, []
        self.manager = Manager(fleet.gateway, {"all": Staff(SPEC, least, most)})

    async def run_until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await self._go_round()
                await asyncio.sleep(0.02)

    def ready(self):
        return [each.name for each in self.fleet.gateway.stats().workers if each.state == "ready"]

    async def _go_round(self):
        seats = {
            name: WorkerStatus(1, post.worker.rpc_server.address)
            for name, post in self.posts.items()
        }
        self.fleet.gateway.registry.update({n: Listed("all", s.address) for n, s in seats.items()})
        members = self.fleet.gateway.registry.members.values()
        await until(lambda: all(each.reported for each in members))  # Or it may seem frozen.
        orders = self.manager.plan(seats)
        self.restarted += orders.restart
        retired = [name for name, post in self.posts.items() if post.worker.retired.is_set()]
        for name in (*retired, *orders.stop, *orders.restart):
            await self.posts[name].kill()
        for name in orders.stop:
            del self.posts[name]
        for name in (*orders.start, *orders.restart):
            engine = fake_engine(Paced(pages=200))
            self.posts[name] = fleets.Post(name, "all", engine, self.fleet.secret)
            self.fleet.posts.append(self.posts[name])


async def test_workers_are_added_under_load_and_retired_after_it(monkeypatch):
    pace = Pace(smoothing=0.1, between_rises=0.3, between_falls=1)
    monkeypatch.setattr(manager, "Scaler", lambda least, most: Scaler(least, most, pace))
    async with Fleet() as fleet:
        cluster = Cluster(fleet, 1, 3)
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
        assert [Name.parse(name).number for name in cluster.posts] == [0]
        assert "failover" not in fleet.moves


async def test_a_frozen_worker_is_restarted(monkeypatch):
    monkeypatch.setattr(manager, "LOST_SECONDS", 1)
    async with Fleet() as fleet:
        cluster = Cluster(fleet, 2, 2)
        await cluster.run_until(cluster.manager.is_ready)
        (victim := fleet.posts[0]).freeze()
        await cluster.run_until(lambda: cluster.restarted and len(cluster.ready()) == 2)
        assert cluster.restarted == [victim.name]


async def test_a_worker_that_dies_as_it_loads_ends_the_start():
    async with Fleet() as fleet:
        boss = Manager(fleet.gateway, {"all": Staff(SPEC, 1, 1)})
        [name] = boss.plan({}).start
        for pid in (1, 1, 2, 2):
            boss.plan({name: WorkerStatus(pid)})
            assert not boss.is_ready()
        boss.plan({name: WorkerStatus(3)})
        with pytest.raises(StartupError, match="dies as it loads"):
            boss.is_ready()


async def test_a_worker_with_another_secret_says_so():
    with pytest.raises(StartupError, match="on node is not the gateway's"):
        await _serve(replace(SPEC, secret_file=str(users_secret())), "node", 0, print)


async def test_other_blueprints_begin_a_generation_and_the_same_ones_do_not(monkeypatch):
    monkeypatch.setattr(manager, "_MEETING_SECONDS", 0)
    async with Fleet() as fleet:

        def starts(spec, seats):
            return list(Manager(fleet.gateway, {"all": Staff(spec, 1, 1)}).plan(seats).start)

        [first] = starts(SPEC, {})
        assert starts(SPEC, {first: WorkerStatus(), "someone-else-s.actor": WorkerStatus()}) == []
        [second] = starts(replace(SPEC, model="next"), {first: WorkerStatus()})
        assert (Name.parse(first).generation, Name.parse(second).generation) == (1, 2)


def posts(*names, ready=True):
    return [Post(name, name.rstrip("0123456789"), ready) for name in names]


def going(old, new, wanted, crowded=False, busy=False):
    return [each.name for each in replaced(old, new, wanted, crowded, busy)]


def test_old_workers_go_only_as_new_ones_are_ready():
    old, wanted = posts("prefill1", "decode1", "decode2"), {"prefill": 1, "decode": 2}
    assert going(old, posts("decode3", ready=False), wanted) == []
    assert going(old, posts("decode3"), wanted) == ["decode1"]
    assert going(old, [], wanted, crowded=True) == ["prefill1"]
    assert going(old, [], {"all": 1}) == []
    assert len(going(old, posts("all1"), {"all": 1})) == 3
    assert going(posts("all1"), [], {"all": 1}, crowded=True, busy=True) == ["all1"]


async def upgrading(fleet, count):
    """A manager of another generation than the fleet's workers, and all their seats."""
    boss = Manager(fleet.gateway, {"all": Staff(replace(SPEC, drain_seconds=60), count, count)})
    seats = {
        post.name: WorkerStatus(1, post.worker.rpc_server.address) for post in fleet.posts[::-1]
    }
    return boss, seats, list(boss.plan(seats).start)


async def retiring(fleet, boss, seats):
    members = fleet.gateway.registry.members.values()
    for _ in range(5):
        stale = {each: each.report for each in members}
        await until(lambda: all(each.report is not stale[each] for each in members))  # noqa: B023
        boss.plan(seats)
        await asyncio.gather(*boss._calls)
    return [post.worker._retiring is not None for post in fleet.posts]


async def test_an_old_decoder_stays_for_the_streams_of_one_that_is_leaving():
    backend = Paced()
    async with Fleet() as fleet:
        await fleet.add("all", fake_engine(backend))
        backend.gate = threading.Event()
        reply = fleet.ask(request_for([1, 2, 3]))
        await until(lambda: fleet.gateway.registry.members[fleet.posts[0].name].shares)
        await fleet.add("all")
        boss, seats, names = await upgrading(fleet, 2)
        for name in names:
            post = await fleet.add("all", fake_engine(numerics_id="new"), name)
            seats[name] = WorkerStatus(1, post.worker.rpc_server.address)
        try:
            assert await retiring(fleet, boss, seats) == [True, False, False, False]
        finally:
            backend.gate.set()
        await reply
        assert await retiring(fleet, boss, seats) == [True, True, False, False]


async def test_an_upgrade_that_cannot_load_costs_a_full_cluster_no_further_worker(monkeypatch):
    monkeypatch.setattr(manager, "_CROWDED_SECONDS", 0)
    async with Fleet("all", "all") as fleet:
        boss, seats, (one, other) = await upgrading(fleet, 2)
        for placed in (WorkerStatus(7), WorkerStatus(7, fault="bad")):
            assert not any(
                await retiring(fleet, boss, seats | {one: placed, other: WorkerStatus()})
            )
        assert await retiring(
            fleet, boss, seats | {one: WorkerStatus(), other: WorkerStatus()}
        ) == [False, True]


async def test_a_manager_takes_charge_again_once_a_later_generation_has_gone(monkeypatch):
    monkeypatch.setattr(manager, "_MUTE_SECONDS", 0)
    async with Fleet() as fleet:
        boss = Manager(fleet.gateway, {"all": Staff(SPEC, 1, 1)})
        [name] = boss.plan({}).start
        for later in ("all-2.0-00", "all-1.0-zz"):
            assert boss.plan({later: WorkerStatus()}) == Orders()
            assert list(boss.plan({}).start) == [name]
        boss.plan({name: WorkerStatus()})
        assert boss.plan({name: WorkerStatus()}).stop == [name]  # It is mute.
