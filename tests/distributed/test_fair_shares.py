"""In a fleet too, no tenant and no call can shut another out."""

import asyncio
import threading

import pytest

from rorqual.core.request import Sampling, Scope
from rorqual.distributed.policies.decode import MOST_STREAMS
from tests.distributed.fleets import CONTEXT, Fleet, Paced, crawling, fake_engine, until
from tests.driving import random_tokens, request_for
from tests.engine.fake_backend import expected_ids

pytestmark = pytest.mark.usefixtures("patient")

ANN, BOB = Scope("ann"), Scope("bob")
OTHER_CALLER = pytest.mark.parametrize("scope", [BOB, ANN], ids=["another tenant", "another call"])


async def served_before(fleet, request, crowd):
    reply = await fleet.ask(request)
    assert reply.ids == expected_ids(request, CONTEXT)
    assert not any(each.task.done() for each in crowd)
    for each in crowd:
        each.task.cancel()
    await asyncio.wait([each.task for each in crowd])


@OTHER_CALLER
async def test_many_choices_leave_room_for_the_next_call(scope):
    async with Fleet("all") as fleet:
        samplings = [Sampling(choice=choice) for choice in range(MOST_STREAMS + 20)]
        crowd = [fleet.ask(request_for([1, 2], 1900, each, scope=ANN)) for each in samplings]
        await until(lambda: len(fleet.gateway.pool.decode.queue) == 20)
        await served_before(fleet, request_for([3], 3, id="short", scope=scope), crowd)


@pytest.mark.slow
@OTHER_CALLER
async def test_a_short_request_overtakes_one_that_does_not_fit(scope):
    with crawling(300):
        async with Fleet("all", engine=lambda: fake_engine(Paced(pages=72))) as fleet:
            prompts = [random_tokens(300, seed) for seed in range(4)]
            crowd = [fleet.ask(request_for(p, 800, id=str(p[0]), scope=ANN)) for p in prompts]
            await until(lambda: len(fleet.gateway.pool.decode.queue) == 1)
            await served_before(fleet, request_for([3], 3, id="short", scope=scope), crowd)


async def test_another_tenants_prompt_does_not_wait_for_the_prefill_pool_to_drain():
    backend = Paced(rates=(1, 0.01))
    async with Fleet() as fleet:
        prefill = await fleet.add("prefill", fake_engine(backend))
        await fleet.add("decode")
        backend.gate, queue = threading.Event(), fleet.gateway.pool.prefill.queue
        prompts = [random_tokens(900, seed) for seed in range(4)]
        crowd = [fleet.ask(request_for(p, 2, id=str(p[0]), scope=ANN)) for p in prompts]
        await until(lambda: len(queue) == 3)
        other = fleet.ask(request_for(random_tokens(350, 9), 2, id="other", scope=BOB))
        await until(lambda: len(prefill.worker._requests) == 2)
        assert len(queue) == 3
        backend.gate.set()
        await other
        assert sum(each.task.done() for each in crowd) <= 1
        await asyncio.gather(*(each.task for each in crowd))
