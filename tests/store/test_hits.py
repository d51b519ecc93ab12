"""What a sound store does for the engine."""

import random
import threading
import time
from dataclasses import replace

import pytest

from rorqual.core.request import Sampling
from rorqual.engine.connector import loader, saver
from tests.driving import Driver, open_backend, random_tokens, request_for
from tests.store.serving import PROMPT, STORED, Host, Wrapped, header_of


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def any_host(request, host):
    if request.param == "s3":
        host.location = request.getfixturevalue("bucket")
    return host


def test_every_turn_after_a_restart_recomputes_less_than_a_block(any_host):
    history, computed = PROMPT[:70], 0
    for turn in range(6):
        with any_host.start() as run:
            reply = run.ask(history, max_tokens=45)
            assert reply.cached == computed // 32 * 32
            assert run.driver.computed == len(history) - reply.cached + 44
        computed = len(history) + 44
        history = history + reply.ids + random_tokens(13 * turn + 1, seed=turn)


def test_a_branch_hits_inside_a_record_and_stores_only_its_own_blocks(host):
    host.hit()
    branch = PROMPT[:200] + random_tokens(100, seed=1)
    assert (host.hit(branch), host.hit(branch), host.hit()) == (192, 288, STORED)
    shapes = [(header.depth, len(header.keys)) for header in map(header_of, host.records())]
    assert sorted(shapes) == [(0, 4), (4, 4), (6, 2), (8, 1), (8, 4)]


def test_a_load_carries_on_from_a_hit_in_memory(host):
    host.hit()
    with host.start() as run:
        run.ask(PROMPT[:170], max_tokens=1)
        assert run.ask().cached == STORED
        assert (run.tier("memory").hit_tokens, run.tier().hit_tokens) == (170, 160 + STORED - 170)
        before = run.tier().read_bytes
        assert run.ask().cached == len(PROMPT) - 1
        assert (run.tier().read_bytes, run.tier().written_bytes) == (before, 0)


def test_requests_that_arrive_together_share_one_load(host):
    host.hit()
    with host.start() as run:
        replies = run.ask_all(*(request_for(PROMPT, sampling=Sampling(choice=i)) for i in range(5)))
        assert min(reply.cached for reply in replies) == STORED
        assert run.tier().read_bytes == sum(path.stat().st_size for path in host.records())


def test_what_memory_evicts_is_found_in_the_store(host):
    prompts = [random_tokens(300, seed) for seed in range(4)]
    with host.start(pages=12) as run:
        run.ask_all(*map(request_for, prompts))
        assert min(reply.cached for reply in run.ask_all(*map(request_for, prompts))) >= 288


def test_a_preempted_sequence_computes_nothing_twice_but_its_last_block(host):
    with host.start(pages=15) as run:
        run.ask_all(*(request_for(random_tokens(100, seed), 250) for seed in range(2)))
        preemptions = run.driver.scheduler.preemptions
        assert preemptions > 0
        assert run.driver.computed <= 2 * 349 + 32 * preemptions


def test_a_long_prompt_is_saved_as_it_goes_and_when_cancelled(host):
    with host.start() as run:
        store = run.driver.loop._store
        driver = Driver(host.backend, store=store, step_tokens=100, step_logits=1)
        reply = driver.add(request_for(PROMPT))
        while len(driver.steps) < 3:
            driver.step()
        while not host.records():
            time.sleep(0.01)
        driver.scheduler.cancel(reply.sequence)
        driver.run()
    assert host.hit() == 288


@pytest.mark.slow
def test_tiers_stack_and_a_far_hit_fills_the_near_tier(host, bucket):
    host.hit(PROMPT[:170])
    host.hit(start={"locations": (bucket,)})
    with host.start(locations=(host.location, bucket)) as run:
        assert run.ask().cached == STORED
        assert (run.tier().hit_tokens, run.tier("s3").hit_tokens) == (160, STORED - 160)
    assert host.hit() == STORED


def test_servers_with_separate_indexes_hit_each_others_records(
    any_host, tiny_dense, tmp_path, monkeypatch
):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "first"))
    with any_host.start() as first, open_backend(tiny_dense) as backend:
        monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "second"))
        with Host(backend, any_host.reference, any_host.location).start() as second:
            for turn, run in enumerate([first, second, first, second]):
                assert run.ask(PROMPT[: 100 * turn + 100], 1).cached == 100 * turn // 32 * 32
    assert list(tmp_path.glob("first/index/*")) != [] != list(tmp_path.glob("second/index/*"))


def test_other_requests_run_while_a_load_is_under_way(host, monkeypatch):
    monkeypatch.setattr(loader, "LEAST_PATIENCE", 600)
    host.hit()
    release = threading.Event()

    def get(real, name, limit=None):
        assert limit or release.wait(60)
        return real(name, limit)

    with host.start(wrap=lambda tier: Wrapped(tier, get=get)) as run:
        loading, other = run.driver.add(request_for(PROMPT)), run.driver.add(request_for([1], 50))
        while other.reason is None or not run.driver.loop.transfers.pinned:
            run.driver.step()
        assert loading.cached is None
        release.set()
        run.driver.run()
        assert loading.cached == STORED


@pytest.mark.slow
def test_a_tier_that_is_slower_than_computing_is_passed_over(host, monkeypatch):
    monkeypatch.setattr(loader, "LEAST_PATIENCE", 600)
    other = random_tokens(400, seed=1)
    host.hit(), host.hit(other)

    def get(real, name, limit=None):
        time.sleep(0 if limit else 2)
        return real(name, limit)

    with host.start(wrap=lambda tier: Wrapped(tier, get=get)) as run:
        assert run.ask().cached == STORED  # Its speed is not known yet.
        assert run.ask(other).cached == 0
        assert run.tier().faults == {"slow": 1}


@pytest.mark.slow
@pytest.mark.parametrize("hangs", ["look-up", "load", "write"])
def test_a_tier_that_hangs_holds_neither_requests_nor_pages(host, hangs, monkeypatch):
    monkeypatch.setattr(loader, "LEAST_PATIENCE", 0.2)
    monkeypatch.setattr(saver, "PATIENCE", 0.2)
    host.hit()
    release = threading.Event()

    def get(real, name, limit=None):
        if hangs == ("look-up" if limit else "load"):
            release.wait()
        return real(name, limit)

    def put(real, *args):
        if hangs == "write":
            release.wait()
        return real(*args)

    # Each request needs most of the pool, so the one before must give its pages back.
    prompts = [PROMPT, random_tokens(400, seed=1), random_tokens(400, seed=2)]
    with host.start(pages=14, wrap=lambda tier: Wrapped(tier, get=get, put=put)) as run:
        replies = [run.driver.add(request_for(prompt, 4)) for prompt in prompts]
        while not all(reply.reason for reply in replies):
            run.driver.step()
        release.set()  # Late reads and writes must not touch pages that were taken back.
        run.ask(prompts[-1])
    for prompt, reply in zip(prompts, replies, strict=True):
        with host.start() as run:
            assert run.ask(prompt).tokens == reply.tokens


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_histories_over_a_small_pool_and_a_flaky_tier(host, seed):
    rng = random.Random(seed)

    def flaky(real, *args):
        time.sleep(rng.random() / 500)
        if rng.random() < 0.03:
            raise OSError("flaky")
        return real(*args)

    known = [PROMPT[:90]]
    for _ in range(3):
        with host.start(pages=20, wrap=lambda tier: Wrapped(tier, get=flaky, put=flaky)) as run:
            requests = []
            for _ in range(8):
                start = rng.choice(known)[: rng.randint(60, 380)]
                known.append(start + random_tokens(rng.randint(0, 90), rng.random()))
                requests.append(request_for(known[-1], rng.randint(1, 70)))
            doomed = [run.driver.add(replace(request, max_tokens=99)) for request in requests[:3]]
            for reply in doomed:
                run.driver.step(rng.randint(0, 9))
                run.driver.scheduler.cancel(reply.sequence)
            run.ask_all(*requests)
            loaded = run.tier().hit_tokens
    assert loaded > 0
