"""Pipelines of real processes: their faults, their store and their commands."""

import json
import os
import signal
from functools import partial

import pytest

from rorqual import LLM
from rorqual.core.errors import StartupError
from rorqual.core.options import StoreOptions
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.rpc.protocol import Heartbeat
from tests.checkpoints import write_tiny
from tests.driving import random_tokens
from tests.parallel.ranks import requests, serve, served_alone
from tests.parallel.test_commands import running
from tests.parallel.test_group import afresh, fresh_stats, open_group, serve_and_strike

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "count", "fault"),
    [("llama", 2, signal.SIGSTOP), ("granitemoehybrid", 3, signal.SIGKILL)],
    ids=["hangs", "dies"],
)
def test_replies_keep_their_bits_when_a_stage_is_lost(tmp_path, family, count, fault):
    """A stage that hangs is killed too, by the supervisor."""
    model, asked = write_tiny(tmp_path / "model", family), requests(3)
    cold, store = served_alone(model, asked), StoreOptions(locations=(str(tmp_path / "store"),))
    timing = {"heartbeat": Heartbeat(0.1, 20), "policy": RestartPolicy(answer_seconds=1)}
    hangs = fault == signal.SIGSTOP
    with open_group(model, 1, store, timing if hangs else None, pipeline_parallel=count) as group:
        assert group.info.summary.startswith(f"{count} stages (")
        assert serve([group], asked) == cold
        before, again = group.pids, afresh(asked, "struck")
        strike = partial(os.kill, before[1], fault)
        if hangs:
            strike()
            assert serve([group], again) == cold
        else:
            assert serve_and_strike(group, again, strike, after=5) == cold
        stats = fresh_stats(group)
        assert stats.experts.ranks == len(set(group.pids) - set(before)) == count
        assert stats.experts.restarts >= 1


def test_a_pipeline_and_one_process_hit_each_other_s_store(tiny_dense, tmp_path):
    def reply(stages, tokens):
        with LLM(tiny_dense, pipeline_parallel=stages, store=tmp_path, memory="32M") as llm:
            return llm.generate(random_tokens(tokens), max_tokens=4, temperature=0, logprobs=1)

    first, second, third = reply(1, 200), reply(2, 400), reply(1, 400)
    assert (first.cached_tokens, second.cached_tokens) == (0, 192)  # Whole pages.
    assert third.cached_tokens >= 384
    assert third.logprobs == second.logprobs


def test_a_pipeline_is_one_worker_of_a_fleet(tiny_dense):
    asked = {"prompt": random_tokens(50), "max_tokens": 8, "temperature": 0, "logprobs": 0}
    with LLM(tiny_dense, store="none") as llm:
        cold = llm.generate(**asked).logprobs
    with running("fleet", tiny_dense, "--all", "1", "--pipeline-parallel", "2") as server:
        [choice] = json.load(server.open("/v1/completions", **asked))["choices"]
        assert choice["logprobs"]["token_logprobs"] == cold
        assert len(server.workers()["all"]["rank_pids"]) == 2


def test_more_stages_than_layers_are_refused_before_any_starts(tiny_dense):
    with pytest.raises(StartupError, match=r"^pipeline-parallel is 9, .* at most 2 stages$"):
        LLM(tiny_dense, pipeline_parallel=9, store="none")
