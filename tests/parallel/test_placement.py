from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rorqual.backends.expert_parallel.placement import ExpertLayout, imbalance, pack, replicate
from rorqual.core.errors import StartupError

# The example of DeepSeek's EPLB: 12 experts in 4 groups, on 2 nodes of 4 devices, in 16 slots.
LOADS = [
    [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86],
    [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
]
HIERARCHICAL = [
    (5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1),
    (7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1),
]
GLOBAL = [
    (10, 6, 10, 7, 0, 2, 11, 4, 5, 9, 5, 4, 8, 3, 1, 1),
    (1, 10, 2, 4, 5, 11, 5, 0, 6, 7, 6, 3, 8, 8, 9, 7),
]


@pytest.mark.parametrize(("groups", "expected"), [(4, HIERARCHICAL), (3, GLOBAL), (1, GLOBAL)])
def test_the_published_example(groups, expected):
    shape = ExpertLayout(experts=12, ranks=8, redundant=4, groups=groups, nodes=2)
    assert [shape.place(loads).slots for loads in LOADS] == expected


@st.composite
def cases(draw):
    groups, nodes = draw(st.integers(1, 6)), draw(st.integers(1, 3))
    ranks = nodes * draw(st.integers(1, 4))
    experts = groups * draw(st.integers(-(-ranks // groups), 12))
    redundant = draw(st.integers(0, 20))
    shape = ExpertLayout(
        experts=experts, ranks=ranks, redundant=redundant, groups=groups, nodes=nodes
    )
    loads = st.lists(st.integers(0, 1000), min_size=experts, max_size=experts)
    return shape, draw(loads), draw(loads)


def check(shape, placement):
    assert set(placement.slots) == set(range(shape.experts))
    assert len(placement.slots) == shape.slots
    assert len({len(placement.of_rank(rank)) for rank in range(shape.ranks)}) == 1
    for expert, (slots, ranks) in enumerate(
        zip(placement.slots_of, placement.holders, strict=True)
    ):
        assert {placement.slots[slot] for slot in slots} == {expert}
        assert set(ranks) == {r for r in range(shape.ranks) if expert in placement.held_by(r)}
    if shape.groups % shape.nodes == 0:
        size, each = shape.experts // shape.groups, shape.ranks // shape.nodes
        homes = {(e // size, r // each) for e, ranks in enumerate(placement.holders) for r in ranks}
        assert len(homes) == shape.groups, "a group of experts spans nodes"


@given(cases())
def test_every_expert_has_a_place_and_no_load_is_lost(case):
    shape, loads, _ = case
    check(shape, placement := shape.place(loads))
    assert sum(placement.rank_loads(loads)) == pytest.approx(sum(loads))
    assert shape.slots >= min(shape.experts + shape.redundant, shape.experts * shape.ranks)
    assert shape.slots < shape.experts + shape.redundant + shape.ranks


@given(cases())
def test_a_rebalance_never_does_harm_and_then_rests(case):
    shape, before, loads = case
    old = shape.place(before)
    check(shape, new := shape.improve(old, loads))
    assert new is old or max(new.rank_loads(loads)) < max(old.rank_loads(loads))
    assert max(new.rank_loads(loads)) <= 1.011 * max(shape.place(loads).rank_loads(loads))
    assert shape.improve(new, loads) is new


def test_ranks_keep_what_they_can():
    shape = ExpertLayout(experts=6, ranks=2)
    old = shape.place([5, 6, 4, 3, 2, 1])
    new = shape.improve(old, loads := [9, 6, 5, 3, 4, 1])
    assert imbalance(new.rank_loads(loads)) < imbalance(old.rank_loads(loads))
    assert len(shape.place(loads).held_by(0) - old.held_by(0)) == 2
    assert len(new.held_by(0) - old.held_by(0)) == 1


@given(st.integers(1, 6), st.integers(1, 6), st.data())
def test_bins_differ_by_no_more_than_an_item(count, size, data):
    weights = data.draw(st.lists(st.integers(0, 99), min_size=count * size, max_size=count * size))
    bins = pack(weights, count)
    totals = [sum(weights[index] for index in each) for each in bins]
    assert sorted(index for each in bins for index in each) == list(range(len(weights)))
    assert max(totals) - min(totals) <= max(weights)


@given(st.lists(st.integers(1, 99), min_size=1, max_size=12), st.integers(0, 12))
def test_no_copy_would_serve_another_expert_better(loads, further):
    copies = Counter(replicate(loads, len(loads) + further))
    worst = max(load / copies[expert] for expert, load in enumerate(loads))
    assert all(loads[e] / (count - 1) >= worst for e, count in copies.items() if count > 1)


def test_imbalance():
    assert [imbalance(each) for each in ([3, 1], [2, 2, 2], [0, 0])] == [1.5, 1, 1]


def test_more_ranks_than_experts():
    with pytest.raises(StartupError, match="expert-parallel is 9, but a layer has only 8 experts"):
        ExpertLayout(experts=8, ranks=9)
