"""No tenant and no call can take an engine's stream slots, pages or steps from the others."""

import itertools
import random

import pytest

from rorqual.core.request import Sampling, Scope
from rorqual.engine.cost import CostModel
from tests.driving import Driver, random_tokens, request_for
from tests.engine.fake_backend import FakeBackend, expected_ids

ANN, BOB = Scope("ann"), Scope("bob")
SEEDS = itertools.count(1000)
OTHER_CALLER = pytest.mark.parametrize("scope", [BOB, ANN], ids=["another tenant", "another call"])


def call(driver, scope, prompt_tokens, max_tokens, n=1):
    seed = next(SEEDS)
    prompt = random_tokens(prompt_tokens, seed)
    return [
        driver.add(request_for(prompt, max_tokens, Sampling(choice=i), id=str(seed), scope=scope))
        for i in range(n)
    ]


def steps_until(driver, condition, most=5000):
    for count in range(most):
        if condition():
            return count
        driver.step()
    raise AssertionError("it never happened")


def finish_and_check(driver):
    driver.run()
    for reply in driver.replies.values():
        assert reply.ids == expected_ids(reply.sequence.request, driver.context)


@OTHER_CALLER
def test_many_choices_leave_a_stream_slot_for_the_next_call(scope):
    driver = Driver(FakeBackend(step_logits=8))
    for _ in range(3):
        call(driver, ANN, 5, 40, n=16)
    driver.step(10)
    assert len(driver.scheduler.running) == 8
    [short] = call(driver, scope, 3, 20)
    assert steps_until(driver, lambda: short.tokens) <= 3
    assert steps_until(driver, lambda: short.reason) <= 20
    finish_and_check(driver)


@OTHER_CALLER
def test_a_short_request_overtakes_one_that_does_not_fit(scope):
    driver = Driver(FakeBackend(pages=200, step_tokens=16))
    longs = [call(driver, ANN, 200, 40)[0] for _ in range(4)]
    driver.step(16)  # By now, the long prompts are all overdue.
    assert len(driver.scheduler.running) == 3
    assert not longs[3].sequence.running
    [short] = call(driver, scope, 3, 3)
    assert steps_until(driver, lambda: short.tokens) <= 2
    finish_and_check(driver)


@OTHER_CALLER
def test_an_endless_flow_of_short_requests_does_not_keep_a_large_one_out(scope):
    driver = Driver(FakeBackend(pages=50))
    for _ in range(3):
        call(driver, scope, 8, 12)
    driver.step(2)
    [large] = call(driver, ANN, 170, 2)
    for _ in range(60):
        call(driver, scope, 8, 12)
        driver.step(2)
    assert large.reason == "length"
    finish_and_check(driver)


def test_a_prompt_that_needs_the_whole_cache_keeps_no_short_request_out():
    driver = Driver(FakeBackend(pages=100))
    [stream] = call(driver, ANN, 4, 80)
    driver.step(3)
    [whole] = call(driver, Scope("cy"), 392, 2)
    driver.step(3)
    [short] = call(driver, BOB, 3, 200)
    assert steps_until(driver, lambda: short.tokens) <= 2
    steps_until(driver, lambda: stream.reason)
    assert steps_until(driver, lambda: whole.sequence.running) <= 2
    finish_and_check(driver)


def test_a_tenant_that_holds_all_pages_gives_some_up_and_still_finishes():
    driver = Driver(FakeBackend(pages=60, step_tokens=16))
    hogs = [call(driver, ANN, 228, 8)[0] for _ in range(2)]
    driver.step(3)
    [short] = call(driver, BOB, 24, 3)
    assert steps_until(driver, lambda: short.tokens) <= 5
    for _ in range(300):
        if short.reason:
            [short] = call(driver, BOB, 24, 3)
        driver.step()
    assert [each.reason for each in hogs] == ["length"] * 2
    finish_and_check(driver)


@OTHER_CALLER
def test_choices_that_have_grown_into_all_pages_give_way(scope):
    driver = Driver(FakeBackend(pages=100))
    call(driver, ANN, 4, 60, n=12)
    steps_until(driver, lambda: driver.pool.available() < 6)
    [short] = call(driver, scope, 60, 30)
    assert steps_until(driver, lambda: short.tokens) <= 4
    assert steps_until(driver, lambda: short.reason) <= 31, "it was preempted in their place"
    finish_and_check(driver)


def test_tenants_share_the_time_for_prompts_however_many_each_sends():
    driver = Driver(FakeBackend(step_tokens=16))
    for _ in range(8):
        call(driver, ANN, 160, 1)
    driver.step(30)
    [other] = call(driver, BOB, 160, 1)
    assert 17 <= steps_until(driver, lambda: other.tokens) <= 23


def test_a_call_with_many_prompts_does_not_hold_up_the_next():
    driver = Driver(FakeBackend(step_tokens=16))
    for seed in range(12):
        driver.add(request_for(random_tokens(48, seed), 1, id="many", scope=ANN))
    driver.step(6)
    [other] = call(driver, ANN, 48, 1)
    assert steps_until(driver, lambda: other.tokens) <= 8


def driver_with_known_costs(monkeypatch):
    """A stream costs a hundredth of a second, and a step may take a tenth."""
    costs = CostModel.known(0.001, 0.01, 0.01, 0, 0, 0)
    costs.observe = lambda *step: None
    monkeypatch.setattr("rorqual.engine.loop.CostModel", lambda seconds: costs)
    return Driver(FakeBackend(step_logits=64), step_seconds=0.102)


@pytest.mark.parametrize(("scope", "calls"), [(BOB, 1), (BOB, 40), (ANN, 1)])
def test_many_streams_take_turns_beside_a_caller_with_few(monkeypatch, scope, calls):
    driver = driver_with_known_costs(monkeypatch)
    crowd = [reply for _ in range(calls) for reply in call(driver, ANN, 1, 100, n=40 // calls)]
    driver.step(3)
    [lone] = call(driver, scope, 1, 41)
    steps_until(driver, lambda: lone.tokens)
    before, driver.steps[:] = [len(each.tokens) for each in crowd], []
    assert steps_until(driver, lambda: lone.reason) == 40
    assert {len(step.chunks) for step in driver.steps[:-1]} == {10}
    gained = [len(each.tokens) - had for each, had in zip(crowd, before, strict=True)]
    assert 8 <= min(gained) <= max(gained) <= 10
    finish_and_check(driver)


@pytest.mark.parametrize("calls", [1, 2, 40])
def test_a_lone_tenant_has_all_its_streams_in_every_step(monkeypatch, calls):
    driver = driver_with_known_costs(monkeypatch)
    for _ in range(calls):
        call(driver, ANN, 1, 10, n=40 // calls)
    driver.run()
    assert [len(step.chunks) for step in driver.steps] == [40] * 10


def test_waiting_choices_do_not_copy_their_prompt():
    driver = Driver(FakeBackend(step_logits=4))
    choices = call(driver, ANN, 300, 2, n=200)
    driver.step(3)
    assert sum("tokens" in vars(each.sequence) for each in choices) <= 10


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 3])
def test_under_a_random_flood_every_reply_is_right_and_none_starves(window):
    preemptions = 0
    for seed in range(30):
        rng = random.Random(seed)
        sizes = rng.choice([20, 40]), 4, 16, rng.choice([2, 8])
        driver = Driver(FakeBackend(*sizes, window=window, window_pages=window * 12), 0.1)
        [large] = call(driver, ANN, 4 * sizes[0] - 12, 6)
        for step in range(3000):
            if large.reason:
                break
            if len(driver.scheduler.waiting) < 6:
                scope = Scope(rng.choice(["ann", "bob", "cy"]))
                call(driver, scope, rng.randint(1, 20), rng.randint(1, 9), rng.choice([1, 1, 5]))
            driver.step()
            assert len(driver.scheduler.running) <= sizes[3]
            assert step < 2999, seed
        finish_and_check(driver)
        preemptions += driver.scheduler.preemptions
    assert preemptions > 100
