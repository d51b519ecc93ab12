"""Where drafts come from and how many are verified, without a model."""

import itertools
import random

import pytest

from rorqual.core.request import Sampling, Scope
from rorqual.engine.cost import CostModel
from rorqual.engine.loop import speculate
from rorqual.engine.speculative import Speculator, lookup
from rorqual.engine.speculative.drafter import DrafterRunner
from rorqual.engine.speculative.guess import Calibration
from rorqual.engine.speculative.lookup import NgramLookup, Replies
from rorqual.engine.speculative.policy import Stream, most_tokens_a_second
from tests.driving import Driver, random_tokens, request_for
from tests.engine.fake_backend import FakeBackend


class Curve:
    def __init__(self, seconds):
        self.rows, self.pause = seconds, 0.02

    def attention(self, tokens, context, reads=0):
        return 0.0


def rate(streams, counts, cost):
    expected = sum(1 + sum(each.survivals[:n]) for each, n in zip(streams, counts, strict=True))
    return expected / (cost.rows(len(streams) + sum(counts)) + cost.pause * any(counts))


@pytest.mark.parametrize("seed", range(30))
def test_the_policy_finds_the_best_counts_on_a_jagged_curve(seed):
    rng = random.Random(seed)
    seconds = list(itertools.accumulate([1, *(rng.choice([0, 0.05, 0.5]) for _ in range(13))]))
    cost, room = Curve(seconds.__getitem__), rng.choice([2, 9])
    streams = [Stream(0, sorted((rng.random() for _ in range(3)), reverse=True)) for _ in range(3)]
    every = [counts for counts in itertools.product(range(4), repeat=3) if sum(counts) <= room]
    best = max(rate(streams, counts, cost) for counts in every)
    chosen = most_tokens_a_second(streams, cost, room)
    assert tuple(chosen) in every
    assert rate(streams, chosen, cost) == pytest.approx(best)


def test_the_more_streams_the_fewer_drafts_down_to_none():
    cost, stream = Curve(lambda rows: 1 + rows / 10), Stream(0, [0.6, 0.4, 0.25, 0.1, 0.05])
    counts = [max(most_tokens_a_second([stream] * n, cost, 999)) for n in (1, 4, 8, 32)]
    assert counts == [3, 2, 1, 0]


def test_a_pause_that_is_already_paid_for_deters_no_draft():
    cost, streams = CostModel(1.0), [Stream(0, [0.25])]
    cost.pause = 0.3
    assert most_tokens_a_second(streams, cost, 9) == [0]
    assert most_tokens_a_second(streams, cost.after_waiting(0.1), 9) == [1]
    assert cost.pause == 0.3


@pytest.mark.parametrize(
    "truth",
    [lambda rows: 1 + rows / 30, lambda rows: 4 - 3 * 0.75 ** (rows - 1) + rows / 30],
    ids=["dense", "experts"],
)
def test_the_cost_model_learns_the_curve_through_noise_and_changes_of_speed(truth):
    rng, cost = random.Random(0), CostModel(1.0)
    for step in range(1500):
        speed, rows = 1 + step // 250 % 2, rng.choice([1, 1, 1, 2, 4, 8, 16, 200])
        stall = rng.choice([1] * 30 + [20])
        cost.observe([(rows, 0)], 0, truth(rows) * speed * stall * rng.lognormvariate(0, 0.05))
    for rows in (2, 4, 8, 16):
        assert cost.rows(rows) / cost.rows(1) == pytest.approx(truth(rows) / truth(1), rel=0.06)
    assert cost.rows(1) == pytest.approx(2 * truth(1), rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_a_busy_start_does_not_leave_drafts_looking_dear(seed):
    rng, cost = random.Random(seed), CostModel(1.0)
    for step in range(1200):
        rows = rng.choice([1, 2, 3, 4, 6]) if step < 100 else 1
        stall = rng.choice([1, 1, 3, 8]) if step < 100 else rng.lognormvariate(0, 0.05)
        cost.observe([(rows, 0)], 0, (1 + (rows - 1) / 10) * stall)
    assert cost.rows(4) / cost.rows(1) < 1.65


def test_calibration_follows_what_happens_and_a_sequence_its_own_luck():
    rng, common = random.Random(0), Calibration()
    for _ in range(2000):
        Calibration(common).record(0.9, rng.random() < 0.3)
    lucky = Calibration(common)
    assert lucky.chance(0.9) == pytest.approx(0.3, abs=0.06)
    assert lucky.chance(0.5) == 0.5
    for _ in range(40):
        lucky.record(0.9, True)
    assert lucky.chance(0.9) > 0.85 > 0.5 > Calibration(common).chance(0.9)


def guess_after(*pieces, replies=None):
    follower = NgramLookup(sum(map(len, pieces)))
    for piece in pieces:
        follower.extend(piece)
        guess = follower.guess(replies)
    return guess


TEXT = random_tokens(500, vocab_size=50_000)


@pytest.mark.parametrize("cut", [1, 7, 500])
def test_lookup_continues_the_longest_match_however_the_tokens_came(cut):
    tokens = [*TEXT, *TEXT[106:110], 1, 2, 3, *TEXT[100:110]]
    guess = guess_after(*(tokens[i : i + cut] for i in range(0, len(tokens), cut)))
    assert (guess.position, guess.tokens) == (len(tokens), TEXT[110 : 110 + lookup.MOST_DRAFTS])
    assert guess.claims[0] > guess_after([*TEXT, *TEXT[108:110]]).claims[0]


def test_lookup_finds_its_place_again_after_an_edit():
    assert guess_after(TEXT, TEXT[:50], [7]) is None
    assert guess_after(TEXT, TEXT[:50], [7], TEXT[51:53]).tokens[:5] == TEXT[53:58]


def test_lookup_carries_a_repetition_on():
    assert guess_after([9, 1, 2, 3, 1, 2]).tokens[:7] == [3, 1, 2, 3, 1, 2, 3]


def test_a_reply_is_found_by_its_own_scope_alone_and_not_beyond_its_end():
    replies = Replies()
    replies.add(Scope("a"), TEXT[:20])
    replies.add(Scope("a"), TEXT[30:50])
    assert guess_after(TEXT[10:15], replies=replies.of(Scope("a"))).tokens == TEXT[15:20]
    assert replies.of(Scope("b")) is replies.of(Scope("a", "salt")) is None


def test_remembered_replies_are_bounded_and_the_latest_stay():
    replies = Replies()
    for i in range(lookup.REMEMBERED_SCOPES + 5):
        replies.add(Scope(str(i)), TEXT[:20])
    assert sum(bool(replies.of(Scope(str(i)))) for i in range(99)) == lookup.REMEMBERED_SCOPES
    for i, length in enumerate([900] * 80 + [99_999, 900]):
        replies.add(Scope(), latest := random_tokens(length, i, 50_000))
        assert len(replies.of(Scope()).tokens) <= lookup.REMEMBERED_TOKENS
    assert guess_after(latest[-30:-10], replies=replies.of(Scope())).tokens == latest[-10:]


def seconds_with(lies, streams, drafter=True):
    """Simulated time, when a block costs a fifth of a step."""
    backend = FakeBackend(400, 32, 256, 128, rates=(1, 0.06), block=4, lies=lies)
    backend._context = lambda pages, n: backend._at(backend.memory, pages, n - 1)[1] if n else 0

    def speculation(backend, cache, cost):
        clock = lambda: 0.2 * backend.blocks  # noqa: E731
        return Speculator(cache, cost, DrafterRunner(backend, cost.fixed, clock))

    driver = Driver(backend, speculation=speculation if drafter else None)
    length = 1500 if streams == 1 else 150
    driver.run(*(request_for([i], length, Sampling(seed=i)) for i in range(streams)))
    return len(driver.steps) + 0.06 * driver.computed + 0.2 * backend.blocks


@pytest.mark.slow
@pytest.mark.parametrize("streams", [1, 32])
def test_a_useless_drafter_costs_almost_nothing_however_sure_it_is(streams):
    assert seconds_with(1.0, streams) < 1.02 * seconds_with(1.0, streams, drafter=False)


def test_a_good_drafter_is_used():
    assert seconds_with(0.1, 1) < 0.45 * seconds_with(0.1, 1, drafter=False)


def test_without_a_likely_draft_the_next_step_still_starts_before_the_last_is_read():
    backend = FakeBackend(rates=(1, 0.9))
    driver = Driver(backend, speculation=speculate)
    driver.run(request_for([0], 300))
    assert sum(step.chunks[0].tokens == [~0] for step in driver.steps[-100:]) > 90
