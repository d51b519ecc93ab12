"""A request that changes worker gives the same bits, and no token is computed twice."""

import asyncio
import threading
from dataclasses import replace

import pytest

from rorqual.core.request import Sampling, Scope
from rorqual.distributed.messages import Fetch, prefix_of
from rorqual.frontend.settings import Settings
from rorqual.loading import ModelFrontend
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.parsing import convert
from rorqual.store.store import Store
from tests.checkpoints import write_tiny
from tests.distributed.fleets import CONTEXT, Fleet, Paced, fake_engine, opener, served_alone, until
from tests.drafters import train_tiny
from tests.driving import random_tokens, request_for
from tests.engine.fake_backend import expected_ids
from tests.models.v41.tiny import write_v41
from tests.pictures import drawn, parts
from tests.server.sdks import user

pytestmark = pytest.mark.usefixtures("patient")

PROMPT = random_tokens(333)


@pytest.mark.parametrize("kv", ["f16", "k16v8", "q8"])
@pytest.mark.parametrize("length", [65, 96, 333])
async def test_the_decoder_computes_none_of_the_prompt(tiny_dense, kv, length):
    engine = opener(tiny_dense, kv=kv)
    request = request_for(PROMPT[:length], 20, Sampling(seed=3, frequency_penalty=1))
    async with Fleet("prefill", "decode", engine=engine) as fleet:
        reply = await fleet.ask(request)
        prefill, decode = fleet.posts
        assert (prefill.computed, decode.received, decode.computed) == (length, length, 19)
    assert reply.tokens == (await served_alone(engine(), request)).tokens
    assert reply.cached == 0


@pytest.mark.parametrize("family", ["granitemoe", "mistral", "gemma3_text", "deepseek_v3", "v41"])
async def test_every_kind_of_state_moves(tmp_path, family):
    model = write_v41(tmp_path) if family == "v41" else write_tiny(tmp_path, family)
    engine, request = opener(model), request_for(random_tokens(333, vocab_size=200), 50)
    async with Fleet("prefill", "decode", engine=engine) as fleet:
        reply = await fleet.ask(request)
        prefill, decode = fleet.posts
        limits = decode.engine.limits
        assert prefill.computed == 333
        assert decode.computed - 49 < limits.page_tokens + limits.replayed
    assert reply.tokens == (await served_alone(engine(), request)).tokens


@pytest.mark.slow
@pytest.mark.parametrize("length", [320, 333])
async def test_recurrent_state_moves_to_the_decoder_and_back_for_the_next_turn(length):
    first = request_for(PROMPT[:length], 150)
    async with Fleet("prefill", "decode", engine=lambda: fake_engine(Paced(states=9))) as fleet:
        prefill, decode = fleet.posts
        reply, slack = await fleet.ask(first), 2 * decode.engine.limits.page_tokens
        assert (prefill.computed, decode.received) == (length, 320)
        assert decode.computed - 149 < slack
        second = request_for([*first.prompt, *reply.ids, *random_tokens(200, 1)], 5)
        follow_up = await fleet.ask(second)
        assert follow_up.cached > length + 149 - slack
        assert fleet.moves == {"handoff": 2}
    assert reply.ids == expected_ids(first, CONTEXT)
    assert follow_up.ids == expected_ids(second, CONTEXT)


@pytest.mark.slow
async def test_a_drafter_s_context_moves_too(tiny_dense, tmp_path):
    drafting = opener(
        tiny_dense, draft=str(await asyncio.to_thread(train_tiny, tiny_dense, tmp_path))
    )
    request = request_for(PROMPT, 60, Sampling(temperature=0))
    expected = await served_alone(opener(tiny_dense)(), request)
    for source in (drafting, opener(tiny_dense)):
        async with Fleet("decode", engine=drafting) as fleet:
            await fleet.add("prefill", source())
            assert (await fleet.ask(request)).tokens == expected.tokens
            assert fleet.posts[0].received == len(PROMPT)


async def test_pages_arrive_while_the_prompt_is_still_being_computed():
    backend = Paced(step_tokens=32)
    async with Fleet("decode") as fleet:
        await fleet.add("prefill", fake_engine(backend))
        launch, arrived = backend.launch, threading.Event()

        def waiting_near_the_end(step):
            assert step.chunks[0].start < 250 or arrived.wait(60)
            return launch(step)

        backend.launch = waiting_near_the_end
        reply = fleet.ask(request := request_for(PROMPT, 5))
        await until(lambda: fleet.posts[0].received > 100)
        assert not reply.tokens
        arrived.set()
        assert (await reply).ids == expected_ids(request, CONTEXT)


@pytest.mark.slow
async def test_a_short_suffix_skips_the_prefill_pool_and_a_long_one_gets_the_reply_s_kv():
    async with Fleet("prefill", "decode") as fleet:
        prefill, decode = fleet.posts
        first = await fleet.ask(request_for(PROMPT, 100))
        second = await fleet.ask(request_for(turn := [*PROMPT, *first.ids, 7, 8, 9], 100))
        assert (prefill.computed, second.cached) == (333, 432)
        third = await fleet.ask(request_for([*turn, *second.ids, *PROMPT], 10))
        assert third.ids == expected_ids(third.request, CONTEXT)
        assert third.cached == len(turn) + 99
        assert prefill.computed + decode.computed == len(third.request.prompt) + 9
        assert fleet.moves == {"handoff": 2}


async def test_requests_that_share_a_prefix_compute_it_once():
    async with Fleet("prefill", "prefill", "decode", "decode") as fleet:
        requests = [request_for(PROMPT * 2 + [n] * 20, 5, id=str(n)) for n in range(6)]
        for reply in [fleet.ask(each) for each in requests]:
            assert (await reply).ids == expected_ids(reply.request, CONTEXT)
        assert sum(post.computed for post in fleet.posts) < 666 + 6 * (20 + 5 + 160)


async def test_tenants_find_nothing_of_each_other():
    async with Fleet("prefill", "decode") as fleet:
        hits = [
            (await fleet.ask(request_for(PROMPT, 3, scope=scope))).cached
            for scope in (Scope("a"), Scope("b"), Scope("a", "salt"), Scope("a"))
        ]
    assert hits == [0, 0, 0, 332]


@pytest.mark.parametrize("fields", [{"max_tokens": 0}, {"max_tokens": 1}, {"score_prompt": True}])
async def test_what_needs_no_decoder_stays_where_it_was_computed(tiny_dense, fields):
    engine, request = opener(tiny_dense), replace(request_for(PROMPT), **fields)
    async with Fleet("prefill", "decode", engine=engine) as fleet:
        reply = await fleet.ask(request)
        assert fleet.posts[1].computed == 0
    alone = await served_alone(engine(), request)
    assert reply.events[-len(alone.tokens) - 2 :] == alone.events[-len(alone.tokens) - 2 :]


async def test_a_first_token_that_stops_the_reply_ends_it():
    request = request_for(PROMPT, 9, stop_tokens=frozenset(range(4)))
    async with Fleet("prefill", "decode") as fleet:
        reply = await fleet.ask(request)
    assert (len(reply.ids), reply.events[-1].reason) == (1, "stop")


async def test_kv_that_no_worker_has_comes_from_the_store(tiny_dense, tmp_path):
    engine, request = opener(tiny_dense, tmp_path), request_for(PROMPT * 3)
    expected = await served_alone(engine(), request)
    async with Fleet("prefill", "decode", engine=engine) as fleet:
        reply = await fleet.ask(request)
    assert reply.tokens == expected.tokens
    assert reply.cached >= 960


def image_request(model, fleet, count):
    pipeline = ModelFrontend.open(str(model)).pipeline(fleet.gateway, Store(), 60)
    content = parts(*(drawn(seed=seed) for seed in range(count)), "and")
    chat = convert({"messages": [user(content)]}, ChatHistory)
    generation = pipeline.prepare("id", [chat.conversation()], Settings.of(max_tokens=6, seed=1))
    return replace(generation.replies[0].request, keep_logits=True)


@pytest.mark.slow
async def test_an_image_is_encoded_once_by_the_encode_pool(tiny_vlm):
    engine = opener(tiny_vlm)
    async with Fleet("encode", "encode", "prefill", "decode", engine=engine) as fleet:
        request = image_request(tiny_vlm, fleet, 2)
        first, again = await fleet.ask(request), await fleet.ask(request)
        assert [post.engine.stats().encoded_images for post in fleet.posts] == [1, 1, 0, 0]
        assert fleet.posts[3].received == len(request.prompt)
    assert first.tokens == again.tokens == (await served_alone(engine(), request)).tokens


@pytest.mark.slow
async def test_images_are_not_encoded_for_a_client_that_has_left(tiny_vlm, monkeypatch):
    async with Fleet("encode", "all", engine=opener(tiny_vlm)) as fleet:
        engine, gate = fleet.posts[0].engine, threading.Event()
        encode = engine.encoder._encode
        monkeypatch.setattr(engine.encoder, "_encode", lambda i: gate.wait(60) and encode(i))
        reply = fleet.ask(image_request(tiny_vlm, fleet, 4))
        await until(lambda: engine.encoder._running and len(engine.encoder._waiting) == 3)
        reply.task.cancel()
        await until(lambda: not engine.stats().waiting)
        gate.set()
        await until(lambda: not engine.encoder._waiting and not engine.encoder._running)
        assert engine.stats().encoded_images == 1


@pytest.mark.slow
async def test_a_purge_makes_the_gateway_forget_a_tenants_images(tiny_vlm):
    async with Fleet("encode", "all", engine=opener(tiny_vlm)) as fleet:
        await fleet.ask(request := image_request(tiny_vlm, fleet, 1))
        key, encoders = (request.scope, request.images[0].digest), fleet.gateway._context.images
        assert encoders.encoders.get(key)
        fleet.gateway.erase(lambda tenant: tenant == request.tenant)
        assert not encoders.encoders.get(key)


async def test_a_decoder_that_comes_after_the_prompt_was_evicted_does_not_wait_for_it():
    request = request_for(PROMPT, 1)
    async with Fleet("prefill", "decode", engine=lambda: fake_engine(Paced(pages=70))) as fleet:
        prefill, decode = (fleet.gateway.registry.workers[post.name] for post in fleet.posts)
        for each in (request, request_for(random_tokens(900, 1), 1)):
            await fleet.ask(each)
        async with asyncio.timeout(60):
            await decode.client.finish(Fetch(prefix_of(request), prefill.address, follows=True))
        assert 0 < fleet.posts[1].received < len(PROMPT)
