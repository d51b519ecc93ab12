import asyncio
import random

import pytest

from rorqual.core.errors import OverloadedError
from rorqual.core.fair_semaphore import FairSemaphore
from rorqual.core.fairness import FairQueue, Holdings, Owner, QueuePlaces, max_min_shares


class Job:
    def __init__(self, tenant, call):
        self.tenant, self.call = tenant, call


def drain(queue):
    order = []
    while queue:
        queue.serve(job := next(queue.heads()))
        order.append(job.tenant + job.call)
    return " ".join(order)


def test_tenants_share_by_cost_and_a_tenants_calls_take_turns():
    queue = FairQueue()
    for tenant, call, count, cost in [("a", "1", 4, 1), ("a", "2", 1, 1), ("b", "1", 2, 3)]:
        for _ in range(count):
            queue.add(Job(tenant, call), cost)
    assert drain(queue) == "a1 b1 a2 a1 a1 b1 a1"


def test_only_one_that_holds_far_more_gives_way():
    many = [(Job("a", "many"), 10) for _ in range(4)]
    lone, other = Job("a", "lone"), Job("b", "1")
    holdings = Holdings([*many, (lone, 100), (other, 30)])
    assert holdings.gives_way(lone, other, 40)
    assert not holdings.gives_way(lone, other, 41)
    assert not holdings.gives_way(other, lone, 0)
    newcomer = Job("a", "new")
    assert holdings.is_owed(newcomer, 20)
    assert not holdings.is_owed(newcomer, 21)
    assert not holdings.gives_way(lone, newcomer, 1), "a tenant's plain calls just queue"
    for job, amount in many:
        holdings.remove(job, amount)
    assert not holdings.is_owed(newcomer, 1)


def test_small_demands_are_met_and_no_share_is_cut_for_nothing():
    assert max_min_shares({"a": 1, "b": 50, "c": 90}, 21) == {"a": 1, "b": 10, "c": 10}
    assert max_min_shares({"a": 50, "b": 50}, 20) == {"a": 50, "b": 50}
    assert max_min_shares({"a": 90}, 20) == {"a": 90}


def test_a_tenant_that_fills_the_queue_shuts_out_only_itself():
    places = QueuePlaces(4)
    for call in range(4):
        places.join(Owner("a", call))
    places.join(Owner("a", 0))
    with pytest.raises(OverloadedError, match="the queue is full"):
        places.join(Owner("a", 4))
    with places.place(Owner("b", 5)):
        assert len(places) == 5


def test_a_tenants_many_calls_leave_places_for_its_next_call_and_for_other_tenants():
    async def scenario():
        semaphore, inside = FairSemaphore(16), set()

        async def hold(owner):
            async with semaphore.place(owner):
                inside.add(owner)
                await asyncio.Future()

        owners = [Owner("a", call) for call in range(3) for _ in range(40)]
        late = [Owner("a", "next"), *(Owner(name, 0) for name in "bcdefghijklmnopqrstuvwxyz")]
        tasks = [asyncio.create_task(hold(owner)) for owner in owners + late]
        await asyncio.sleep(0.01)
        assert inside.issuperset(late)
        assert not any(task.done() for task in tasks)

    asyncio.run(scenario())


def test_a_crowded_out_caller_gets_a_place_at_once_and_places_never_leak():
    async def scenario():
        semaphore, inside, most = FairSemaphore(4), [], 0

        async def hold(owner):
            nonlocal most
            async with semaphore.place(owner):
                inside.append(owner)
                most = max(most, len(inside))
                try:
                    await asyncio.Future()
                finally:
                    inside.remove(owner)

        owners = [*[Owner("a", 0)] * 20, Owner("a", 1), *[Owner("b", call) for call in range(20)]]
        tasks = [asyncio.create_task(hold(owner)) for owner in owners]
        await asyncio.sleep(0.01)
        assert inside == [*[Owner("a", 0)] * 4, Owner("a", 1), Owner("b", 0), Owner("b", 1)]
        random.Random(0).shuffle(tasks)
        for task in tasks:
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait(tasks)
        assert most <= 8
        tasks = [asyncio.create_task(hold(Owner("c", 0))) for _ in range(9)]
        await asyncio.sleep(0.01)
        assert len(inside) == 4

    asyncio.run(scenario())
