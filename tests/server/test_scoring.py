"""A scored prompt with several choices, on the real engine."""

import asyncio
import threading
from contextlib import aclosing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from rorqual.core.events import Prefilled
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.loading import open_pipeline
from tests.driving import random_tokens
from tests.models.v41.tiny import write_v41
from tests.scripted import serving
from tests.waiting import eventually

pytestmark = pytest.mark.slow

TEXT = "/v1/completions"
PROMPT = random_tokens(400, vocab_size=200)
SCORED = {"prompt": PROMPT, "logprobs": 2, "max_tokens": 4, "ignore_eos": True, "seed": 1}


@contextmanager
def served(model):
    options, no_store = EngineOptions(memory=1 << 27, draft="off"), StoreOptions(locations=())
    with (
        open_pipeline(str(model), options, store_options=no_store) as pipeline,
        serving(SimpleNamespace(pipeline=lambda: pipeline)) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http,
    ):
        yield pipeline.service, lambda **fields: http.post(TEXT, json=SCORED | fields).json()


@pytest.mark.parametrize("replay", [False, True])
def test_it_is_computed_once_and_every_choice_has_the_same_bits(tiny_dense, tmp_path, replay):
    with served(write_v41(tmp_path) if replay else tiny_dense) as (engine, ask):
        assert bool(engine.info.replayed) == replay
        many = ask(echo=True, n=8)
        assert engine.stats().computed_tokens < len(PROMPT) + 8 * (engine.info.replayed + 40)
        [one] = ask(echo=True, cache_salt="alone")["choices"]
        [only] = ask(echo=True, max_tokens=0, cache_salt="only")["choices"]
        unscored = ask(n=8, cache_salt="unscored")["choices"]
    assert many["choices"][0] == one
    for choice, plain in zip(many["choices"], unscored, strict=True):
        for name in ("token_logprobs", "top_logprobs"):
            assert choice["logprobs"][name] == only["logprobs"][name] + plain["logprobs"][name]
    assert many["usage"]["prompt_cache_miss_tokens"] == many["usage"]["prompt_tokens"] == 400


def test_a_choice_that_finds_the_prompt_cached_waits_for_its_scores(http, service):
    async def slow_to_score(request):
        async for event in generate(request):
            if isinstance(event, Prefilled) and request.score_prompt:
                for _ in range(50):
                    await asyncio.sleep(0)
            yield event

    generate, service.generate = service.generate, slow_to_score
    service.cached = lambda request: 0 if request.score_prompt else 399
    answer = http.post(TEXT, json=SCORED | {"echo": True, "n": 3}).json()
    assert [len(each["logprobs"]["tokens"]) for each in answer["choices"]] == [404] * 3
    assert [request.score_prompt for request in service.requests] == [True, False, False]
    assert answer["usage"]["prompt_cache_hit_tokens"] == 0


def test_leaving_ends_the_scoring_and_the_choices_that_wait_for_it(http, service):
    async def never_score(request):
        async with aclosing(generate(request)) as events:
            yield await anext(events)
            await asyncio.Future()

    service.info = replace(service.info, replayed=8)
    generate, service.generate = service.generate, never_score
    with http.stream("POST", TEXT, json=SCORED | {"echo": True, "n": 3, "stream": True}):
        assert service.open == 4
    eventually(lambda: not service.open)


def test_an_answer_of_too_many_scores_is_refused_before_any_work(http, service):
    response = http.post(TEXT, json={"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 64})
    assert (response.status_code, service.requests) == (400, [])
    assert "the limit is 2097152" in response.json()["error"]["message"]


def test_a_harness_may_score_a_large_batch(http, service):
    batch = {"prompt": [[5] * 2000] * 64, "echo": True, "logprobs": 10, "max_tokens": 1}
    service.script = [threading.Event()]
    with http.stream("POST", TEXT, json=batch | {"stream": True}) as response:
        assert response.status_code == 200
