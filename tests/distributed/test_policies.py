import random
from collections import Counter
from itertools import pairwise

import pytest

from rorqual.distributed.policies.decode import DecodeBalancer, choose_decoder, skips_prefill
from rorqual.distributed.policies.prefill import LengthClasses, PrefillBalancer, tier_of
from rorqual.distributed.policies.scaling import Pace, Scaler
from rorqual.distributed.policies.work import Costs, Job, Load, LoadTable, choose_encoder

QUICK_LOADS = Costs(token=1e-4, pair=0, loaded_token=1e-8)
SLOW_LOADS = Costs(token=1e-4, pair=0, loaded_token=5e-5)


def pool_of(capacity=1e9, **loads):
    pool = LoadTable()
    for name, load in loads.items():
        pool.add(name, capacity)
        pool.set(name, load)
    return pool


def start(balancer, pool, costs=QUICK_LOADS):
    started = []
    for job, name in balancer.assign(pool, costs):
        seconds = job.seconds(costs, name)
        pool.set(name, pool.load(name).plus(Load(seconds, seconds, 1, job.tokens)))
        started.append((job, name))
    return started


def test_an_image_goes_where_the_fewest_patches_wait():
    pool = pool_of(a=Load(patches=900), b=Load(patches=100), c=Load(patches=500))
    assert choose_encoder(pool) == "b"
    assert choose_encoder(pool, barred=["b"]) == "c"
    assert choose_encoder(pool, barred="abc") is None
    assert choose_encoder(LoadTable()) is None


@pytest.mark.parametrize(("costs", "chosen"), [(QUICK_LOADS, "idle"), (SLOW_LOADS, "holder")])
def test_affinity_appears_only_where_loading_is_dear(costs, chosen):
    pool, balancer = pool_of(holder=Load(1.0, 0.2), idle=Load()), PrefillBalancer()
    balancer.add(job := Job("t", 101_000, found=100_000, held={"holder": 100_000}), costs)
    assert start(balancer, pool, costs) == [(job, chosen)]


def test_engines_pull_only_while_their_quota_has_room():
    pool, balancer = pool_of(a=Load(), b=Load()), PrefillBalancer(quota=0.5)
    for _ in range(10):
        balancer.add(Job("t", 3000), QUICK_LOADS)
    assert Counter(name for _, name in start(balancer, pool)) == {"a": 2, "b": 2}
    pool.set("b", Load(0.3, 0.3))
    assert [name for _, name in start(balancer, pool)] == ["b"]
    assert len(balancer.queue) == 5


def test_a_short_prompt_does_not_wait_for_a_long_one():
    pool, balancer = pool_of(a=Load(30, 30)), PrefillBalancer()
    balancer.add(Job("t", 200_000), QUICK_LOADS)
    balancer.add(short := Job("t", 500), QUICK_LOADS)
    assert start(balancer, pool) == [(short, "a")]


def test_a_long_prompt_is_passed_only_where_that_saves_a_wait():
    for other, chosen in ((Load(), "other"), (Load(0.1, 0.1), "other"), (Load(0.45, 0.1), "long")):
        pool, balancer = pool_of(long=Load(3, 3), other=other), PrefillBalancer()
        balancer.add(short := Job("t", 500), QUICK_LOADS)
        assert start(balancer, pool) == [(short, chosen)]


def test_the_engines_of_a_tier_follow_its_demand():
    assert [tier_of(n << 10) for n in (15, 16, 63, 64, 255, 256)] == [0, 1, 1, 2, 2, 3]
    tiers = LengthClasses()

    def shares(*seconds):
        for _ in range(2000):
            for tier, each in enumerate(seconds):
                tiers.observe(tier, each)
        return [len(range(64)[tiers.engines(tier, 64)]) for tier in range(4)]

    assert shares(1, 1, 2, 4) == pytest.approx([8, 8, 16, 32], abs=2)
    assert shares(6, 1, 1, 0) == pytest.approx([48, 8, 8, 1], abs=2)


def test_a_flood_from_one_tenant_leaves_the_other_its_share():
    pool, balancer = pool_of(a=Load()), PrefillBalancer(quota=0.01)
    for _ in range(100):
        balancer.add(Job("flood", 4000), QUICK_LOADS)
    for _ in range(40):
        balancer.add(Job("modest", 1000), QUICK_LOADS)
    served = Counter()
    while served.total() < 60_000:
        pool.set("a", Load())
        served.update({job.tenant: job.tokens for job, _ in start(balancer, pool)})
    assert served["modest"] == pytest.approx(served["flood"], abs=4000)
    newcomer, flooder = (Job(tenant, 1000) for tenant in ("new", "flood"))
    assert 20 * balancer.wait(newcomer, pool, QUICK_LOADS) < balancer.wait(
        flooder, pool, QUICK_LOADS
    )


def test_short_streams_go_where_streams_are_few_and_long_ones_where_kv_is_least():
    pool = pool_of(few=Load(streams=10, tokens=900_000), many=Load(streams=40, tokens=100_000))
    assert choose_decoder(Job("t", 500, found=500), pool, QUICK_LOADS) == "few"
    assert choose_decoder(Job("t", 200_000, found=200_000), pool, QUICK_LOADS) == "many"


def test_the_router_evens_out_both_streams_and_kv():
    rng, balancer = random.Random(1), DecodeBalancer()
    pool = pool_of(**{f"w{i}": Load() for i in range(16)})
    for _ in range(1000):
        tokens = int(rng.lognormvariate(9, 1.2))
        balancer.add(Job("t", tokens, found=tokens), QUICK_LOADS)
        assert len(start(balancer, pool)) == 1
    assert pool.streams.max() < 1.15 * pool.streams.mean()
    assert pool.tokens.max() < 1.2 * pool.tokens.mean()


def test_streams_wait_for_room_and_tenants_then_take_turns():
    pool, balancer = pool_of(1000, a=Load(streams=1, tokens=900)), DecodeBalancer()
    for tenant in "xxxxyy":
        balancer.add(Job(tenant, 240), QUICK_LOADS)
    assert start(balancer, pool) == []
    pool.set("a", Load())
    assert sorted(job.tenant for job, _ in start(balancer, pool)) == list("xxyy")


def test_short_jobs_pass_one_that_needs_a_whole_worker_until_the_earlier_ones_end():
    pool, balancer = pool_of(1000, a=Load(streams=1, tokens=300)), DecodeBalancer()
    balancer.hold(earlier := Job("t", 300), Load(streams=1, tokens=300))
    balancer.add(whole := Job("t", 1000), QUICK_LOADS)
    for _ in range(20):
        balancer.add(short := Job("t", 100), QUICK_LOADS)
        assert [job for job, _ in balancer.assign(pool, QUICK_LOADS)] == [short]
    balancer.release(earlier, Load(streams=1, tokens=300))
    pool.set("a", Load(streams=1, tokens=100))
    balancer.add(Job("t", 100), QUICK_LOADS)
    assert start(balancer, pool) == []
    pool.set("a", Load())
    assert start(balancer, pool) == [(whole, "a")]


@pytest.mark.parametrize("make", [PrefillBalancer, DecodeBalancer])
def test_a_barred_job_holds_up_no_other(make):
    pool, balancer = pool_of(a=Load()), make()
    balancer.add(Job("t", 100, barred=["a"]), QUICK_LOADS)
    balancer.add(free := Job("t", 100), QUICK_LOADS)
    assert start(balancer, pool) == [(free, "a")]


def test_only_a_short_suffix_skips_the_prefill_pool():
    assert skips_prefill(Job("t", 50_020, found=50_000))
    assert not skips_prefill(Job("t", 2000))


def test_scaling_is_bounded_and_slow_to_fall():
    scaler, history = Scaler(2, 12, Pace(5, 30, 300)), []
    for now in range(3000):
        history.append(scaler.observe(now, 50 if 100 <= now < 400 else 0))
    changes = [(now, n) for now, n in enumerate(history) if now and n != history[now - 1]]
    assert [n for _, n in changes] == [4, 8, 12, 9, 7, 6, 5, 4, 3, 2]
    times = [now for now, _ in changes]
    assert times[:3] == [100, 130, 160]
    assert times[3] >= 700
    assert all(later - earlier >= 300 for earlier, later in pairwise(times[3:]))


def test_no_worker_retires_while_the_rest_would_be_above_four_fifths():
    scaler = Scaler(1, 10, Pace(1, 1, 1))
    for now in range(100):
        scaler.observe(now, 10)
    assert {scaler.observe(now, 7.3) for now in range(100, 200)} == {10}
    assert [scaler.observe(now, 7.1) for now in range(200, 300)][-1] == 9


def test_workers_that_hold_the_same_prefix_are_costed_once(monkeypatch):
    pool = pool_of(**{f"w{i}": Load() for i in range(64)})
    held = dict.fromkeys(pool.names[2:], 512) | {"w9": 4096, "elsewhere": 8192}
    job = Job("t", 10_000, found=8192, held=held, barred=["w63"])
    expected = [job.seconds(SLOW_LOADS, name) for name in pool.names[:-1]] + [float("inf")]
    starts, reaching = [], Costs.reaching

    def noted(costs, start, end):
        starts.append(start)
        return reaching(costs, start, end)

    monkeypatch.setattr(Costs, "reaching", noted)
    assert pool.seconds_for(job, SLOW_LOADS).tolist() == expected
    assert sorted(starts) == [0, 512, 4096]
