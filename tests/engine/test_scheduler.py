import random
from itertools import product

import pytest

from rorqual.core.request import Sampling, Scope
from tests.driving import Driver, drafting, random_tokens, request_for, verify_up_to
from tests.engine.fake_backend import VOCAB_SIZE, FakeBackend, expected_ids, state_of


def random_request(rng, earlier, context):
    """Often a continuation or a branch of an earlier one, as agents send."""
    start = rng.choice(earlier) if earlier and rng.random() < 0.7 else []
    start = start[: rng.choice([len(start), rng.randint(0, len(start))])]
    fresh = rng.choices(range(VOCAB_SIZE), k=rng.choice([0, 1, 3, 10, 40]))
    tokens = (start + fresh or [0])[:context]
    split = rng.choice([len(tokens)] * 3 + [rng.randint(1, len(tokens))])
    return request_for(
        tokens[:split],
        output=tokens[split:],
        max_tokens=rng.choice([0, 1, 2, 7, 30, 1000]) % (context + 9),
        sampling=Sampling(seed=rng.randrange(2), presence_penalty=rng.choice([0, 1])),
        stop_tokens=frozenset(rng.choice([[], [], [1]])),
        score_prompt=rng.random() < 0.15,
        scope=rng.choice([Scope(), Scope(), Scope(), Scope("other")]),
        id=rng.choice("aabc"),
    )


def blocks_of(table):
    return table.pages if hasattr(table, "pages") else [table.block, *table.writing.values()]


def check_accounts(driver):
    for kind in driver.loop.state.kinds:
        if pool := kind.pool:
            assert kind.tables.keys() == set(driver.scheduler.running)
            held = {block for table in kind.tables.values() for block in blocks_of(table)}
            assert pool.held == len(held - {-1})
            assert pool.held + pool.idle + len(set(pool._free)) == pool._untouched <= pool.capacity
    assert not any(sequence.running for sequence in driver.scheduler.waiting)


KINDS = ["plain", "drafts", "windows", "drafts and windows"]
HYBRIDS = ["drafts and states", "drafts, windows and states"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first_seed"), [*product(KINDS, [0, 100]), *product(HYBRIDS, [0])]
)
def test_random_histories_give_right_replies_and_leak_nothing(kind, first_seed):
    preemptions = hits = copies = accepted = rejected = rebuilt = resumed = 0
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        reads = rng.choice([1, 3, 8])
        sizes = (
            rng.choice([1, 5, 12, 30, 50]),
            rng.choice([1, 2, 4]),
            reads + rng.choice([0, 5, 50]),
        )
        extras = {"block": rng.choice([0, 1, 5]), "lies": 0.3} if "drafts" in kind else {}
        if "windows" in kind:
            extras |= {
                "window": rng.choice([1, 2, 2, 3, 7]),
                "window_pages": rng.choice([1, 8, 8, 12, 99]),
            }
        if "states" in kind:
            extras |= {"states": rng.choice([1, 3, 6, 40, 40])}
        speculation = drafting(verify_up_to(6)) if "drafts" in kind else None
        backend = FakeBackend(*sizes, reads, **extras)
        driver = Driver(backend, step_seconds=rng.choice([0.1, 5, 1e9]), speculation=speculation)
        replies, cancelled = [], []
        for _ in range(60):
            if (action := rng.random()) < 0.3:
                earlier = [reply.sequence.tokens[: reply.sequence.known] for reply in replies]
                replies.append(driver.add(random_request(rng, earlier, driver.context)))
            elif action < 0.37 and replies:
                cancelled.append(rng.choice(replies[-4:]).sequence)
                driver.scheduler.cancel(cancelled[-1])
            else:
                driver.step()
            check_accounts(driver)
        driver.run()

        for reply in replies:
            request = reply.sequence.request
            expected = expected_ids(request, driver.context)
            if reply.sequence in cancelled:
                assert reply.ids == expected[: len(reply.ids)], seed
                continue
            assert reply.ids == expected, seed
            stopped = {*[*request.output, *reply.ids][-1:]} & request.stop_tokens
            assert reply.reason == ("stop" if stopped else "length"), seed
            scored = range(1, len(request.prompt)) if request.score_prompt else ()
            assert [(token.id, token.logprob) for token in reply.scores] == [
                (request.prompt[i], state_of(request.prompt[:i])) for i in scored
            ], seed
            hits += reply.cached
        scheduler, pool = driver.scheduler, driver.pool
        assert not (scheduler._shares._due)
        assert not (scheduler._admission._furthest)
        assert not (scheduler._leaders)
        snapshot_pools = [each.pool for each in driver.loop.state.snapshot_kinds]
        assert not any(each.held for each in snapshot_pools)
        assert len({pool.allocate() for _ in range(pool.capacity)}) == pool.capacity
        assert not (pool._places)
        assert not (pool._children)
        preemptions += scheduler.preemptions
        copies += sum(len(step.copies) for step in driver.steps)
        assert not any(each.idle for each in snapshot_pools)
        resumed += sum(len(step.recurrent_copies) for step in driver.steps)
        rebuilt += sum(
            chunk.attention_start == chunk.start > 0 for s in driver.steps for chunk in s.chunks
        )
        for counts in driver.loop.stats().drafts:
            accepted += counts.accepted
            rejected += counts.verified - counts.accepted
    assert min(preemptions, hits, copies) > 20
    assert min(accepted, rejected) > 200 or "drafts" not in kind
    assert resumed > 20 or "states" not in kind
    assert rebuilt > 10 or not kind.endswith("windows")


def test_a_follow_up_hits_the_prompt_and_the_reply_to_the_token():
    driver, prompt = Driver(FakeBackend()), random_tokens(21)
    [first] = driver.run(request_for(prompt, 10))
    [second] = driver.run(request_for([*prompt, *first.ids, 9, 9], 1))
    # A reply's last token is drawn but never computed.
    assert (first.cached, second.cached) == (0, 30)
    assert driver.computed == 33


def test_scopes_share_nothing():
    scopes = [Scope("a"), Scope("b"), Scope("a", "salt"), Scope("a")]
    driver, prompt = Driver(FakeBackend()), random_tokens(40)
    replies = driver.run(*(request_for(prompt, scope=scope) for scope in scopes))
    assert [reply.cached for reply in replies] == [0, 0, 0, 39]


def test_prefixes_that_arrive_together_are_computed_once():
    driver, shared = Driver(FakeBackend()), random_tokens(150)
    replies = driver.run(*(request_for([*shared, 1000 + i, 7], 1) for i in range(6)))
    assert [reply.cached for reply in replies] == [0] + [150] * 5
    assert driver.computed == 150 + 6 * 2


def test_a_follower_carries_on_where_its_cancelled_leader_stopped():
    driver, request = Driver(FakeBackend()), request_for(random_tokens(200), 1)
    leader, follower = driver.add(request), driver.add(request)
    driver.step(2)
    driver.scheduler.cancel(leader.sequence)
    driver.run()
    assert (follower.cached, driver.computed) == (128, 200)


def test_the_next_step_starts_before_the_last_is_read():
    driver = Driver(FakeBackend())
    reply = driver.add(request_for([1, 2, 3], 5))
    driver.step(2)
    assert len(reply.tokens) == 1
    assert [step.chunks[0].tokens for step in driver.steps] == [[1, 2, 3], [~0]]


def test_a_cancelled_sequence_is_in_no_later_step():
    driver = Driver(FakeBackend())
    reply = driver.add(request_for([1, 2, 3], 500))
    driver.step(3)
    driver.scheduler.cancel(reply.sequence)
    driver.run()
    assert (len(driver.steps), driver.pool.held) == (3, 0)


@pytest.mark.parametrize("token_seconds", [0.001, 0.004])
def test_a_long_prompt_fills_the_time_budget_and_stalls_no_stream(token_seconds):
    backend = FakeBackend(step_tokens=512, page_tokens=32, rates=(0.01, token_seconds))
    driver = Driver(backend, step_seconds=0.2)
    driver.run(request_for(random_tokens(700, seed=1), 1))  # The cost model learns from this.
    stream = driver.add(request_for([1], 100))
    driver.step()
    driver.steps.clear()
    long = driver.add(request_for(random_tokens(700, seed=2), 1))
    while long.sequence.remaining:
        driver.step()
    assert len(stream.tokens) == len(driver.steps)
    for step in driver.steps[:-1]:
        assert 0.14 < 0.01 + token_seconds * sum(len(chunk.tokens) for chunk in step.chunks) < 0.25


@pytest.mark.parametrize(("token_seconds", "least", "most"), [(0.004, 200, 300), (0.04, 35, 55)])
def test_a_prompt_that_is_alone_gets_longer_steps_up_to_a_bound(token_seconds, least, most):
    backend = FakeBackend(step_tokens=512, page_tokens=32, rates=(0.01, token_seconds))
    driver = Driver(backend, step_seconds=0.2)
    driver.run(*(request_for(random_tokens(700, seed=seed), 1) for seed in (1, 2)))
    driver.steps.clear()
    driver.run(request_for(random_tokens(700, seed=3), 1))
    assert least < len(driver.steps[0].chunks[0].tokens) < most


def test_short_prompts_overtake_a_long_one_but_do_not_starve_it():
    driver = Driver(FakeBackend(step_tokens=16))
    long = driver.add(request_for(random_tokens(160), 1))
    driver.step()
    shorts = []
    while long.reason is None:
        shorts.append(
            driver.add(request_for(random_tokens(16, seed=len(shorts) + 1), 1, id=str(len(shorts))))
        )
        driver.step()
        assert len(shorts) < 25
    assert shorts[0].reason == "length"
