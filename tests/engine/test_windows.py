"""Hits on a model with sliding windows. The fake back end fails on any wrong or inexact window."""

import pytest

from rorqual.core.request import Sampling
from tests.driving import Driver, random_tokens, request_for
from tests.engine.fake_backend import FakeBackend, expected_ids
from tests.store.serving import Host

WINDOW, PAGE = 9, 4
REACH = 2 * (WINDOW - 1)
PROMPT = random_tokens(110)


def backend(window_pages=100):
    return FakeBackend(page_tokens=PAGE, step_tokens=16, window=WINDOW, window_pages=window_pages)


def ask(driver, prompt, max_tokens=6):
    """`cached` must count just what was not computed."""
    before, request = driver.computed, request_for(prompt, max_tokens, Sampling())
    [reply] = driver.run(request)
    assert reply.ids == expected_ids(request, driver.context)
    assert driver.computed - before == len(prompt) - reply.cached + max_tokens - 1
    assert driver.window_pool.held == 0
    return reply


def test_a_sequence_holds_no_more_as_its_context_grows():
    driver, held = Driver(backend()), []
    reply = driver.add(request_for(random_tokens(200), 100))
    while reply.reason is None:
        driver.step()
        held.append(driver.window_pool.held)
    assert max(held) == 4
    assert driver.window_pool.idle <= 5 * 4  # Two intervals, the prompt and the reply.


def test_a_context_far_longer_than_the_window_pages_is_served():
    ask(Driver(backend(window_pages=6)), random_tokens(200), 40)


@pytest.mark.parametrize("dropped", range(PAGE + 1))
def test_the_ends_of_prompt_and_reply_are_exact_hits(dropped):
    driver = Driver(backend())
    whole = [*PROMPT, *ask(driver, PROMPT, 40).ids[:-1]]
    for earlier in (PROMPT, whole):
        kept = len(earlier) - dropped
        assert ask(driver, [*earlier[:kept], 999]).cached == kept


def test_a_branch_is_rebuilt_from_a_bounded_way_back_and_only_once():
    driver = Driver(backend())
    ask(driver, PROMPT)
    first, second = (ask(driver, [*PROMPT[:70], mark, mark]) for mark in (998, 999))
    assert 70 - REACH - WINDOW - 3 * PAGE <= first.cached < 70 - REACH
    assert second.cached == 70


def test_a_branch_soon_after_an_interval_starts_there():
    driver, prompt = Driver(backend()), random_tokens(200)
    ask(driver, prompt)
    assert ask(driver, [*prompt[:141], 999]).cached == driver.loop.state.kinds[-1].interval == 128


def test_prefixes_that_arrive_together_are_computed_once():
    driver = Driver(backend())
    replies = driver.run(*(request_for([*PROMPT[:70], *[900 + i] * 40], 1) for i in range(4)))
    assert [reply.cached for reply in replies] == [0, 70, 70, 70]


@pytest.mark.parametrize("lag", range(1, 20, 3))
def test_a_reply_that_trails_a_longer_twin_still_leaves_its_snapshot(lag):
    driver = Driver(backend())
    driver.add(request_for(PROMPT[:10], 100, Sampling()))
    driver.step(lag)
    [reply] = driver.run(request_for(PROMPT[:10], 39, Sampling()))
    assert ask(driver, [*PROMPT[:10], *reply.ids[:-1], 999]).cached == 48


class Restarts(Host):
    def __init__(self, folder):
        super().__init__(None, None, folder)

    def ask(self, prompt, max_tokens=6):
        self.backend = backend()
        with self.start() as run:
            return ask(run.driver, prompt, max_tokens)

    def snapshots(self):
        """The records with a pickled (state, 3 exact layers)."""
        return [path for path in self.records() if b"K\x03\x86" in path.read_bytes()]


def test_after_a_restart_snapshots_come_from_the_store(tmp_path):
    host = Restarts(tmp_path)
    whole = [*PROMPT, *host.ask(PROMPT, 40).ids]
    assert host.ask([*whole, 999]).cached == 148
    assert host.ask([*PROMPT, 999]).cached == 108
    assert host.ask([*PROMPT[:107], 999]).cached == 104
    assert host.ask([*PROMPT[:70], 998]).cached < 70 - REACH
    assert host.ask([*PROMPT[:70], 999]).cached == 68


@pytest.mark.parametrize("fault", ["deleted", "damaged"])
def test_a_snapshot_that_is_lost_costs_a_rebuilding(tmp_path, fault):
    host = Restarts(tmp_path)
    host.ask(PROMPT)
    assert len(host.snapshots()) >= 3
    for path in host.snapshots():
        path.unlink() if fault == "deleted" else path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert 108 - REACH - WINDOW - 3 * PAGE <= host.ask([*PROMPT, 999]).cached < 108 - REACH
    assert host.ask([*PROMPT, 998]).cached == 108


def test_requests_that_want_one_snapshot_load_it_once(tmp_path):
    host = Restarts(tmp_path)
    host.ask(PROMPT)
    read = []
    for count in (1, 4):
        host.backend = backend()
        with host.start() as run:
            requests = [request_for([*PROMPT[:108], 900 + i], 1) for i in range(count)]
            assert {reply.cached for reply in run.driver.run(*requests)} == {108}
            read.append(run.tier().read_bytes)
    assert read[0] == read[1]


def test_a_request_that_leaves_during_a_load_strands_nothing(tmp_path):
    host = Restarts(tmp_path)
    host.ask(PROMPT)
    host.backend = backend()
    with host.start() as run:
        scheduler = run.driver.scheduler
        sequence = run.driver.add(request_for([*PROMPT, 999])).sequence
        while not run.driver.window_pool.held:
            run.driver.step()
        assert not sequence.running
        scheduler.cancel(sequence)
        run.driver.run()
        assert run.driver.pool.held == run.driver.window_pool.held == 0
