"""/v1/embeddings and /v1/rerank, and the records that keep their results."""

import asyncio
import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest

from rorqual import LLM, RequestError
from rorqual.core.errors import ErasedError
from rorqual.core.options import EngineOptions
from rorqual.frontend.pooling import MAX_INPUTS, Embedding, PoolingSettings
from rorqual.loading import open_pipeline, read_store_options
from rorqual.store.erasure import Selection
from rorqual.store.keys import tenant_id
from rorqual.store.purging.purge import purge
from rorqual.store.tiers import open_tier
from tests.cli.test_several_models import metric, server
from tests.pooling import CONTEXT, TEXTS, write_cross_encoder, write_embedder
from tests.scripted import serving
from tests.server.sdks import openai_client, user

pytestmark = pytest.mark.slow

EMBED, RERANK, LONG = "/v1/embeddings", "/v1/rerank", "long " * 30


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        EMBED: write_embedder(tmp_path_factory.mktemp("embedder")),
        RERANK: write_cross_encoder(tmp_path_factory.mktemp("reranker")),
    }


def opened(model, store="none", key=None):
    storing = read_store_options(store, store_key=key)
    return open_pipeline(str(model), EngineOptions(threads=2), store_options=storing)


@contextmanager
def served(model, *storing):
    with (
        opened(model, *storing) as pipeline,
        serving(SimpleNamespace(pipeline=lambda: pipeline)) as running,
        httpx.Client(base_url=running.url, trust_env=False, timeout=60) as http,
    ):
        yield http


@pytest.fixture(scope="module")
def servers(models):
    with ExitStack() as stack:
        yield {route: stack.enter_context(served(model)) for route, model in models.items()}


def post(http, route=EMBED, **body):
    answer = http.post(route, json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def tokens_of(answer):
    usage = answer["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def test_the_sdk_gets_the_same_vectors_in_every_form(servers, models):
    http = servers[EMBED]
    ids = [post(http, "/tokenize", prompt=text)["tokens"] for text in TEXTS]
    with openai_client(str(http.base_url).rstrip("/")) as sdk:

        def vectors(given, **fields):
            data = sdk.embeddings.create(model="any", input=given, **fields).data
            assert [each.index for each in data] == [*range(len(data))]
            return np.array([each.embedding for each in data], np.float32)

        usual = vectors(TEXTS)  # The SDK asks for base64.
        assert np.array_equal(vectors(TEXTS, encoding_format="float"), usual)
        assert np.array_equal(vectors(ids), usual)
        assert np.array_equal([vectors(TEXTS[0])[0], vectors(ids[1])[0]], usual[:2])
        cut = usual[:, :10] / np.linalg.norm(usual[:, :10], axis=1, keepdims=True)
        np.testing.assert_allclose(vectors(TEXTS, dimensions=10), cut, atol=1e-6)
        usage = sdk.embeddings.create(model="any", input=TEXTS).usage
        assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    with LLM(models[EMBED], store="none") as llm:
        assert np.array_equal(llm.embed(TEXTS), usual)
        with pytest.raises(TypeError, match="encoding_format"):
            llm.embed("a", encoding_format="base64")
        with pytest.raises(RequestError, match="is an embedding model, but this needs a model"):
            llm.generate("a")


def test_reranking_gives_the_best_first(servers):
    body = {"query": "krill", "documents": [*TEXTS, {"text": TEXTS[0]}]}
    results = post(servers[RERANK], RERANK, **body)["results"]
    order, scores = ([each[name] for each in results] for name in ("index", "relevance_score"))
    assert sorted(order) == [*range(6)]
    assert scores == sorted(scores, reverse=True)
    assert order.index(5) == order.index(0) + 1
    top = post(servers[RERANK], RERANK, **body, top_n=2, return_documents=True)
    texts = [*TEXTS, TEXTS[0]]
    assert top["results"] == [r | {"document": {"text": texts[r["index"]]}} for r in results[:2]]
    assert tokens_of(top)[0] == tokens_of(top)[1]
    other = post(servers[RERANK], RERANK, query="squid", documents=TEXTS)
    assert tokens_of(other)[1] == 0


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        (EMBED, {}, "input is required"),
        (EMBED, {"input": []}, "input: .*length >= 1"),
        (EMBED, {"input": [[]]}, "an input is empty"),
        (EMBED, {"input": ["a", 1]}, "mixes"),
        (EMBED, {"input": [150]}, "ids, 0 to 149"),
        (EMBED, {"input": [[5, -(2**70)]]}, "ids, 0 to 149"),
        (EMBED, {"input": ["a"] * (MAX_INPUTS + 1)}, "at most 2048 items, not 2049"),
        (EMBED, {"input": ["a", LONG]}, rf"input\[1\] .* 122 tokens > {CONTEXT} maximum.*truncate"),
        (EMBED, {"input": [1] * 97}, f"97 tokens > {CONTEXT} maximum"),
        (EMBED, {"input": "a " * 2**18}, f"tokens > {CONTEXT} maximum"),
        (EMBED, {"input": "a", "dimensions": 65}, "between 1 and 64, not 65"),
        (EMBED, {"input": "a", "dimensions": 0}, "between 1 and 64, not 0"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": "a", "prompt_name": "query"}, "has none"),
        (EMBED, {"input": "a", "prompt_name": "a", "instruction": "b"}, "not both"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 0}, "above 0"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 2}, "3 tokens > 2 maximum$"),
        (EMBED, {"input": "a", "instruction": LONG, "truncate": True}, "instruction is too long"),
        (EMBED, {"input": ["a"] * 600, "instruction": " " * 2**16}, "at most 512 items, not 600"),
        (EMBED, {"input": " " * 2**19 + "a", "truncate": True}, "too large for its tokens"),
        (RERANK, {"documents": ["a"]}, "query is required"),
        (RERANK, {"query": LONG, "documents": ["a"]}, f"^query .* 123 tokens > {CONTEXT} maximum"),
        (RERANK, {"query": "a", "documents": []}, "documents: .*length >= 1"),
        (RERANK, {"query": "a", "documents": [1]}, r"documents\[0\]"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
        (RERANK, {"query": "a", "documents": [LONG]}, rf"documents\[0\] .* 124 tokens > {CONTEXT}"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused(servers, route, body, complaint):
    answer = servers[route].post(route, json=body)
    assert answer.status_code == 400
    assert re.search(complaint, answer.json()["error"]["message"])


def test_a_model_serves_only_its_own_route(servers):
    body = {"input": "a", "query": "a", "documents": ["a"], "prompt": "a", "messages": [user("a")]}
    for own, http in servers.items():
        for route in {*servers, "/v1/completions", "/v1/chat/completions"} - {own}:
            answer = http.post(route, json=body)
            assert (answer.status_code, answer.json()["error"]["param"]) == (400, "model")


def test_an_input_that_was_cut_is_never_taken_for_a_whole_one(servers):
    http, salt = servers[EMBED], {"cache_salt": "cut"}
    whole = post(http, input=TEXTS[0], **salt)
    assert tokens_of(post(http, input=TEXTS[0], truncate=True, **salt)) == (32, 32)
    for cached in (0, 10):
        cut = post(http, input=TEXTS[0], truncate_prompt_tokens=10, **salt)
        assert tokens_of(cut) == (10, cached)
    assert post(http, input=TEXTS[0], **salt)["data"] == whole["data"] != cut["data"]
    assert tokens_of(post(http, input="a " * 2**18, truncate=True, **salt)) == (CONTEXT, 0)
    assert tokens_of(post(http, input=LONG, truncate=True, **salt)) == (CONTEXT, 0)
    assert http.post(EMBED, json={"input": LONG} | salt).status_code == 400


def test_a_text_is_cut_by_its_tokens_and_not_by_its_characters(servers):
    http, text = servers[EMBED], "x" * 2**17 + " krill"  # The first word is one unknown token.
    cut = post(http, input=text, truncate=True)
    assert cut["data"] == post(http, input=text)["data"] == post(http, input="? krill")["data"]


def test_python_takes_a_whole_corpus_in_any_collection(models):
    with LLM(models[EMBED], store="none", threads=1) as llm:
        usual = llm.embed(TEXTS)
        assert np.array_equal(llm.embed(TEXTS * 500), np.tile(usual, (500, 1)))
        for given in (np.array(TEXTS), np.array(TEXTS, object), iter(TEXTS)):
            assert np.array_equal(llm.embed(given), usual)
        assert np.array_equal(llm.embed(np.array([[5, 6]]))[0], llm.embed([5, 6]))
        with pytest.raises(RequestError, match="got `bytes`"):
            llm.embed(b"abc")
    with LLM(models[RERANK], store="none", threads=1) as llm:
        assert len(llm.rerank("krill", np.array(TEXTS * 500))) == 2500


def test_a_text_is_embedded_once_until_it_is_purged(models, tmp_path):
    store, key = tmp_path / "store", tmp_path / "key"
    key.write_text("ab" * 32)
    key.chmod(0o600)
    with served(models[EMBED], store, key) as http:
        first = post(http, input=TEXTS * 2)
        total, cached = tokens_of(first)
        assert total / 2 == cached == metric(http, "computed_tokens_total")
        assert metric(http, 'tokens_total{kind="hit"') == cached
    assert len([*store.glob("records/*/*/*")]) == len(TEXTS)
    with served(models[EMBED], store, key) as http:
        again = post(http, input=TEXTS * 2)
        assert (again["data"], tokens_of(again)) == (first["data"], (total, total))
        assert metric(http, "computed_tokens_total") == 0
        for fields in ({"cache_salt": "other"}, {"instruction": "Now. "}):
            assert tokens_of(post(http, input=TEXTS, **fields))[1] == 0
        purge([open_tier(str(store))], tenant_id("default"))
        assert not [*store.glob("records/*/*/*")]
        assert tokens_of(post(http, input=TEXTS))[1] == 0


def test_a_fleets_workers_give_the_same_bits(servers, models, tmp_path):
    words = ("fleet", models[EMBED], "--prefill", 1, "--decode", 1, "--store", "none")
    with server(tmp_path / "log", *words) as (_, http):
        assert post(http, input=TEXTS)["data"] == post(servers[EMBED], input=TEXTS)["data"]


def embed(pipeline, texts):
    pooling = Embedding.prepare(pipeline, "call", texts, PoolingSettings()).pooling
    return pooling, pooling.results


def test_tenants_share_no_results(models):
    with opened(models[EMBED]) as pipeline:
        for tenant, is_known in (("ann", False), ("bob", False), ("ann", True)):
            pooling, results = embed(pipeline.for_tenant(tenant), TEXTS)
            asyncio.run(results())
            assert pooling.usage().cached_tokens == is_known * pooling.usage().prompt_tokens


def test_calls_that_miss_a_text_together_compute_it_once(models):
    async def run():
        leaving, *staying = (asyncio.create_task(results()) for _, results in calls)
        await asyncio.sleep(0)
        await asyncio.sleep(0)  # The first call now has every turn.
        assert all(item.pending.turn.locked() for item in calls[1][0].items)
        leaving.cancel()
        return await asyncio.gather(*staying)

    async def generate(request):
        if len(asked := asked_for.setdefault(request.tenant, [])) < len(TEXTS):
            asked.append(request)
            if request.tenant == "ann":
                await asyncio.Future()
        async for event in real.service.generate(request):
            yield event

    with opened(models[EMBED]) as real:
        service, asked_for = SimpleNamespace(generate=generate, info=real.service.info), {}
        pipeline = replace(real, service=service)
        calls = [embed(pipeline.for_tenant(each), TEXTS) for each in ("ann", "ann", "ann", "bob")]
        first, *others = asyncio.run(run())
        computed = real.service.stats().computed_tokens
    assert all(np.array_equal(first, each) for each in others)
    usages = [pooling.usage() for pooling, _ in calls]
    tokens = usages[1].prompt_tokens
    assert [each.prompt_tokens - each.cached_tokens for each in usages] == [0, tokens, 0, tokens]
    assert computed == 2 * tokens


@pytest.mark.parametrize("ending", ["cancelled", "purged"])
def test_a_call_that_ends_early_keeps_its_work_unless_it_was_purged(models, ending):
    async def generate(request):
        if request.prompt[0] == 9:
            await asyncio.Future()
        async for event in real.service.generate(request):
            yield event
        finished.set()

    async def run():
        task = asyncio.create_task(results())
        await finished.wait()
        if ending == "cancelled":
            task.cancel()
        else:
            with real.erasures.erasing(Selection()):
                pass
        await task

    with opened(models[EMBED]) as real:
        service, finished = (
            SimpleNamespace(generate=generate, info=real.service.info),
            asyncio.Event(),
        )
        pooling, results = embed(replace(real, service=service), [[5, 6, 7], [9, 9]])
        with pytest.raises(asyncio.CancelledError if ending == "cancelled" else ErasedError):
            asyncio.run(run())
        assert pooling.usage().prompt_tokens == 3
        kept = embed(real, [[5, 6, 7], [9, 9]])[0].usage().cached_tokens
        assert kept == (3 if ending == "cancelled" else 0)


def test_a_retrieval_app_embeds_reranks_and_chats_through_one_server(tmp_path, tiny_dense):
    notes = [
        "The night train to Vienna leaves at nine.",
        "Blue whales eat almost nothing but krill.",
        "The blue whale is the largest animal that has ever lived.",
        "Sourdough needs a day to rise.",
    ]
    named = {
        "embedder": "sentence-transformers/all-MiniLM-L6-v2",
        "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
        "chat": tiny_dense,
    }
    words = ["serve", *(f"{name}={model}" for name, model in named.items())]
    with (
        server(tmp_path / "log", *words, "--store", tmp_path / "store") as (_, http),
        openai_client(str(http.base_url).rstrip("/")) as sdk,
    ):
        question = "What does the biggest whale feed on?"
        data = sdk.embeddings.create(model="embedder", input=[question, *notes]).data
        asked, *indexed = np.array([each.embedding for each in data])
        found = [notes[i] for i in np.argsort(indexed @ -asked)[:2]]
        assert set(found) == set(notes[1:3])
        body = {"model": "reranker", "query": "What do blue whales eat?", "documents": found}
        best = found[sdk.post("/rerank", body=body, cast_to=object)["results"][0]["index"]]
        assert best == notes[1]
        messages = [user(f"{best}\n{question}")]
        reply = sdk.chat.completions.create(
            model="chat", messages=messages, max_tokens=3, extra_body={"ignore_eos": True}
        )
        assert (reply.model, reply.usage.completion_tokens) == ("chat", 3)
        with pytest.raises(openai.BadRequestError, match="needs an embedding model: use embedder"):
            sdk.embeddings.create(model="chat", input=question)
