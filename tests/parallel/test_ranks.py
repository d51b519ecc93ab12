"""Ranks at rest, at odds and in trouble."""

import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rorqual.backends.cpu.shard import CpuShard
from rorqual.backends.expert_parallel.balancer import ExpertBalancer
from rorqual.backends.expert_parallel.placement import ExpertLayout, Placement, imbalance
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.step import Chunk, Step
from rorqual.core.errors import EngineError, StartupError
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.engine import Engine
from tests.checkpoints import write_tiny
from tests.driving import random_tokens, request_for
from tests.parallel.ranks import (
    OPTIONS,
    meeting,
    network,
    on_every_rank,
    open_ranks,
    requests,
    serve,
    serve_until,
    served_alone,
)
from tests.waiting import eventually

both_links = pytest.mark.parametrize("link", ["memory", "gloo"])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def on_its_thread(engine, work):
    """The engine takes no step until `work(engine)` returns. This returns once that has begun."""
    begun = threading.Event()
    engine._inbox.put(lambda: (begun.set(), work(engine)))
    assert begun.wait(60)


@both_links
@pytest.mark.slow
def test_an_idle_rank_serves_its_experts_and_an_idle_group_sleeps(tiny_moe, link):
    with open_ranks(tiny_moe, 3, link, draft="off") as (first, second, _):
        before = second.stats()
        assert serve([first], requests(2)) == served_alone(tiny_moe, requests(2))
        eventually(lambda: second.member.lockstep.rounds == first.member.lockstep.rounds)
        after = second.stats()
        assert after.computed_tokens == 0
        assert after.experts.idle_steps - before.experts.idle_steps >= first.stats().steps
        assert after.experts.held_bytes * 8 == after.experts.total_bytes * 3

        rounds, began = first.member.lockstep.rounds, time.process_time()
        time.sleep(1)
        assert time.process_time() - began < 0.2  # A thread that spun would take a second.
        assert first.member.lockstep.rounds == rounds


@pytest.mark.slow
def test_busy_ranks_share_their_rounds(tiny_moe):
    """Drafts make a rank plan only when its last step has ended, which is when it could be late."""
    biased = [Sampling(seed=seed, logit_bias={7: 12, 8: 10}) for seed in range(2)]
    both = threading.Barrier(2)

    def start_together(engine):
        eventually(lambda: engine._listeners)
        both.wait(60)

    with open_ranks(tiny_moe, 2) as engines:
        before = engines[0].member.lockstep.rounds
        for engine in engines:  # Or the first might be half done before the second is asked.
            on_its_thread(engine, start_together)
        serve(engines, [request_for([5, 6], 900, each, keep_logits=False) for each in biased])
        steps = [engine.stats().steps for engine in engines]
        assert engines[0].member.lockstep.rounds - before < max(steps) + min(steps) / 2


@pytest.mark.slow
def test_a_hot_expert_is_split_among_its_copies(tmp_path):
    model = write_tiny(tmp_path, "qwen3_moe", num_experts_per_tok=1, num_hidden_layers=1)
    same = request_for([7], 300, Sampling(logit_bias={7: 100}))  # All tokens choose alike.

    def imbalance_in_serving(engines):
        """Exactly, whereas the metric joins counts that the ranks take at different moments."""
        before = np.array([engine.member.shard.counts()[1] for engine in engines])
        serve(engines[:1], [same])
        after = np.array([engine.member.shard.counts()[1] for engine in engines])
        return imbalance((after - before)[:, 0].tolist())

    with open_ranks(model, 2, redundant_experts=8, rebalance_steps=0, draft="off") as engines:
        # The first placement gives no expert to both ranks, since two copies may share one.
        assert imbalance_in_serving(engines) == 2
        serve_until(lambda: engines[0].stats().experts.imbalance == 2, engines[:1], [same])
        assert engines[0].stats().experts.rebalances == 0
    with open_ranks(model, 2, redundant_experts=1, rebalance_steps=100, draft="off") as engines:
        eventually(lambda: imbalance_in_serving(engines) < 1.5)
        assert imbalance_in_serving(engines) < 1.5  # A move alone would share it out only once.
        assert engines[0].stats().experts.rebalances
        serve_until(lambda: engines[0].stats().experts.imbalance < 1.5, engines[:1], [same])


def test_a_balancer_that_starts_late_misses_no_load(tiny_moe, monkeypatch):
    run, served = ExpertBalancer.run, threading.Event()
    monkeypatch.setattr(
        ExpertBalancer, "run", lambda *arguments: served.wait(60) and run(*arguments)
    )
    with open_ranks(tiny_moe, 2, redundant_experts=2, rebalance_steps=20, draft="off") as engines:
        serve(engines, requests(2))
        served.set()
        eventually(lambda: engines[0].stats().experts.rebalances)


def test_copies_fill_the_gaps_that_other_experts_leave(tiny_moe, monkeypatch):
    placement = Placement((0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 6, 7), ranks=2)
    monkeypatch.setattr(ExpertLayout, "first_placement", lambda _: placement)
    with open_ranks(tiny_moe, 2, redundant_experts=4, rebalance_steps=0) as engines:
        serve(engines[:1], [request_for(random_tokens(900), 0, score_prompt=True)])
        chosen, served = zip(*(engine.member.shard.counts() for engine in engines), strict=True)
    for layer, loads in enumerate(np.sum(chosen, axis=0).tolist()):
        in_turn = imbalance(placement.rank_loads(loads))
        assert imbalance([each[layer] for each in served]) < 1.005 < in_turn


@both_links
def test_a_rank_that_leaves_fails_the_others_requests(tiny_moe, link):
    def launch_and_break(step):
        if engines[0].stats().steps == 3:
            engines[2].member.communicator.sever()
        return launch(step)

    with open_ranks(tiny_moe, 3, link) as engines:
        causes, backend = [], engines[0]._loop._backend
        launch, backend.launch = backend.launch, launch_and_break
        engines[1].member.broken.add_done_callback(lambda cause: causes.append(cause.result()))
        with pytest.raises(EngineError, match="the group of ranks has broken"):
            serve(engines[:1], [request_for([1, 2, 3], 1000)])
        eventually(lambda: causes)
        with pytest.raises(EngineError, match="the group of ranks has broken"):
            serve(engines[1:2], requests(1))


@both_links
@pytest.mark.slow
def test_a_rank_that_hangs_is_not_waited_for(tiny_moe, link):
    with open_ranks(tiny_moe, 2, link, timeout=3) as (first, second):
        serve([second], requests(1))
        on_its_thread(second, lambda engine: engine.member.broken.result(60))
        second.member.lockstep.expect_steps(True)
        with pytest.raises(EngineError, match="the group of ranks has broken"):
            serve([first], requests(1))
        eventually(second.member.broken.done)


def test_a_step_that_is_refused_leaves_the_group_whole(tiny_moe):
    with open_ranks(tiny_moe, 2) as engines:
        with pytest.raises(ValueError, match="a token id is out of range"):
            engines[0]._loop._backend.launch(Step([Chunk([10**6], 0, [0])]))
        assert serve(engines, requests(2)) == served_alone(tiny_moe, requests(2))


def test_experts_that_cannot_be_loaded_break_the_group(tiny_moe, monkeypatch):
    prepare, opened = CpuShard.prepare, threading.Event()

    def fail_to_move(*arguments):
        if threading.current_thread().name == "rorqual-balancer" and opened.wait(60):
            raise MemoryError("no room for an expert")
        prepare(*arguments)

    # Before the ranks open, or a rebalance at their start could leave nothing to move.
    monkeypatch.setattr(CpuShard, "prepare", fail_to_move)
    with open_ranks(tiny_moe, 2, redundant_experts=2, rebalance_steps=10) as engines:
        opened.set()
        with pytest.raises(EngineError, match="has broken"):
            serve_until(lambda: False, engines, requests(2, tokens=800))
        assert "no room for an expert" in [each.member.broken.result(30) for each in engines]


@linux_only
@pytest.mark.slow
def test_a_rank_lets_go_of_the_other_experts(tmp_path, rorqual_cache):
    def mapped():
        blocks = Path("/proc/self/smaps").read_text().split(f"{rorqual_cache}/weights/")[1:]
        return sum(1024 * int(block.split("Rss:")[1].split()[0]) for block in blocks)

    model = write_tiny(tmp_path, "granitemoe", intermediate_size=4096, num_local_experts=16)
    before = mapped()
    with open_ranks(model, 2) as engines:
        serve(engines, requests(2))
        stats = engines[0].stats().experts
        assert stats.held_bytes == stats.total_bytes / 2
        assert mapped() - before < stats.total_bytes / 2  # Of both ranks, in huge pages.


def refusals(model, each_ranks_options):
    def open_rank(index):
        rank = Rank(index=index, world_size=width, init_method=place)
        options = EngineOptions(**OPTIONS | each_ranks_options[index])
        with closing(Engine.open_rank(rank, network(model), options)):
            pass

    with meeting("memory") as place:
        outcomes = on_every_rank(width := len(each_ranks_options), open_rank)
    assert all(isinstance(each, StartupError | EngineError) for each in outcomes)
    return " | ".join(str(each) for each in outcomes if isinstance(each, StartupError))


def test_refusals_at_start(tiny_dense, tiny_moe, monkeypatch):
    assert "expert-parallel is 2, but this model is dense" in refusals(tiny_dense, [{}] * 2)
    assert "is 9, but a layer has only 8 experts" in refusals(tiny_moe, [{}] * 9)
    assert "but rank 1 has numerics id" in refusals(tiny_moe, [{}, {"weights": "q4"}])
    assert "2 redundant experts" in refusals(tiny_moe, [{}, {"redundant_experts": 2}])
    assert "max_context is 1000" in refusals(
        tiny_moe, [{"max_context": 1000, "memory": 1 << 18}] * 2
    )
    monkeypatch.setattr("rorqual.util.host.available_memory", lambda: 600 << 20)
    assert "too little memory" in refusals(tiny_moe, [{}] * 2)


@both_links
@pytest.mark.parametrize("index", [0, 1])
def test_a_rank_that_nobody_meets(tiny_moe, link, index):
    with meeting(link) as place:
        rank = Rank(index=index, world_size=2, init_method=place, timeout=0.3)
        with pytest.raises(
            StartupError, match=f"^rank {index} could not meet its group at [^\n]*$"
        ):
            Engine.open_rank(rank, network(tiny_moe), EngineOptions(**OPTIONS))


@linux_only
def test_collectives_listen_on_loopback_only(tiny_moe):
    def listening():
        own = {link.readlink().name for link in Path("/proc/self/fd").iterdir() if link.exists()}
        rows = [
            line.split()
            for n in ("tcp", "tcp6")
            for line in Path("/proc/net", n).read_text().splitlines()
        ]
        return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}

    before = listening()
    with open_ranks(tiny_moe, 2, "gloo"):
        assert {each.split(":")[0] for each in listening() - before} == {"0100007F"}
