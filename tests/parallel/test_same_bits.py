"""However its experts are placed, a group gives the bits of one process."""

import itertools
import math
import threading
from dataclasses import replace

import pytest

from rorqual.backends.cpu.shard import CpuShard
from rorqual.core.request import Sampling, Scope
from tests.checkpoints import write_tiny
from tests.driving import random_tokens, request_for
from tests.models.v41.tiny import write_v41
from tests.parallel.ranks import open_ranks, requests, serve, served_alone
from tests.waiting import eventually

pytestmark = pytest.mark.slow

ASKED = requests(5)


@pytest.fixture(scope="module", params=["qwen3_moe", "v41"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return write_v41(folder) if request.param == "v41" else write_tiny(folder, request.param)


@pytest.fixture(scope="module")
def cold(model):
    return served_alone(model, ASKED)


def afresh(asked, salt):
    return [replace(each, scope=Scope(salt=salt)) for each in asked]


@pytest.mark.parametrize("link", ["memory", "gloo"])
@pytest.mark.parametrize("width", [2, 4])
def test_before_during_and_after_a_rebalance(model, cold, width, link, monkeypatch):
    adopt, prepare = CpuShard.adopt, CpuShard.prepare
    allowed, adoptions = 0, []  # How many layers may move, and each rank's moves.

    def is_moving():  # The first placement is loaded by the thread that opens the rank.
        return threading.current_thread().name == "rorqual-balancer"

    def prepare_when_allowed(shard, layer, placement):
        prepare(shard, layer, placement)
        if is_moving():
            eventually(lambda: len(adoptions) // width < allowed, 300)

    def count_adoption(shard, layer):
        adopt(shard, layer)
        if is_moving():
            adoptions.append(layer)

    # Before the ranks open, since the steps that they time at start can bring on a rebalance.
    monkeypatch.setattr(CpuShard, "prepare", prepare_when_allowed)
    monkeypatch.setattr(CpuShard, "adopt", count_adoption)
    with open_ranks(model, width, link, redundant_experts=2, rebalance_steps=30) as engines:
        try:
            for stage in ("before", "while the first layer is being loaded"):
                assert serve(engines, afresh(ASKED, stage)) == cold
            assert not adoptions
            allowed = 1
            eventually(lambda: len(adoptions) == width)
            assert serve(engines, afresh(ASKED, "with one layer moved")) == cold
        finally:
            allowed = math.inf
        assert serve(engines, afresh(ASKED, "while the others move")) == cold
        eventually(lambda: engines[0].stats().experts.rebalances)
        salts = map("after {}".format, itertools.count())

        def shows_imbalance():  # It covers only the last few steps, which may happen to be even.
            assert serve(engines, afresh(ASKED, next(salts))) == cold
            return all(engine.stats().experts.imbalance > 1 for engine in engines)

        eventually(shows_imbalance)
        stats = [engine.stats().experts for engine in engines]
    assert sum(each.moved_experts for each in stats) > 0
    assert all(each.held_bytes < each.total_bytes for each in stats)


@pytest.mark.parametrize("width", [2, 4])
def test_with_drafts(model, width):
    # The bias makes a reply that repeats itself, so that drafts are both accepted and rejected.
    biased = (Sampling(seed=i, logit_bias={7: 12, 8: 9}) for i in range(4))
    asked = [request_for(random_tokens(20, s.seed), 120, s, id=str(s.seed)) for s in biased]
    with open_ranks(model, width, redundant_experts=2, rebalance_steps=20) as engines:
        assert serve(engines, asked) == served_alone(model, asked)
        drafts = [each for engine in engines for each in engine.stats().drafts]
    assert sum(each.verified for each in drafts) > sum(each.accepted for each in drafts) > 0
    has_drafter = engines[0].limits.draft_block > 0
    assert any(each.drafted for each in drafts if each.source == "drafter") == has_drafter


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("granitemoe", "q4"),
        ("granitemoe", "stored"),  # Rows travel as floats.
        ("gpt_oss-mxfp4", None),  # Its experts have biases.
        ("deepseek_v3-fp8", None),  # Its router has groups, and its first layer is dense.
    ],
)
def test_other_families_and_formats_on_several_threads(family, weights, tmp_path):
    model = write_tiny(tmp_path, family)
    asked = [*ASKED, request_for(random_tokens(700), 3, score_prompt=True)]
    options = {"weights": weights, "threads": 3, "redundant_experts": 3, "rebalance_steps": 5}
    with open_ranks(model, 3, **options) as engines:
        assert serve(engines, asked) == served_alone(model, asked, weights=weights)
        eventually(lambda: engines[0].stats().experts.rebalances)
        assert serve(engines, afresh(ASKED, "after")) == served_alone(model, ASKED, weights=weights)
