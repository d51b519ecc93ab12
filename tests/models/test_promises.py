"""Every family keeps the same bits through batches, hits, drafts and restarts."""

from dataclasses import replace

import pytest

from rorqual.core.request import Sampling
from tests.checkpoints import FAMILIES, write_tiny
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    open_backend,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.store.serving import Host

# The reply crosses one of attention's spans, long after the windows have begun to slide.
REQUEST = request_for(random_tokens(490), 50, Sampling(seed=3, repetition_penalty=1.2))


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def backend(folder):
    with open_backend(folder, threads=2) as backend:
        yield backend


@pytest.fixture(scope="module")
def cold(backend):
    return alone(backend, REQUEST)


def test_chunks_batches_and_threads_change_no_bit(folder, cold):
    with open_backend(folder, threads=5) as backend:
        driver = Driver(backend, step_tokens=37, step_logits=8)
        others = [request_for(random_tokens(9 * i, i), 70) for i in range(1, 5)]
        *_, reply = driver.run(*others, REQUEST)
    assert max(len(step.chunks) for step in driver.steps) == 5
    assert reply.tokens == cold.tokens


def test_prefill_gives_the_bits_of_decode(backend, cold):
    whole = request_for([*REQUEST.prompt, *cold.ids], 0, score_prompt=True)
    assert list(alone(backend, whole).scores[-50:]) == cold.tokens


def test_cache_hits_change_no_bit(backend, cold):
    driver = Driver(backend)
    driver.run(request_for([*REQUEST.prompt[:400], *random_tokens(300, 1)], 2))
    branch, again, resumed = (
        driver.run(request)[0]
        for request in (REQUEST, REQUEST, replace(REQUEST, output=cold.ids[:45]))
    )
    assert branch.tokens == again.tokens == cold.tokens
    assert resumed.tokens == cold.tokens[45:]
    if backend.limits.recurrent_blocks:  # Hits end at snapshots.
        assert (branch.cached, again.cached, resumed.cached) == (0, 448, 490)
        assert driver.run(request_for([*REQUEST.prompt[:410], 7], 1))[0].cached == 384
        return
    assert (again.cached, resumed.cached) == (489, 490)
    # Windows were not kept in mid-prompt, so they are rebuilt, but not from the start.
    assert 0 < branch.cached < 400 if backend.limits.window_pages else branch.cached == 400


def test_preemption_changes_no_bit(backend, cold):
    driver = Driver(backend, pages=18)
    driver.add(request_for(random_tokens(29, seed=1), 60))
    [reply] = driver.run(REQUEST)
    assert driver.scheduler.preemptions > 0
    assert reply.tokens == cold.tokens


def test_drafts_change_no_bit(backend, cold):
    driver = Driver(Adversary(backend, cold), speculation=drafting(verify_up_to(6)))
    [reply] = driver.run(REQUEST)
    assert reply.tokens == cold.tokens
    assert driver.drafts("drafter").verified > driver.drafts("drafter").accepted > 20


@pytest.mark.slow
def test_a_restart_changes_no_bit(folder, backend, cold, tmp_path):
    with Host(backend, None, tmp_path).start() as run:
        run.driver.run(REQUEST)
    with open_backend(folder) as restarted, Host(restarted, backend, tmp_path).start() as run:
        assert run.ask([*REQUEST.prompt, *cold.ids, 7, 7]).cached == 512
        assert run.ask([*REQUEST.prompt, 7]).cached >= (
            448 if backend.limits.recurrent_blocks else 480
        )
