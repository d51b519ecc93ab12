"""An engine that erases a tenant keeps nothing of it, and disturbs no other."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from benchmarks.memory_tier import MemoryTier
from rorqual.core.errors import EngineError, ErasedError
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Scope
from rorqual.engine.loop import StepLoop
from rorqual.loading import ModelFrontend
from rorqual.store.catalog import Catalog
from rorqual.store.erasure import Selection
from rorqual.store.faults import Faults
from rorqual.store.store import SharedStore, Store
from rorqual.store.tier_io import TierIo
from tests.distributed.fleets import CONTEXT, Paced, Reply, fake_engine, until
from tests.driving import Driver, drafting, random_tokens, request_for, verify_up_to
from tests.engine.fake_backend import FakeBackend, expected_ids
from tests.engine.test_scheduler import random_request

ANN, BOB = Scope("ann"), Scope("bob")
PROMPT = random_tokens(300)


def is_ann(tenant):
    return tenant == "ann"


def store_on(tier):
    faults = Faults(tier.location)
    return closing(
        Store([TierIo(tier, Catalog(tier, faults, size=None, daily_writes=None), faults)])
    )


def erase_ann(driver):
    for sequence in driver.replies:
        if sequence.request.scope.tenant == "ann":
            driver.scheduler.cancel(sequence)
    driver.loop.erase(is_ann)


@pytest.mark.parametrize("seed", range(12))
def test_at_any_moment_nothing_of_the_tenant_is_left_and_others_replies_are_right(seed):
    rng, tier, earlier = random.Random(seed), MemoryTier(), []
    for _ in range(3):  # Later runs load what earlier ones stored.
        backend = FakeBackend(60, 2, 12, 4, window=3, window_pages=30)
        with store_on(tier) as store:
            driver = Driver(backend, store=store, speculation=drafting(verify_up_to(3)))
            for _ in range(rng.randrange(5, 60)):
                if rng.random() < 0.3:
                    request = random_request(rng, earlier, driver.context)
                    scope = rng.choice([ANN, ANN._replace(salt="other"), BOB])
                    driver.add(replace(request, scope=scope, max_tokens=request.max_tokens % 20))
                    earlier.append(list(request.prompt))
                driver.step()
                time.sleep(0)
            erase_ann(driver)
            driver.run()
        pool, replies = driver.pool, driver.loop.speculator.replies
        for sequence, reply in driver.replies.items():
            request = sequence.request
            if request.scope == BOB:
                assert reply.ids == expected_ids(request, driver.context)
            else:
                assert pool.match(request.scope, sequence.tokens, sequence.known).length == 0
                assert replies.of(request.scope) is None
        driver.loop.erase(lambda tenant: True)
        windows = driver.window_pool
        assert (pool.held, pool.idle, windows.held, windows.idle) == (0, 0, 0, 0)


def test_another_tenants_hit_and_drafts_stay():
    driver = Driver(FakeBackend(), speculation=drafting(verify_up_to(3)))
    driver.run(request_for(PROMPT, scope=ANN), request_for(PROMPT, scope=BOB))
    erase_ann(driver)
    assert driver.loop.speculator.replies.of(BOB)
    again = driver.run(request_for(PROMPT, scope=ANN), request_for(PROMPT, scope=BOB))
    assert [reply.cached for reply in again] == [0, len(PROMPT) - 1]


def test_a_cancelled_request_is_not_saved():
    with store_on(tier := MemoryTier()) as store:
        driver = Driver(FakeBackend(), store=store)
        driver.add(request_for(PROMPT[:20], 100, scope=ANN))
        driver.step(3)
        erase_ann(driver)
        driver.run()
    assert not list(tier.list("records/"))
    assert store.stats()[0].faults == {}


def test_a_load_that_has_begun_is_not_published():
    tier, request = MemoryTier(), request_for(PROMPT, scope=ANN)
    with store_on(tier) as store:
        Driver(FakeBackend(), store=store).run(request)
    with store_on(tier) as store:
        driver = Driver(FakeBackend(), store=store)
        driver.add(request)
        while not driver.pool.held:
            driver.step()
        erase_ann(driver)
        driver.run()
    assert driver.pool.idle == 0


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
def test_a_handoff_ends_and_leaves_no_page(side):
    request = request_for(PROMPT, 1, scope=ANN)

    async def hand_off(sender, receiver, erased):
        async def export(wanted):
            async for parcel in sender.peer_transfer.export(request, wanted, False):
                yield parcel
                await asyncio.to_thread(erased.erase, is_ann)

        await Reply(sender, request)
        with pytest.raises(EngineError, match="took its pages back"):
            await receiver.peer_transfer.receive(request, export)
        assert (await Reply(erased, request)).cached == 0

    backends = FakeBackend(), FakeBackend()
    backends[0].block_bytes["kv"] = 1 << 18  # So that the prompt takes many messages.
    with closing(fake_engine(backends[0])) as one, closing(fake_engine(backends[1])) as other:
        asyncio.run(hand_off(one, other, (one, other)[side]))


def test_a_request_that_arrives_during_an_erasure_fails_alone():
    async def scenario(engine, backend):
        backend.gate = threading.Event()
        other = Reply(engine, request_for(PROMPT, 30, scope=BOB))
        await until(lambda: engine.stats().running)
        erasing = asyncio.create_task(asyncio.to_thread(engine.erase, is_ann))
        await until(engine._inbox.qsize)
        late = Reply(engine, request_for(PROMPT, scope=ANN, id="late"))
        await until(lambda: late.events)
        backend.gate.set()
        await erasing
        with pytest.raises(ErasedError):
            await late
        assert (await other).ids == expected_ids(other.request, CONTEXT)

    with closing(fake_engine(backend := Paced())) as engine:
        asyncio.run(scenario(engine, backend))


@pytest.mark.slow
def test_an_erasure_outlasts_the_last_writes_of_a_model_that_is_unloaded(tiny_dense, monkeypatch):
    def step_a_little(loop):
        return step(loop) if loop.stats().steps < 4 or not loop.scheduler.running else []

    def close_after_an_erasure(loop):
        with store.erasures.erasing(Selection()):
            pass
        wait([erasers.submit(store.erasures.wait)], 0.2)  # It would end now, if it could.
        close(loop)

    async def leave_running(engine):
        reply = Reply(engine, request_for(PROMPT[:70], 99, scope=ANN))
        await until(lambda: reply.ids)
        await asyncio.to_thread(running.close)
        with pytest.raises(EngineError, match="closed"):
            await reply

    step, close, front = StepLoop.step, StepLoop.close, ModelFrontend.open(str(tiny_dense))
    monkeypatch.setattr(StepLoop, "step", step_a_little)
    monkeypatch.setattr(StepLoop, "close", close_after_an_erasure)
    options = EngineOptions(memory=16 << 20, threads=1, draft="off")
    with (
        store_on(tier := MemoryTier()) as store,
        ThreadPoolExecutor(1) as erasers,
        ExitStack() as running,
    ):
        engine = front.running(options, SharedStore(store), StoreOptions(), "info")
        asyncio.run(leave_running(running.enter_context(engine)))
        store.erasures.wait()
    assert not list(tier.list("records/"))
