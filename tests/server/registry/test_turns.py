"""The policy, by cases and under simulated clients."""

import heapq
import math
import random
from collections import Counter
from itertools import count

import pytest

from rorqual.server.registry.turns import LONGEST_TURN, Residency, plan_turns


def loaded(size=1, **fields):
    return Residency(
        **{"state": "loaded", "size": size, "loaded_at": 0, "load_seconds": 1} | fields
    )


def waiting(size=1, since=100):
    return Residency(state="waiting", size=size, wanted_since=since)


def test_the_model_that_was_used_longest_ago_goes_and_no_more_than_need_to():
    small, large, recent = loaded(idle_since=1), loaded(4, idle_since=2), loaded(4, idle_since=3)
    assert plan_turns([small, large, recent, waiting()], 9, 100).unload == [small]
    assert plan_turns([small, large, recent, waiting(4)], 9, 100).unload == [large]
    assert plan_turns([small, large, recent, waiting()], 10, 100).unload == []


def test_a_busy_model_has_its_turn_and_is_then_drained():
    models = [busy := loaded(users=1, loaded_at=99), waiting()]
    during, after = plan_turns(models, 1, 100), plan_turns(models, 1, 103)
    assert (during.drain, during.review_at) == ([], 103)
    assert (after.drain, after.unload, after.load) == ([busy], [], [])


def test_a_model_lingers_only_if_it_fell_idle_while_the_other_waited():
    before, since = loaded(loaded_at=99, idle_since=99.9), loaded(loaded_at=99, idle_since=100.1)
    assert plan_turns([before, waiting()], 1, 100.2).unload == [before]
    plan = plan_turns([since, waiting()], 1, 100.2)
    assert (plan.unload, plan.review_at) == ([], 101.1)


def test_a_later_model_takes_only_the_room_that_an_earlier_one_leaves():
    busy, small = loaded(4, users=1), waiting(2, since=101)
    assert plan_turns([busy, waiting(4), small], 6, 102).load == [small]
    assert plan_turns([busy, waiting(5), small], 6, 102).load == []


def simulate(sizes, budget, clients, seconds, seed):
    """Each client sends a request of 0.1 s as soon as its last has ended. A load takes 1 s."""
    rng, events, order = random.Random(seed), [], count()
    models = [Residency(size=size) for size in sizes]
    queues, served, loads, longest = {each: [] for each in models}, Counter(), 0, 0

    def later(delay, *event):
        heapq.heappush(events, (now + delay, next(order), *event))

    def admit(model):
        nonlocal longest
        for arrival in queues[model]:
            model.users, longest = model.users + 1, max(longest, now - arrival)
            later(rng.uniform(0.05, 0.15), "ended", model)
        queues[model], model.wanted_since = [], math.inf

    now = 0
    for model, number in zip(models, clients, strict=True):
        for _ in range(number):
            later(rng.random(), "came", model)
    review_at = math.inf
    while now < seconds:
        now, _, event, model = heapq.heappop(events)
        if event == "came":
            queues[model].append(now)
            model.wanted_since = queues[model][0]
        elif event == "ended":
            model.users, model.idle_since = model.users - 1, now
            served[models.index(model)] += 1
            later(0.005, "came", model)
        elif event == "loaded":
            model.state, model.loaded_at, model.load_seconds = "loaded", now, 1
            admit(model)
        elif event == "unloaded":
            model.state = "unloaded"
        if model and model.state == "unloaded" and queues[model]:
            model.state = "waiting"
        plan = plan_turns(models, budget, now)
        for each in models:
            if each in plan.load:
                each.state, loads = "loading", loads + 1
                later(1, "loaded", each)
            elif each in plan.unload:
                assert not each.users
                each.state = "unloading"
                later(0.01, "unloaded", each)
            elif each.state == "loaded" and each not in plan.drain:
                admit(each)
        if review_at != (review_at := plan.review_at):
            later(review_at - now, "review", None)
        assert sum(m.size for m in models if m.state not in ("unloaded", "waiting")) <= budget
    return served, loads, max([longest, *(now - queue[0] for queue in queues.values() if queue)])


@pytest.mark.parametrize("clients", [(1, 1), (8, 1)])
def test_two_busy_models_get_equal_time_and_swap_for_a_fifth_of_it(clients):
    served, loads, longest = simulate((1, 1), 1, clients, 100, seed=0)
    assert loads <= 21
    assert longest < 6.5  # The other's load and turn, and its own load.
    assert served[0] / clients[0] == pytest.approx(served[1] / clients[1], rel=0.15)


@pytest.mark.parametrize("seed", range(10))
def test_no_model_starves_and_the_budget_holds(seed):
    rng = random.Random(seed)
    sizes = [10, *(rng.randint(1, 7) for _ in range(4))]
    served, _, longest = simulate(sizes, 10, [rng.randint(1, 2) for _ in sizes], LONGEST_TURN, seed)
    assert len(served) == 5
    assert longest < 5 * 5.5
