"""Workers die, freeze, retire and are replaced, and no stream shows it."""

import asyncio
import math
import random
import threading
import time

import pytest

from rorqual.core.errors import EngineError, OverloadedError, RequestError
from rorqual.core.request import Sampling, Scope
from tests.distributed.fleets import CONTEXT, Fleet, Paced, Reply, crawling, fake_engine, until
from tests.driving import random_tokens, request_for
from tests.engine.fake_backend import expected_ids

PROMPT = random_tokens(200)


def long_request(seed=0, max_tokens=300, **fields):
    sampling = Sampling(seed=seed, presence_penalty=1)
    return request_for(random_tokens(200, seed), max_tokens, sampling, id=str(seed), **fields)


async def is_right(reply):
    return (await reply).ids == expected_ids(reply.request, CONTEXT)


def gated():
    backend = Paced(step_tokens=32)
    engine = fake_engine(backend)
    backend.gate = threading.Event()
    return engine, backend.gate


async def harm(post, how):
    post.freeze() if how == "freeze" else await post.kill()


@pytest.mark.parametrize("how", ["kill", "freeze"])
@pytest.mark.slow
async def test_a_stream_outlives_its_decoder(how):
    async with Fleet("prefill", "decode", "decode") as fleet:
        with crawling():
            reply = fleet.ask(long_request())
            await until(lambda: len(reply.ids) > 20)
            await harm(victim := next(post for post in fleet.of("decode") if post.running), how)
        assert await is_right(reply)
        assert fleet.moves["failover"] == 1
        states = {each.name: each.state for each in fleet.gateway.stats().workers}
        assert states[victim.name] == "lost"


@pytest.mark.parametrize("how", ["kill", "freeze"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.slow
async def test_a_peer_that_is_lost_in_mid_handoff_hangs_nobody(role, how):
    engine, gate = gated()
    async with Fleet("decode", fetch_seconds=5) as fleet:
        await fleet.add("prefill", engine)
        reply = fleet.ask(long_request(max_tokens=20))
        await until(lambda: fleet.posts[0].engine._loop.state.prefix_cache.held)
        asyncio.get_running_loop().call_later(0.2, gate.set)
        await harm(fleet.of(role)[0], how)
        assert await is_right(reply)


@pytest.mark.slow
async def test_requests_that_are_cancelled_at_any_moment_strand_no_page():
    draw = random.Random(0)
    async with Fleet("prefill", "decode", engine=lambda: fake_engine(windowed())) as fleet:
        for seed in range(40):
            reply = fleet.ask(long_request(seed))
            await asyncio.sleep(draw.random() ** 2 * 0.1)
            reply.task.cancel()
        await fleet.audit()
        assert await is_right(fleet.ask(long_request(39, 10)))


def windowed():
    return Paced(window=24, window_pages=200)


@pytest.mark.slow
async def test_a_gateway_that_vanishes_strands_no_page():
    engine, gate = gated()
    async with Fleet("decode") as fleet:
        await fleet.add("prefill", engine)
        reply = fleet.ask(long_request(max_tokens=1700))
        await until(lambda: fleet.posts[0].engine._loop.state.prefix_cache.held)
        for handle in fleet.gateway.registry.workers.values():
            handle._watching.cancel()
            handle.client._outbox._send = lambda data: None
            handle.client._silence = -math.inf
        try:
            await until(lambda: not fleet.posts[0].engine._loop.state.prefix_cache.held, 20)
        finally:
            gate.set()
            reply.task.cancel()


@pytest.mark.slow
async def test_an_engine_that_takes_no_step_is_given_up():
    backend = Paced()
    async with Fleet() as fleet:
        await fleet.add("all", fake_engine(backend), stall_seconds=0.5)
        with crawling():
            reply = fleet.ask(long_request(max_tokens=500))
            await until(lambda: reply.ids)
            backend.gate = threading.Event()
        await fleet.add("all")
        try:
            assert await is_right(reply)
        finally:
            backend.gate.set()
        assert fleet.moves["failover"] == 1


@pytest.mark.slow
async def test_a_pause_of_the_whole_machine_makes_no_engine_seem_frozen():
    engine, gate = gated()
    async with Fleet() as fleet:
        post = await fleet.add("all", engine, stall_seconds=1.5)
        handle, reply = fleet.gateway.registry.workers[post.name], fleet.ask(long_request(0, 5))
        await until(lambda: post.running)
        time.sleep(2)
        stale = handle.report
        await until(lambda: handle.report is not stale or not handle.alive)
        gate.set()
        assert await is_right(reply)
        assert not fleet.moves


@pytest.mark.usefixtures("patient")
@pytest.mark.slow
async def test_a_retiring_worker_hands_over_its_streams_with_their_kv():
    async with Fleet("all") as fleet:
        with crawling(206):
            replies = [fleet.ask(long_request(seed)) for seed in range(3)]
            await until(lambda: all(len(reply.ids) > 5 for reply in replies))
            old, new = fleet.posts[0], await fleet.add("all")
            old.worker.retire(0)
            await until(lambda: not old.running)
        await old.worker.retired.wait()
        assert all([await is_right(reply) for reply in replies])
        assert fleet.moves == {"drain": 3}
        assert new.received > 600 > new.computed - 300
        assert old.computed + new.computed <= 3 * (499 + 8)  # A step or two may be under way.


@pytest.mark.slow
async def test_a_drained_worker_hands_over_its_recurrent_state():
    async with Fleet("all", engine=lambda: fake_engine(Paced(states=9))) as fleet:
        with crawling(300):
            reply, [old] = fleet.ask(long_request()), fleet.posts
            await until(lambda: len(reply.ids) > 100)
            new = await fleet.add("all")
            old.worker.retire(0)
            await until(lambda: not old.running)
        assert await is_right(reply)
        assert fleet.moves == {"drain": 1}
        assert old.computed + new.computed < 499 + 2 * new.engine.limits.page_tokens + 2


@pytest.mark.slow
async def test_a_retiring_worker_finishes_what_it_can_and_gets_no_more():
    async with Fleet("all") as fleet:
        reply = fleet.ask(long_request())
        await until(lambda: reply.ids)
        old = fleet.posts[0]
        old.worker.retire(600)
        await fleet.add("all")
        await until(lambda: len(fleet.gateway.pool.workers) == 1)
        assert await is_right(fleet.ask(long_request(1, 5)))
        assert await is_right(reply)
        assert (old.computed, fleet.moves) == (499, {})
        await old.worker.retired.wait()


@pytest.mark.slow
async def test_a_request_that_kills_workers_fails_alone():
    loop, deaths = asyncio.get_running_loop(), []

    class Mortal(Paced):
        @property
        def post(self):  # Requests that wait reach a new worker before `add` has returned it.
            return next((each for each in fleet.posts if each.engine._loop._backend is self), None)

        def launch(self, step):
            if any(299 in chunk.tokens for chunk in step.chunks) or self.post in deaths:
                if self.post not in deaths:
                    deaths.append(self.post)
                    loop.call_soon_threadsafe(self.post.freeze)
                    asyncio.run_coroutine_threadsafe(replace(self.post), loop)
                raise RuntimeError("dead")
            return super().launch(step)

    async def hire():
        await fleet.add("all", fake_engine(Mortal()))

    async def replace(post):
        await post.kill()
        await hire()

    async with Fleet() as fleet:
        await hire(), await hire()
        innocent = [fleet.ask(request_for([n] * 50, 600, id=str(n))) for n in range(6)]
        await until(lambda: all(reply.ids for reply in innocent))
        with pytest.raises(EngineError, match="failed on every try"):
            await fleet.ask(request_for([299] * 10))
        assert len(deaths) == 3
        assert all([await is_right(reply) for reply in innocent])
        await until(lambda: len(fleet.of("all")) == 2)


@pytest.mark.slow
async def test_a_stream_waits_for_a_worker_of_its_own_numerics():
    async with Fleet("all") as fleet:
        with crawling():
            reply = fleet.ask(long_request())
            await until(lambda: reply.ids)
            upgraded = await fleet.add("all", fake_engine(numerics_id="new"))
            await fleet.posts[0].kill()
        await until(lambda: fleet.gateway.info.numerics_id == "new")
        assert await is_right(fleet.ask(long_request(1, 5)))
        assert not reply.task.done()
        await fleet.add("all")
        assert await is_right(reply)
        assert upgraded.computed == 204


async def test_with_no_worker_left_streams_fail_in_the_end_and_others_are_refused():
    async with Fleet("all", absence_seconds=0.2) as fleet:
        with crawling():
            reply = fleet.ask(long_request())
            await until(lambda: reply.ids)
            await fleet.posts[0].kill()
        with pytest.raises(OverloadedError, match="no worker is left"):
            await reply
        with pytest.raises(OverloadedError, match="no worker is ready"):
            await fleet.ask(long_request())


async def test_totals_never_fall_as_workers_go():
    async with Fleet("all") as fleet:
        await fleet.ask(long_request(max_tokens=5))
        await until(lambda: fleet.gateway.stats().computed_tokens == 204)
        await fleet.posts[0].kill()
        await until(lambda: not fleet.gateway.stats().kv_bytes_capacity)
        await fleet.add("all")
        stats = fleet.gateway.stats()
        assert (stats.computed_tokens, len(stats.workers)) == (204, 1)


async def test_overload_is_refused_early_and_only_to_the_tenant_that_causes_it():
    engine, gate = gated()
    async with Fleet("decode", max_queue=4) as fleet:
        await fleet.add("prefill", engine)
        greedy = [fleet.ask(long_request(n, 3, scope=Scope("greedy"))) for n in range(4)]
        await until(lambda: all(reply.events for reply in greedy))
        refused = fleet.ask(long_request(4, 3, scope=Scope("greedy")))
        with pytest.raises(OverloadedError, match="queue is full") as raised:
            await refused
        assert (refused.events, raised.value.retry_after >= 1) == ([], True)
        modest = fleet.ask(long_request(5, 3, scope=Scope("modest")))
        await until(lambda: modest.events)
        gate.set()
        assert all([await is_right(reply) for reply in (*greedy, modest)])


async def test_a_prompt_that_would_wait_too_long_is_refused():
    engine, gate = gated()
    async with Fleet("decode", max_wait=0.001) as fleet:
        await fleet.add("prefill", engine)
        replies = []
        for seed in range(4):
            replies.append(reply := fleet.ask(long_request(seed, 3)))
            await until(lambda: reply.events or reply.task.done())
        gate.set()
        assert await is_right(replies[0])
        with pytest.raises(OverloadedError, match="would wait"):
            await replies[-1]


async def test_bad_requests_are_refused_before_they_are_accepted():
    async with Fleet("prefill", "decode") as fleet:
        for request in (request_for([999]), request_for([1] * 2001), long_request(grammar="(")):
            with pytest.raises(RequestError):
                await (reply := fleet.ask(request))
            assert not reply.events


async def test_gateways_see_each_other_s_load():
    async with Fleet("all", "all") as fleet:
        other = await fleet.add_gateway()
        with crawling():
            first = fleet.ask(long_request(0, 1500))
            await until(lambda: sum(m.load.streams for m in other.registry.workers.values()))
            second = Reply(other, long_request(1, 1500))
            await until(lambda: first.ids and second.ids)
            assert [post.running for post in fleet.posts] == [1, 1]
        first.task.cancel(), second.task.cancel()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
async def test_memory_too_small_for_the_traffic_changes_nothing(seed):
    def small():
        backend = Paced(pages=60, **[{}, {"window": 24, "window_pages": 40}][seed % 2])
        return fake_engine(backend, context=600)

    draw = random.Random(seed)
    async with Fleet("prefill", "prefill", "decode", "decode", engine=small) as fleet:
        stems = [random_tokens(draw.randrange(300), n) for n in range(4)]
        replies = []
        for n in range(40):
            prompt = draw.choice(stems) + random_tokens(draw.randrange(1, 150), 100 + n)
            replies.append(fleet.ask(request_for(prompt, draw.randrange(100), id=str(n))))
        assert all([await is_right(reply) for reply in replies])


@pytest.mark.parametrize("length", [511, 512, 513])
async def test_choices_of_one_prompt_run_together(length):
    async with Fleet("prefill", "decode") as fleet:
        prompt, choices = random_tokens(length), [Sampling(choice=n) for n in range(3)]
        with crawling(520):
            replies = [fleet.ask(request_for(prompt, 1000, each)) for each in choices]
            await until(lambda: all(reply.ids for reply in replies))
            assert not any(reply.task.done() for reply in replies)
            assert fleet.posts[0].computed == length
        for reply in replies:
            reply.task.cancel()


async def test_requests_that_wait_for_a_decoder_fill_the_queue():
    async with Fleet("prefill", "decode", max_queue=2) as fleet:
        fleet.gateway.pool.decode._most, replies = 1, []
        with crawling():
            for seed, begun in enumerate((2, 1, 1)):
                replies.append(reply := fleet.ask(long_request(seed, 1700)))
                await until(lambda: len(reply.ids) >= begun)  # noqa: B023
            with pytest.raises(OverloadedError, match="queue is full"):
                await fleet.ask(long_request(3))
        for reply in replies:
            reply.task.cancel()


@pytest.mark.slow
async def test_a_stream_avoids_a_worker_with_too_small_a_context_and_is_never_cut_short():
    async with Fleet("all") as fleet:
        with crawling():
            reply = fleet.ask(long_request(max_tokens=700))
            await until(lambda: reply.ids)
            small = await fleet.add("all", fake_engine(context=800))
            large = await fleet.add("all")
            await fleet.posts[0].kill()
            await until(lambda: large.running)
            assert (small.computed, fleet.moves["failover"]) == (0, 1)
            await large.kill()
        with pytest.raises(EngineError, match="whose context holds it"):
            await reply
