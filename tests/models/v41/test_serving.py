"""The promises, in each mode of replay, with the real window of 128 tokens."""

import logging
from dataclasses import replace
from itertools import pairwise

import pytest

from rorqual import LLM
from rorqual.backends.cpu import CpuBackend
from rorqual.backends.cpu._native import available_isas
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.engine import Engine
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.train.run import Target
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.models.v41.tiny import write_v41
from tests.store.serving import Host

WINDOW = 128
REQUEST = request_for(random_tokens(411), 30, Sampling(seed=3))
EAGER = drafting(verify_up_to(6))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41"), sliding_window=WINDOW)


def open_v41(folder, replay, drafts=False, **options):
    model = load_model(Checkpoint.open(str(folder)))
    options = EngineOptions(**{"threads": 2, "memory": 1 << 27, "replay": replay} | options)
    return CpuBackend(model, options, model.drafter if drafts else None)


@pytest.fixture(scope="module", params=["off", "decoder"])
def replay(request):
    return request.param


@pytest.fixture(scope="module")
def backend(folder, replay):
    return open_v41(folder, replay)


@pytest.fixture(scope="module")
def cold(backend):
    return alone(backend, REQUEST)


def test_in_chunks_and_in_a_crowd_on_other_threads(folder, replay, cold):
    driver = Driver(open_v41(folder, replay, threads=5), step_tokens=37, step_logits=8)
    *_, reply = driver.run(
        *(request_for(random_tokens(9 * i, i), 50) for i in range(1, 5)), REQUEST
    )
    assert max(len(step.chunks) for step in driver.steps) == 5
    assert reply.tokens == cold.tokens


@pytest.mark.parametrize("isa", available_isas()[1:])
def test_every_instruction_set_gives_the_same_bits(folder, isa):
    request = request_for(random_tokens(30), 2)
    best = alone(open_v41(folder, "off"), request)
    assert alone(open_v41(folder, "off", isa=isa), request).tokens == best.tokens


@pytest.mark.slow
@pytest.mark.parametrize("turn", [1, 127, 129])
def test_a_follow_up_computes_little_again(backend, cold, replay, turn, tmp_path):
    known = [*REQUEST.prompt, *cold.ids[:-1]]
    follow_up = request_for([*known, *random_tokens(turn, 1)], 3)
    expected, host = alone(backend, follow_up).tokens, Host(backend, None, tmp_path)
    with host.start() as run:
        run.driver.run(REQUEST)
        [hit] = run.driver.run(replace(follow_up, retention=0))
    with host.start() as run:
        [loaded] = run.driver.run(follow_up)
    assert hit.tokens == loaded.tokens == expected
    if replay == "off" or turn > WINDOW:
        assert (hit.cached, loaded.cached) == (len(known), len(known) // 32 * 32)
    for reply in (hit, loaded):
        assert reply.cached > len(known) + min(turn - WINDOW, 0) - 32


@pytest.mark.parametrize("done", [1, 2, 17])
def test_submitted_again_with_its_output(backend, cold, done):
    driver = Driver(backend)
    driver.run(replace(REQUEST, max_tokens=done))
    [reply] = driver.run(replace(REQUEST, output=cold.ids[:done]))
    assert reply.tokens == cold.tokens[done:]
    assert reply.cached > len(REQUEST.prompt) - WINDOW - 32


@pytest.mark.slow
def test_a_branch_in_mid_prompt_is_rebuilt_exactly(folder, replay):
    backend, prompt = open_v41(folder, replay), random_tokens(2000)
    driver, branch = Driver(backend), request_for([*prompt[:1501], 1, 2], 3)
    driver.run(request_for(prompt, 1))
    [reply] = driver.run(branch)
    assert 0 < reply.cached < 1501 - 3 * WINDOW
    assert reply.tokens == alone(backend, branch).tokens


def test_preemption_changes_no_bit(backend, cold):
    driver = Driver(backend, pages=16)
    driver.add(request_for(random_tokens(60, seed=1), 60))
    [reply] = driver.run(REQUEST)
    assert driver.scheduler.preemptions > 0
    assert reply.tokens == cold.tokens


def test_rejected_drafts_leave_nothing_in_a_pair(backend, cold):
    driver = Driver(Adversary(backend, cold), speculation=EAGER)
    [reply] = driver.run(REQUEST)
    assert reply.tokens == cold.tokens
    chunks = [step.chunks[0] for step in driver.steps]
    undone = [b.start for a, b in pairwise(chunks) if b.start < a.start + len(a.tokens)]
    assert {start % 2 for start in undone} == {0, 1}


@pytest.mark.slow
def test_its_own_drafter_changes_no_bit_and_drafts_alike_after_a_restart(
    folder, replay, backend, cold, tmp_path
):
    drafts = []
    for _ in range(2):
        with_drafter = open_v41(folder, replay, drafts=True)
        assert with_drafter.numerics_id == backend.numerics_id
        with Host(with_drafter, None, tmp_path).start(speculation=EAGER) as run:
            [reply] = run.driver.run(REQUEST)
            assert run.driver.drafts("drafter").verified > 50
            drafts.append([c.tokens for s in run.driver.steps for c in s.chunks if c.start > 410])
        assert reply.tokens == cold.tokens
    assert reply.cached > 250
    assert drafts[0] == drafts[1]


@pytest.mark.slow
def test_replay_is_exact_for_a_short_prompt_and_off_for_one_that_is_scored(folder):
    off, decoder = (open_v41(folder, replay) for replay in ("off", "decoder"))
    for request, same in (
        (request_for(REQUEST.prompt[:WINDOW], 5), True),
        (request_for(REQUEST.prompt[: WINDOW + 1], 5), False),
        (replace(REQUEST, score_prompt=True), True),
    ):
        assert (alone(off, request).tokens == alone(decoder, request).tokens) == same


def test_approximate_replay_says_so_and_keeps_to_itself(folder, tmp_path, caplog):
    backends = {replay: open_v41(folder, replay) for replay in ("off", "decoder", "both")}
    assert [each.levelno for each in caplog.records if "approximate" in each.message] == [
        logging.WARNING
    ]
    assert len({each.numerics_id for each in backends.values()}) == 3
    follow_up, hits, records = request_for([*REQUEST.prompt, 1, 2], 3), [], []
    for replay in ("both", "both", "decoder"):
        host = Host(backends[replay], None, tmp_path)
        with host.start() as run:
            hits += run.driver.run(follow_up)
        records.append(len(host.records()))
    assert [reply.cached for reply in hits] == [0, 384 - WINDOW, 0]
    assert records[0] == records[1] == 1 < records[2] - 1  # It stores no snapshots.
    assert hits[0].tokens == hits[2].tokens != hits[1].tokens


def test_by_default_it_replays_the_decoder_and_drafts_and_reports_no_miss(folder):
    with LLM(folder, store="none", memory="128M") as llm:
        assert "decoder replay" in (summary := llm._pipeline.service.info.summary)
        assert "DSpark" in summary
        messages = [{"role": "user", "content": "krill " * 80}]
        first = llm.chat(messages, max_tokens=4)
        second = llm.chat(messages, max_tokens=4)
    assert first.prompt_tokens - WINDOW - 32 < second.cached_tokens <= first.prompt_tokens - WINDOW
    assert second.miss is None


def test_it_takes_no_other_drafter_and_none_is_trained_for_it(folder):
    model = load_model(Checkpoint.open(str(folder)))
    for attempt in (
        lambda: Target.of(model),
        lambda: Engine.open(model, EngineOptions(), drafter=object()),
    ):
        with pytest.raises(StartupError, match="only the drafter in its own checkpoint"):
            attempt()


def test_other_models_refuse_replay(tiny_dense):
    with pytest.raises(StartupError, match="replay is both, but this model was not trained for it"):
        LLM(tiny_dense, replay="both", store="none")
