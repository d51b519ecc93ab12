"""A budget closes reasoning at the same token, however the reply is served."""

from dataclasses import replace

import pytest
from llguidance import LLMatcher

from rorqual import LLM
from rorqual.core.errors import StartupError
from rorqual.core.request import Sampling
from rorqual.engine.reasoning import ReasoningTracker
from rorqual.loading import ModelFrontend
from tests.driving import (
    CLOSING,
    Adversary,
    Driver,
    alone,
    budget_of,
    drafting,
    open_backend,
    patient_grammars,
    random_tokens,
    request_for,
    verify_up_to,
)

PENALISED = Sampling(seed=3, frequency_penalty=0.5, logit_bias={CLOSING[-1]: -100})


@pytest.fixture(scope="module")
def vocabulary(tiny_dense):
    return ModelFrontend.open(str(tiny_dense)).vocabulary


@pytest.fixture(scope="module")
def backend(tiny_dense):
    with open_backend(tiny_dense, threads=1) as opened:
        yield opened


def budgeted(tokens=20, seed=3, **fields):
    sampling = replace(PENALISED, seed=seed)
    return request_for(
        random_tokens(30, seed), 40, sampling, reasoning_budget=budget_of(tokens), **fields
    )


def masked_steps(driver):
    return sum(any(each.masked for each in step.logits_requests) for step in driver.steps)


def test_the_closing_is_forced_and_only_steps_near_it_wait_for_a_mask(backend, vocabulary):
    free = alone(backend, replace(budgeted(), reasoning_budget=None))
    driver = Driver(backend, pieces=vocabulary.pieces)
    [reply] = driver.run(budgeted())
    end = reply.ids.index(CLOSING[-1]) + 1
    start = end - len(CLOSING)
    assert 17 <= end <= 20
    assert reply.ids[start:end] == CLOSING
    assert reply.tokens[:start] == free.tokens[:start]
    assert reply.tokens[start].logits == free.tokens[start].logits
    assert len(reply.ids) == 40
    assert 0 < masked_steps(driver) <= len(CLOSING) + 4


def test_a_reply_that_stays_under_its_budget_waits_for_no_mask(backend, vocabulary):
    driver = Driver(backend, pieces=vocabulary.pieces)
    unspent, closed = budgeted(1000), budgeted(20, output=[70, CLOSING[-1]])
    for request, reply in zip((unspent, closed), driver.run(unspent, closed), strict=True):
        assert reply.tokens == alone(backend, replace(request, reasoning_budget=None)).tokens
    assert masked_steps(driver) == 0


def test_a_reply_carries_on_unchanged_from_any_token(backend, vocabulary):
    cold = alone(backend, budgeted(), pieces=vocabulary.pieces)
    for done in range(10, 24):
        resumed = alone(backend, budgeted(output=cold.ids[:done]), pieces=vocabulary.pieces)
        assert resumed.tokens == cold.tokens[done:]


@pytest.mark.parametrize("constrained", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["drafts", "preemption"])
def test_drafts_and_preemption_change_no_bit(backend, vocabulary, way, constrained):
    lark = f"start: /[a-z]*/ {' '.join(f'<[{token}]>' for token in CLOSING)} /[0-9]{{60}}/"
    grammar = LLMatcher.grammar_from_lark(lark.replace("*", "{9,}")) if constrained else None
    requests = [budgeted(14 + 3 * seed, seed, grammar=grammar) for seed in range(6)]
    with patient_grammars(vocabulary, 320) as grammars:
        shared = {"grammars": grammars, "pieces": vocabulary.pieces}
        cold = [alone(backend, request, **shared) for request in requests]
        if way == "drafts":
            eager = drafting(verify_up_to(9))
            driver = Driver(Adversary(backend, *cold), speculation=eager, **shared)
        else:
            driver = Driver(backend, pages=200 // backend.limits.page_tokens + 2, **shared)
        replies = driver.run(*requests)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in cold]
    assert all(CLOSING[-1] in reply.ids for reply in cold)
    if way == "drafts":
        assert driver.drafts("drafter").accepted > 40
    else:
        assert driver.scheduler.preemptions > 0


def allowed(tracker, mask=b""):
    [narrowed] = tracker.narrow([mask], [])
    return [token for token in range(8 * len(narrowed)) if narrowed[token // 8] >> token % 8 & 1]


def test_a_character_that_never_ends_delays_the_closing_only_for_a_while():
    tracker, waited = ReasoningTracker(budget_of(8), {9: b"\xf0"}, 320), 0
    while not allowed(tracker):
        tracker.take(9)
        assert (waited := waited + 1) < 30
    assert waited > 8


def test_a_grammar_that_allows_no_closing_has_the_last_word():
    tracker = ReasoningTracker(budget_of(0), {}, 320)
    assert allowed(tracker) == CLOSING[:1]
    assert allowed(tracker, b"\x06".ljust(40, b"\0")) == [1, 2]


@pytest.mark.slow
def test_the_python_api_takes_a_default_budget_and_a_call_s_own(tiny_dense, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1] }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|><think>{% endif %}"
    )
    settings = {"max_tokens": 60, "logit_bias": {70: 100}}  # That is the letter d.
    with LLM(tiny_dense, memory="16M", chat_template=template, reasoning_budget=20) as llm:
        default = llm.chat("Well?", **settings)
        own = llm.chat("Well?", reasoning_budget=30, **settings)
        off = llm.chat("Well?", enable_thinking=False, **settings)
    closing = len("\n</think>")
    assert (default.reasoning, default.text) == ("d" * (20 - closing), "d" * 40)
    assert (own.reasoning, own.text) == ("d" * (30 - closing), "d" * 30)
    assert (off.reasoning, off.text) == ("", "d" * 60)
    with pytest.raises(StartupError, match="reasoning-budget"):
        LLM(tiny_dense, reasoning_budget=-2)
