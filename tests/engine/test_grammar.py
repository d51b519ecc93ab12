import asyncio
import json
import re
from contextlib import closing
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher

from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.errors import RequestError
from rorqual.core.events import Finished, Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import BANNED, Sampling, Scope
from rorqual.core.service import ServiceInfo
from rorqual.engine import Engine
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.loading import open_pipeline
from rorqual.store.store import Store
from tests.checkpoints import SMOLLM2_135M
from tests.driving import (
    Driver,
    alone,
    constraint_for,
    open_backend,
    patient_grammars,
    random_tokens,
    request_for,
)

END, OTHER_END = 2, 0
MODEL_SIZE, TOKENIZER_SIZE = 320, 300
WORDS = r"([a-f]{2,5} ){12}[0-9]{3}"


@pytest.fixture(scope="module")
def tokenizer(tiny_dense):
    """It has fewer tokens than the model, as when embeddings are padded."""
    whole = json.loads((tiny_dense / "tokenizer.json").read_text())
    pieces = whole["model"]["vocab"].items()
    whole["model"]["vocab"] = {piece: id for piece, id in pieces if id < TOKENIZER_SIZE}
    return tokenizers.Tokenizer.from_str(json.dumps(whole))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    with patient_grammars(GrammarVocabulary(tokenizer.to_str, END), MODEL_SIZE) as grammars:
        yield grammars


@pytest.fixture(scope="module")
def backend(tiny_dense):
    with open_backend(tiny_dense) as backend:
        yield backend


@pytest.fixture
def serve(backend, grammars):
    return lambda request: alone(backend, request, grammars=grammars)


def following(grammar, seed=0, prompt=(5, 6), max_tokens=200, stop_tokens=(END,), **fields):
    fields = {"sampling": Sampling(seed=seed), "stop_tokens": frozenset(stop_tokens)} | fields
    return request_for(list(prompt), max_tokens, grammar=grammar, **fields)


def matching(regex, **fields):
    return following(LLMatcher.grammar_from_regex(regex), **fields)


async def collect(service, request):
    return [event async for event in service.generate(request)]


@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"top_p": 0.05}, {"logit_bias": {END: 99}}])
def test_the_reply_follows_the_grammar_and_then_stops(serve, tokenizer, settings):
    reply = serve(matching(WORDS, sampling=Sampling(**settings)))
    assert re.fullmatch(WORDS, tokenizer.decode(reply.ids[:-1], skip_special_tokens=False))
    assert (reply.ids[-1], reply.reason) == (END, "stop")


def test_the_mask_comes_before_top_k_and_leaves_log_probabilities_raw(serve, tokenizer):
    digits = [tokenizer.token_to_id(digit) for digit in "0123456789"]
    drawn = set()
    for seed in range(30):
        sampling = Sampling(temperature=100, top_k=3, seed=seed)
        [token] = serve(matching("[0-9]+", sampling=sampling, max_tokens=1)).tokens
        drawn.add(token.id)
    logits = np.frombuffer(token.logits, np.float32)
    assert drawn == set(sorted(digits, key=logits.__getitem__)[-3:])

    scored = serve(following(None, prompt=[5, 6, token.id], max_tokens=0, score_prompt=True))
    assert token == scored.scores[-1]


def test_any_stop_token_may_end_it_but_only_where_the_grammar_accepts(serve, tokenizer):
    a, b = map(tokenizer.token_to_id, "ab")
    eager = Sampling(logit_bias={OTHER_END: 100})
    reply = serve(matching("a{3,9}", stop_tokens=(END, OTHER_END), sampling=eager))
    assert reply.ids == [a, a, a, OTHER_END]
    eager = Sampling(logit_bias={b: 100})
    assert serve(matching("[ab]{3}a*", stop_tokens=(b,), sampling=eager)).ids == [a, a, b]


def test_a_grammar_may_name_special_tokens(serve, tokenizer):
    reply = serve(following('start: <|im_start|> "a" <|im_end|>'))
    assert (reply.ids, reply.reason) == ([1, tokenizer.token_to_id("a"), END], "stop")


def test_without_stop_tokens_it_goes_on_for_as_long_as_the_grammar_can(serve, tokenizer):
    reply = serve(matching("a{1,9}", stop_tokens=(), sampling=Sampling(logit_bias={END: 100})))
    assert (reply.ids, reply.reason) == ([tokenizer.token_to_id("a")] * 9, "stop")


def test_tokens_that_the_tokenizer_lacks_are_never_drawn(serve):
    eager = Sampling(logit_bias={MODEL_SIZE - 1: 100})
    reply = serve(following("start: <[*]>+", sampling=eager, stop_tokens=(), max_tokens=50))
    assert (len(reply.ids), reply.reason) == (50, "length")
    assert max(reply.ids) < TOKENIZER_SIZE


@pytest.mark.slow
@pytest.mark.parametrize("stop_tokens", [(END,), ()])
def test_it_carries_on_from_any_output(serve, stop_tokens):
    request = matching(WORDS, stop_tokens=stop_tokens)
    whole = serve(request)
    for done in range(len(whole.ids) + 1):
        rest = serve(replace(request, output=whole.ids[:done]))
        assert (rest.tokens, rest.reason) == (whole.tokens[done:], "stop")


def test_a_crowd_and_preemption_change_no_bit(backend, grammars, serve):
    requests = [
        matching(WORDS, seed=i, prompt=random_tokens(20 + i, i), score_prompt=i == 3)
        for i in range(6)
    ]
    requests.insert(2, request_for([9], 70))
    driver = Driver(backend, grammars=grammars, pages=8, step_tokens=24)
    replies = driver.run(*requests)
    assert driver.scheduler.preemptions > 0
    assert [reply.tokens for reply in replies] == [serve(each).tokens for each in requests]


def test_the_next_step_is_queued_before_a_masked_token_is_read(backend, grammars):
    driver = Driver(backend, grammars=grammars)
    driver.run(matching(WORDS))
    assert all(step.chunks[0].tokens == [~0] for step in driver.steps[1:])
    assert all(step.logits_requests[0].masked for step in driver.steps)


def test_a_step_whose_masks_never_come_fails_and_holds_up_no_other(backend):
    masked = Step([Chunk([5], 0, [0])], [LogitsRequest(0, Sampling(), masked=True)])
    forgotten, short = backend.launch(masked), backend.launch(masked)
    short.allow([b"\x01"])
    sound = backend.launch(masked)
    sound.allow([(1 << 77).to_bytes(MODEL_SIZE // 8, "little")])
    assert sound.wait().tokens == [Token(77)]
    with pytest.raises(ValueError, match="lacks a mask"):
        forgotten.wait()
    with pytest.raises(ValueError, match="does not fit"):
        short.wait()


@pytest.fixture
def engine(tiny_dense, tokenizer):
    info = ServiceInfo(numerics_id="", vocab_size=MODEL_SIZE, max_context=1000, summary="")
    with open_backend(tiny_dense) as backend:
        vocabulary = GrammarVocabulary(tokenizer.to_str, END)
        with closing(Engine(backend, Store(), info, 10, vocabulary)) as engine:
            yield engine


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (following("start: missing"), 'unknown name: "missing"$'),
        (following("start: <|absent|>"), "unknown special token"),
        (following("start: start"), "nothing can match it"),
        (following(""), "Empty grammar"),
        (following(LLMatcher.grammar_from_json_schema({"uniqueItems": True})), "uniqueItems"),
        (matching("a+", output=[9]), "output does not follow the grammar"),
    ],
)
def test_a_bad_grammar_is_refused_in_place_of_accepted(engine, bad, message):
    async def first_event():
        return await anext(engine.generate(bad))

    with pytest.raises(RequestError, match=message):
        asyncio.run(first_event())


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start: "aaa" <|im_end|> "b"', "only go on with a stop token"),
        ('start: "aaa" /[bc]/ loop\nloop: loop', "nothing can match it"),
    ],
)
def test_a_grammar_that_fails_half_way_ends_only_its_own_request(engine, serve, grammar, message):
    good = matching(WORDS)

    async def both():
        runs = collect(engine, good), collect(engine, following(grammar))
        return await asyncio.gather(*runs, return_exceptions=True)

    events, error = asyncio.run(both())
    assert [event for event in events if isinstance(event, Token)] == serve(good).tokens
    assert isinstance(error, RequestError)
    assert message in str(error)


def test_the_tokenizer_is_read_late_and_a_grammar_compiled_once_a_scope(tokenizer):
    read = []
    vocabulary = GrammarVocabulary(lambda: read.append(1) or tokenizer.to_str())
    with patient_grammars(vocabulary, MODEL_SIZE) as grammars:
        assert not read
        for tenant in ("ann", "ann", "bob", "ann"):
            asyncio.run(grammars.check(matching("a+", scope=Scope(tenant))))
        assert (len(read), grammars.pool.compilations) == (1, 2)


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 12},
        "age": {"type": "integer", "minimum": 3, "maximum": 117},
        "tags": {"type": "array", "items": {"enum": ["é", "b", None, 1.5]}, "maxItems": 2},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}[0-9]$"}, {"type": "boolean"}]},
    },
    "required": ["name", "age", "tags", "code"],
    "additionalProperties": False,
}


@pytest.mark.slow
def test_200_samples_of_a_real_model_all_fit_their_schema():
    options, no_store = EngineOptions(memory=1 << 30), StoreOptions(locations=())
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_pattern": " ?"})
    with open_pipeline(SMOLLM2_135M, options, store_options=no_store) as pipeline:
        tokenizer, service = pipeline.processor.tokenizer, pipeline.service
        prompt = tokenizer.encode("A person, as JSON:")
        plain = {"logprobs": None, "keep_logits": False}
        requests = [following(grammar, seed, prompt, **plain) for seed in range(200)]

        async def sample(requests):
            replies = await asyncio.gather(*(collect(service, each) for each in requests))
            assert all(events[-1] == Finished("stop") for events in replies)
            return [
                [token.id for token in events if isinstance(token, Token)] for events in replies
            ]

        replies = asyncio.run(sample(requests))
        # Unlike the tiny one, this vocabulary has many ways to spell a text.
        resumed = [replace(requests[i], output=replies[i][:i]) for i in range(20)]
        assert asyncio.run(sample(resumed)) == [replies[i][i:] for i in range(20)]
    texts = {tokenizer.decode(ids[:-1]) for ids in replies}
    assert len(texts) > 190
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_tokens_that_the_model_lacks_are_never_allowed(tokenizer):
    with patient_grammars(GrammarVocabulary(tokenizer.to_str, END), 13) as grammars:
        assert constraint_for(grammars, following("start: <[*]>")).masks(0) == [b"\xff\x1f"]


@pytest.mark.parametrize("temperature", [0, 1e-6, 100])
def test_a_banned_token_comes_only_where_the_grammar_allows_no_other(serve, tokenizer, temperature):
    banned = {id_: BANNED for piece, id_ in tokenizer.get_vocab().items() if "a" in piece}
    sampling = Sampling(temperature=temperature, logit_bias=banned)
    reply = serve(matching("[ab]{20}a", sampling=sampling))
    assert tokenizer.decode([token.id for token in reply.tokens]) == "b" * 20 + "a"
