"""However a request is served, its logits equal those of one cold run alone, bit for bit."""

from dataclasses import replace

import pytest

from rorqual.backends.cpu._native import available_isas
from rorqual.core.request import Sampling
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M
from tests.driving import Driver, alone, open_backend, random_tokens, request_for

PENALISED = Sampling(
    seed=3, top_p=0.95, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.7
)


class Case:
    def __init__(self, model, formats, length, backend):
        self.model, self.formats, self.backend = model, formats, backend
        self.request = request_for(random_tokens(length), 12, PENALISED)
        self.cold = alone(backend, self.request)

    def reopened(self, **options):
        return open_backend(self.model, **self.formats, **options)


# Replies start just before a boundary of attention's 256-key spans, or of a page, and cross it.
@pytest.fixture(
    scope="module",
    params=[
        ("tiny_dense", "q8", 763),
        ("tiny_dense", "stored", 763),
        ("tiny_dense", "q4+q8", 763),
        ("tiny_moe", "q8", 763),
        ("tiny_moe", "stored", 763),
        ("tiny_moe", "q4+q8", 763),
        pytest.param((SMOLLM2_135M, "q8", 251), marks=pytest.mark.slow),
        pytest.param((GRANITE_MOE, "q8", 59), marks=pytest.mark.slow),
    ],
    ids=lambda param: f"{param[0].split('/')[-1]}-{param[1]}",
)
def case(request):
    name, weights, length = request.param
    model = name if "/" in name else request.getfixturevalue(name)
    formats = dict(zip(("weights", "kv"), weights.split("+"), strict=False))
    with open_backend(model, threads=2, **formats) as backend:
        yield Case(model, formats, length, backend)


def test_the_cold_reply_has_substance(case):
    assert len({token.logits for token in case.cold.tokens}) == 12
    assert case.cold.cached == 0


def test_in_a_crowd(case):
    driver = Driver(case.backend)
    for i, length in enumerate([1, 5, 33, 18]):
        driver.add(request_for(random_tokens(length, seed=i + 1), 6 + 4 * i))
    driver.step(2)
    reply = driver.add(case.request)
    driver.step(4)
    driver.run(request_for(random_tokens(40, seed=9), 5))
    assert max(len(step.chunks) for step in driver.steps) >= 5
    assert reply.tokens == case.cold.tokens


@pytest.mark.parametrize("chunk", [7, 33, 100])
def test_any_chunking(case, chunk):
    driver = Driver(case.backend, step_tokens=chunk, step_logits=1)
    [reply] = driver.run(case.request)
    assert len(driver.steps[0].chunks[0].tokens) == min(chunk, len(case.request.prompt))
    assert reply.tokens == case.cold.tokens


@pytest.mark.parametrize("threads", [1, 3, 7, 64])
def test_any_thread_count(case, threads):
    with case.reopened(threads=threads) as backend:
        assert backend.numerics_id == case.backend.numerics_id
        assert alone(backend, case.request).tokens == case.cold.tokens


def test_cached(case):
    driver, prompt = Driver(case.backend), case.request.prompt
    driver.run(request_for([*prompt[:45], 299, 298, 297], 2))
    [partly] = driver.run(case.request)
    [wholly] = driver.run(case.request)
    [resumed] = driver.run(replace(case.request, output=case.cold.ids[:8]))
    assert (partly.cached, wholly.cached, resumed.cached) == (45, len(prompt) - 1, len(prompt))
    assert partly.tokens == wholly.tokens == case.cold.tokens
    assert resumed.tokens == case.cold.tokens[8:]


def test_beside_streams_that_share_its_prefix(case):
    """Attention reads shared pages once for all. The streams part at different places."""
    driver, prompt = Driver(case.backend), case.request.prompt
    driver.run(request_for(prompt, 1))
    cuts = [len(prompt) - 1] * 17 + [len(prompt) * 7 // 10, len(prompt) * 4 // 10]
    others = [request_for([*prompt[:cut], i, i, i], 14) for i, cut in enumerate(cuts)]
    first, reply, *_, last = driver.run(others[0], case.request, *others[1:])
    assert (
        max(sum(c.pages[0] == s.chunks[0].pages[0] for c in s.chunks) for s in driver.steps) >= 18
    )
    assert reply.tokens == case.cold.tokens
    if not isinstance(case.model, str):
        assert first.tokens == alone(case.backend, others[0]).tokens
        assert last.tokens == alone(case.backend, others[-1]).tokens


def test_preempted(case):
    # The pool holds the request, but not beside the older one as both grow.
    driver = Driver(case.backend, pages=len(case.request.prompt) // 32 + 3)
    older = driver.add(request_for(random_tokens(29, seed=1), 40))
    [reply] = driver.run(case.request)
    assert driver.scheduler.preemptions > 0
    assert driver.computed > len(case.request.prompt) + 11 + 29 + 39, "nothing was recomputed"
    assert (reply.tokens, len(older.tokens)) == (case.cold.tokens, 40)


def test_prefill_against_decode(case):
    whole = request_for([*case.request.prompt, *case.cold.ids], 0, score_prompt=True)
    assert list(alone(case.backend, whole).scores[-12:]) == case.cold.tokens


@pytest.mark.slow
@pytest.mark.parametrize("isa", available_isas()[1:])
def test_every_instruction_set(case, isa):
    # The portable kernels need about a second for each token of a real model.
    slow = isa == "portable" and isinstance(case.model, str)
    request = request_for(random_tokens(5), 2) if slow else case.request
    with case.reopened(isa=isa) as backend:
        assert f"{isa} kernels" in backend.summary
        assert backend.numerics_id == case.backend.numerics_id
        assert alone(backend, request).tokens == alone(case.backend, request).tokens
