"""Cores for ranks, and ranks for requests."""

import os
from collections import Counter
from contextlib import ExitStack

from hypothesis import given
from hypothesis import strategies as st

from rorqual.backends.expert_parallel.affinity import Affinity, assign_cores
from rorqual.core.request import Scope
from rorqual.distributed.group.data_parallel import DataParallelRouter
from rorqual.distributed.policies.work import Load
from rorqual.util import host
from tests.driving import random_tokens, request_for


def test_two_sockets_with_two_threads_on_each_core(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        for name in (f"node{cpu % 2}", "topology"):
            (folder / name).mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    nodes = host.cores_by_node(tmp_path)
    assert assign_cores(nodes, 2, 4) == [Affinity((0, 4, 2, 6), 2), Affinity((1, 5, 3, 7), 2)]
    assert assign_cores(nodes, 3, 4) == [
        Affinity((0, 4), 1),
        Affinity((2, 6), 1),
        Affinity((1, 5, 3, 7), 2),
    ]
    assert assign_cores(nodes, 5, 4) == [Affinity((), 1)] * 5


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.data())
def test_every_core_has_one_rank_and_no_rank_splits_two_nodes(sizes, data):
    nodes = [[[10 * node + core] for core in range(size)] for node, size in enumerate(sizes)]
    ranks = data.draw(st.integers(1, sum(sizes)))
    shares = assign_cores(nodes, ranks, sum(sizes))
    assert len(shares) == ranks
    assert sorted(cpu for share in shares for cpu in share.cpus) == [c for n in nodes for [c] in n]
    for share in shares:
        own = Counter(cpu // 10 for cpu in share.cpus)
        assert len(own) == 1 or all(count == sizes[node] for node, count in own.items())
        assert share.threads == len(share.cpus)


def test_requests_are_spread_although_their_template_is_the_same():
    router, template = DataParallelRouter(4), random_tokens(40)
    with ExitStack() as running:
        asked = [request_for(template + random_tokens(100, seed)) for seed in range(1, 13)]
        assignments = [running.enter_context(router.route(each, [])) for each in asked]
        assert Counter(each.rank for each in assignments) == dict.fromkeys(range(4), 3)
        assert router.busy
    assert not router.busy


def test_a_prefix_is_waited_for_while_it_is_computed_and_then_brought():
    router, shared = DataParallelRouter(2), random_tokens(512)
    with ExitStack() as running:

        def route(last, **fields):
            return running.enter_context(router.route(request_for([*shared, last], **fields), []))

        first = [route(last) for last in range(4)]
        assert [(each.rank, each.source) for each in first] == [(0, None)] * 4
        first[0].pending.clear()
        assert [(each.rank, each.source) for each in map(route, range(2))] == [(1, 0)] * 2
        assert route(0, scope=Scope(tenant="another")).source is None


def test_a_turn_goes_where_the_last_reply_was_written():
    router, prompt, reply = DataParallelRouter(3), random_tokens(10), random_tokens(200, 1)
    with (
        router.route(request_for([9]), []),
        router.route(request_for(prompt), output := []) as first,
    ):
        output += reply
    turn = request_for([*prompt, *reply, 5])
    with router.route(turn, []) as second:
        assert second.rank == first.rank == router.holder(turn) == 1


def test_a_fleet_counts_the_load_of_a_group_by_the_rank():
    load = Load(seconds=30, longest=10, streams=130, tokens=4000)
    assert load.per_rank(4) == Load(seconds=7.5, longest=7.5, streams=32, tokens=1000)
