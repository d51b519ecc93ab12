"""Groups of real processes, as one service."""

import asyncio
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from llguidance import LLMatcher

from rorqual.core.errors import (
    ContextOverflowError,
    EngineError,
    OverloadedError,
    RequestError,
    StartupError,
)
from rorqual.core.events import Accepted, Finished, Prefilled, Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Sampling, Scope
from rorqual.distributed.group.service import GroupService
from rorqual.distributed.group.supervisor import RankGroup
from rorqual.distributed.launch.local import LocalRanks, LocalWorker
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.rpc.client import LostError
from rorqual.distributed.rpc.protocol import Heartbeat
from rorqual.loading import ModelFrontend, open_processor
from tests.checkpoints import GRANITE_MOE, write_tiny
from tests.driving import random_tokens, request_for
from tests.models.test_mtp import write_with_head
from tests.models.v41.tiny import write_v41
from tests.parallel.ranks import requests, serve, served_alone
from tests.waiting import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]

NO_STORE = StoreOptions(locations=())
submit = RankGroup.submit


def fresh_stats(group):
    group.refresh().result(60)
    return group.stats()


@contextmanager
def open_group(model, width, store=NO_STORE, timing=None, **options):
    options = EngineOptions(**{"expert_parallel": width, "memory": 1 << 27} | options)
    spec = ModelFrontend.open(str(model)).worker_spec(options, store)
    with closing(GroupService(spec, **timing or {})) as group:
        yield group
        pids = group.pids
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def afresh(asked, salt):
    return [replace(each, scope=Scope(salt=salt)) for each in asked]


def serve_and_strike(group, asked, strike, after):
    """`strike` is called when the first reply has so many tokens."""
    first_call = True

    async def unfinished(ranks, *arguments):
        """Ranks run ahead of their reader. If they beat the strike, their last token is lost."""
        nonlocal first_call
        left, first_call = asked[0].max_tokens if first_call else math.inf, False
        async with aclosing(submit(ranks, *arguments)) as events:
            async for event in events:
                if not (left := left - isinstance(event, Token)):
                    ranks._report_loss()
                    raise LostError
                yield event

    async def follow(request):
        events, count = [], 0
        async for event in group.generate(request):
            events.append(event)
            count += isinstance(event, Token)
            if request is asked[0] and count == after and isinstance(event, Token):
                strike()
        kinds = [type(event) for event in events]
        assert [kinds.count(kind) for kind in (Accepted, Prefilled, Finished)] == [1, 1, 1]
        return [event for event in events if isinstance(event, Token)]

    async def together():
        return await asyncio.gather(*map(follow, asked))

    with mock.patch.object(RankGroup, "submit", unfinished):
        return asyncio.run(together())


def check_the_same_bits(model, width, asked, **options):
    cold = served_alone(model, asked, memory=1 << 27)
    with open_group(model, width, **options) as group:
        # It starts unbalanced, and moves its experts in mid-stream. The last turn comes after that.
        for turn in range(20):
            before = fresh_stats(group)
            assert serve([group], afresh(asked, str(turn))) == cold
            if before.experts.rebalances and any(each.verified for each in before.drafts):
                break
        before = fresh_stats(group)
        assert before.experts.rebalances > 0
        assert before.experts.moved_experts > 0
        assert before.experts.held_bytes < before.experts.total_bytes * (1 / width + 0.2)
        assert sum(each.verified for each in before.drafts) > 0

        def kill():
            os.kill(group.pids[0], signal.SIGKILL)

        assert serve_and_strike(group, afresh(asked, "killed"), kill, after=5) == cold
        after = fresh_stats(group)
        assert (after.experts.ranks, after.experts.restarts) == (width - 1, 1)
        assert after.computed_tokens > before.computed_tokens
        assert after.kv_bytes_cached > 0  # So the replies were carried on by the new ranks.
        assert (after.running, after.waiting) == (0, 0)


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("family", ["qwen3_moe", "v41"])
def test_the_same_bits_through_a_rebalance_and_a_death(family, width, tmp_path):
    model = write_v41(tmp_path) if family == "v41" else write_tiny(tmp_path, family)
    # The bias makes replies that repeat themselves, so that there are drafts.
    biased = (Sampling(seed=i, logit_bias={7: 12, 8: 9}) for i in range(5))
    asked = [request_for(random_tokens(40, s.seed), 300, s, id=str(s.seed)) for s in biased]
    check_the_same_bits(model, width, asked, redundant_experts=2, rebalance_steps=20)


def test_recurrent_layers_have_the_same_bits_over_two_ranks(tmp_path):
    biased = (Sampling(seed=i, logit_bias={7: 12, 8: 9}) for i in range(5))
    asked = [request_for(random_tokens(70, s.seed), 300, s, id=str(s.seed)) for s in biased]
    model, *_ = write_with_head(tmp_path, "qwen3_5_moe_text")  # Its MTP head drafts too.
    check_the_same_bits(model, 2, asked, redundant_experts=2, rebalance_steps=20)


def test_granite_has_the_same_bits_through_a_rebalance_and_a_death():
    encode = open_processor(GRANITE_MOE).tokenizer.encode
    texts = ["The blue whale is a rorqual. " * 9, "def add(a, b):\n    return", "Paris is"]
    asked = [
        request_for(encode(text), 24, Sampling(temperature=0.3 * i, seed=i), id=str(i))
        for i, text in enumerate(texts)
    ]
    check_the_same_bits(GRANITE_MOE, 2, asked, redundant_experts=4, rebalance_steps=16)


@pytest.fixture(scope="module")
def group(tiny_moe):
    with open_group(tiny_moe, 2, draft="off", max_queue=40) as group:
        yield group


async def hit_of(group, request):
    events = [event async for event in group.generate(request)]
    return next(event.cached_tokens for event in events if isinstance(event, Prefilled))


def test_requests_that_share_a_prefix_compute_it_once(group, tiny_moe):
    shared = random_tokens(512, 1)
    first, later = (
        [request_for([*shared, n], 20, id=str(n)) for n in numbers]
        for numbers in (range(6), range(6, 12))
    )
    before = fresh_stats(group)
    assert serve([group], first) == served_alone(tiny_moe, first)
    between = fresh_stats(group)
    assert serve([group], later) == served_alone(tiny_moe, later)
    after = fresh_stats(group)
    assert after.computed_tokens - before.computed_tokens < 512 + 12 * 60
    # The later ones were spread, so the second rank must have been brought the prefix.
    one_copy = between.kv_bytes_cached - before.kv_bytes_cached
    assert after.kv_bytes_cached - between.kv_bytes_cached > 0.8 * one_copy


def test_each_conversation_finds_its_last_turn(group):
    asked = [request_for(random_tokens(100, 50 + n), 30, id=str(n)) for n in range(3)]
    for request, reply in reversed(list(zip(asked, serve([group], asked), strict=True))):
        turn = replace(request, prompt=[*request.prompt, *(token.id for token in reply), 5])
        assert asyncio.run(hit_of(group, turn)) >= 129


def test_a_caller_that_leaves_ends_its_request(group):
    async def leave():
        async with aclosing(group.generate(request_for([4], 1000))) as events:
            while not isinstance(await anext(events), Token):
                pass

    before = fresh_stats(group).computed_tokens
    asyncio.run(leave())
    eventually(lambda: not ((stats := fresh_stats(group)).running or stats.kv_bytes_active))
    assert fresh_stats(group).computed_tokens - before < 1000


def test_grammars_and_refusals_reach_the_caller(group):
    grammar = LLMatcher.grammar_from_regex("a{3}")
    [reply] = serve([group], [request_for([4], 20, grammar=grammar)])
    assert len(reply) == 3
    assert len({token.id for token in reply}) == 1
    with pytest.raises(RequestError, match="grammar"):
        serve([group], [request_for([4], grammar="start: (")])
    with pytest.raises(ContextOverflowError):
        serve([group], [request_for([4] * 2000)])
    with pytest.raises(OverloadedError, match="the queue is full: 40"):
        serve([group], [request_for([4], 1, id=str(n)) for n in range(41)])


def test_ranks_have_their_own_cores_and_sleep_when_idle(group):
    def wakes():
        tasks = (task for pid in group.pids for task in Path(f"/proc/{pid}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[2]) for task in tasks)

    def sleeps():
        before = wakes()
        time.sleep(1.5)
        return wakes() == before

    serve([group], requests(2))
    eventually(sleeps)
    cores = [os.sched_getaffinity(pid) for pid in group.pids]
    assert cores[0] | cores[1] == os.sched_getaffinity(0)
    assert cores[0].isdisjoint(cores[1]) or len(os.sched_getaffinity(0)) == 1
    for pid, own in zip(group.pids, cores, strict=True):
        tasks = Path(f"/proc/{pid}/task").iterdir()
        kernels = [int(task.name) for task in tasks if "kernels" in (task / "comm").read_text()]
        assert {frozenset(os.sched_getaffinity(task)) for task in kernels} == {frozenset(own)}


def test_a_rank_that_hangs_is_killed(tiny_moe):
    timing = {"heartbeat": Heartbeat(0.1, 20), "policy": RestartPolicy(answer_seconds=2)}
    asked = requests(1, tokens=600)
    with open_group(tiny_moe, 2, timing=timing) as group:

        def freeze():  # The rank that is home to the request, so that no other waits for it.
            os.kill(group.pids[0], signal.SIGSTOP)

        assert serve_and_strike(group, asked, freeze, after=3) == served_alone(tiny_moe, asked)
        assert fresh_stats(group).experts.ranks == 1


def test_figures_do_not_wait_for_a_rank_or_for_the_groups_own_thread(group):
    async def hold():
        assert go.wait(60)

    go, before = threading.Event(), fresh_stats(group)
    holding = group._thread.submit(hold())
    assert group.stats().steps >= before.steps
    go.set()
    holding.result()


def test_figures_follow_a_request_unasked(group):
    before = fresh_stats(group).computed_tokens
    serve([group], [request_for(random_tokens(50, 99), 1)])
    eventually(lambda: group._report.stats.computed_tokens > before)


def test_the_new_ranks_find_what_the_old_ones_stored(tiny_moe, tmp_path):
    (key := tmp_path / "key").write_bytes(os.urandom(32))
    key.chmod(0o600)
    store = StoreOptions(locations=(str(tmp_path / "store"),), key_file=key)
    asked = request_for(random_tokens(900), 2)
    with open_group(tiny_moe, 2, store) as group:
        serve([group], [asked])
        eventually(lambda: fresh_stats(group).tiers[1].written_bytes)
        written = fresh_stats(group).tiers[1].written_bytes
        os.kill(group.pids[1], signal.SIGKILL)
        eventually(lambda: len(group.pids) == 1)
        assert asyncio.run(hit_of(group, asked)) > 800
        assert fresh_stats(group).tiers[1].written_bytes >= written  # Counts outlive their ranks.


def test_a_group_that_cannot_restart_refuses_until_it_can(tmp_path):
    model, asked = write_tiny(tmp_path / "model", "granitemoe"), requests(1, tokens=600)
    cold = served_alone(model, asked)
    with open_group(model, 2, timing={"policy": RestartPolicy(retry_seconds=1)}) as group:

        def replace_the_model_and_kill():
            model.rename(tmp_path / "kept")
            shutil.copytree(other, model)
            os.kill(group.pids[1], signal.SIGKILL)

        other = write_tiny(tmp_path / "other", "granitemoe", seed=1)
        with pytest.raises(OverloadedError, match="is down: the model's files have changed"):
            serve_and_strike(group, asked, replace_the_model_and_kill, after=3)
        assert fresh_stats(group).experts.ranks == 0
        model.rename(tmp_path / "gone")
        (tmp_path / "kept").rename(model)
        eventually(lambda: len(group.pids) == 2)
        assert serve([group], asked) == cold


def test_a_request_under_which_ranks_keep_dying_is_given_up(tiny_moe, monkeypatch):
    async def kill_on_arrival(ranks, *arguments):
        os.kill(group.pids[0], signal.SIGKILL)
        async for reply in submit(ranks, *arguments):
            yield reply

    with open_group(tiny_moe, 4) as group:
        with monkeypatch.context() as patch:
            patch.setattr(RankGroup, "submit", kill_on_arrival)
            with pytest.raises(EngineError, match="failed on every try"):
                serve([group], requests(1))
        assert serve([group], requests(1)) == served_alone(tiny_moe, requests(1))


@pytest.mark.parametrize(
    ("model", "width", "options", "complaint"),
    [
        ("tiny_dense", 2, {}, "expert-parallel is 2, but this model is dense"),
        ("tiny_moe", 5000, {}, "is 5000, but a layer has only 8 experts"),
        ("tiny_moe", 2, {"memory": 1 << 50}, "too little memory"),
        ("tiny_moe", 2, {"max_context": 5000}, "max_context is 5000"),
    ],
)
def test_refusals_at_start(request, model, width, options, complaint):
    model = request.getfixturevalue(model)
    with pytest.raises(StartupError, match=complaint), open_group(model, width, **options):
        pass


def test_a_group_s_worker_that_is_killed_leaves_no_folder_behind(tiny_moe, monkeypatch):
    async def start_and_kill():
        worker = LocalWorker(spec)
        try:
            await asyncio.to_thread(eventually, lambda: worker.status.address)
            assert list(Path(folder).glob("rorqual-*"))
        finally:
            worker.kill()
            await worker.ended()

    options = EngineOptions(expert_parallel=2, memory=1 << 27)
    spec = ModelFrontend.open(str(tiny_moe)).worker_spec(options, NO_STORE)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Short enough for sockets.
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        asyncio.run(start_and_kill())
        eventually(lambda: not list(Path(folder).glob("rorqual-*")))


def test_ranks_that_are_killed_as_they_start_leave_no_folder_behind(tiny_moe, monkeypatch):
    async def start_and_leave():
        async with LocalRanks(pins=False).start(spec, [0, 1]) as ranks:
            assert list(Path(folder).iterdir())
        left = list(Path(folder).iterdir())
        await asyncio.gather(*(each.ended() for each in ranks.values()))
        return left

    options = EngineOptions(expert_parallel=2, memory=1 << 27)
    spec = ModelFrontend.open(str(tiny_moe)).worker_spec(options, NO_STORE)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        assert not asyncio.run(start_and_leave())
