"""Random histories over a store, with windows, replay, drafts, images and restarts."""

import random
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.memory_tier import MemoryTier
from rorqual.core.request import Scope
from rorqual.engine.sequence import ImageEmbedding
from rorqual.store.catalog import Catalog
from rorqual.store.faults import Faults
from rorqual.store.store import Store
from rorqual.store.tier_io import TierIo
from tests.driving import Driver, drafting, random_tokens, request_for, verify_up_to
from tests.engine.fake_backend import FakeBackend, expected_ids
from tests.engine.test_scheduler import random_request

IMAGE = 3  # A token that may stand for either of two images, or for itself.
SEEDS = range(5)
SPAN = 7


def random_pictures(rng, request):
    positions = [at for at, token in enumerate(request.prompt) if token == IMAGE and at % 8 == 0]
    kinds = {at: rng.choice([1] * 9 + [2]) for at in positions}
    return [ImageEmbedding(bytes([kind]), [at], [100 + kind]) for at, kind in kinds.items()]


def random_spans(rng, request):
    """Images of several tokens, which see each other."""
    return [
        ImageEmbedding(
            each.digest, range(at, at + SPAN), list(each.rows) * SPAN, bidirectional=True
        )
        for each in random_pictures(rng, request)
        if (at := each.positions[0]) + SPAN <= len(request.prompt) and not request.score_prompt
    ]


def serve_and_check(rng, driver, earlier, totals, random_pictures=random_pictures):
    replies, cancelled = [], []
    for _ in range(50):
        if (action := rng.random()) < 0.25:
            request = random_request(rng, earlier + [known(r) for r, _ in replies], driver.context)
            request = replace(request, max_tokens=request.max_tokens % 40)
            pictures = random_pictures(rng, request)
            replies.append((driver.add(request, pictures), pictures))
        elif action < 0.32 and replies:
            cancelled.append(rng.choice(replies[-4:])[0].sequence)
            driver.scheduler.cancel(cancelled[-1])
        else:
            driver.step()
            time.sleep(0)  # So that transfers end in mid-history too.
    driver.run()

    for reply, pictures in replies:
        expected = expected_ids(reply.sequence.request, driver.context, pictures)
        assert reply.ids == expected[: len(reply.ids) if reply.sequence in cancelled else None]
        earlier.append(known(reply))
    assert driver.pool.held == driver.window_pool.held == 0
    pool = driver.pool
    assert len({pool.allocate() for _ in range(pool.capacity)}) == pool.capacity
    assert driver.window_pool.idle == 0
    totals["rebuilt"] += sum(chunk.kept > chunk.start for s in driver.steps for chunk in s.chunks)
    totals["loaded"] += driver.loop.stats().tiers[1].hit_tokens


def known(reply):
    return reply.sequence.ids(0, reply.sequence.known)


def store_over(tier):
    faults = Faults(tier.location)
    catalog = Catalog(tier, faults, size=None, daily_writes=None)
    return Store([TierIo(tier, catalog, faults, None, None)])


def run_history(seed, replay, totals):
    rng = random.Random(seed)
    window, reads = rng.choice([2, 3, 7]), rng.choice([1, 3, 8])
    sizes = rng.choice([12, 30, 50]), rng.choice([1, 2, 4]), reads + rng.choice([0, 5, 50]), reads
    earlier, tier = [], MemoryTier()
    for _ in range(3):
        backend = FakeBackend(
            *sizes,
            window=window,
            window_pages=rng.choice([8, 12, 20, 99]),
            replayed=0 if replay == "off" else window,
            approximate=replay == "both",
            block=rng.choice([0, 5]),
            lies=0.3,
        )
        store = store_over(tier)
        try:
            speculation = rng.choice([None, drafting(verify_up_to(6))])
            driver = Driver(backend, rng.choice([0.1, 1e9]), store, speculation=speculation)
            serve_and_check(rng, driver, earlier, totals)
        finally:
            store.close()
        for record in tier.list("records/"):
            if random.Random(record.name).random() < 0.03:
                tier.delete(record.name)


@pytest.mark.slow
@pytest.mark.parametrize("replay", ["off", "decoder", "both"])
def test_replies_are_right_and_nothing_leaks(replay):
    totals = Counter()
    for seed in SEEDS:
        run_history(seed, replay, totals)
    assert min(totals["loaded"], totals["rebuilt"]) > 0


@pytest.mark.parametrize("window_pages", [10, 14, 99])
def test_no_chunk_ends_among_tokens_that_see_each_other(window_pages):
    totals = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        backend = FakeBackend(60, 2, rng.choice([10, 30]), 3, window=5, window_pages=window_pages)
        driver = Driver(backend, rng.choice([0.1, 1e9]), store := store_over(MemoryTier()))
        with closing(store):
            serve_and_check(rng, driver, [], totals, random_spans)
        for chunk in (chunk for step in driver.steps for chunk in step.chunks):
            shown = {at for first, end in chunk.image_spans for at in range(first, end)}
            own = {at - chunk.start for at in shown if at >= chunk.start}
            assert own == chunk.embeddings.keys()
            assert all(end - first == SPAN for first, end in chunk.image_spans)
            totals["spans"] += len(chunk.image_spans)
    assert totals["spans"] > 20


def test_a_flood_of_short_prompts_leaves_a_long_span_its_turn():
    driver = Driver(FakeBackend(step_tokens=32, step_logits=8, window=5, window_pages=200))
    span = ImageEmbedding(b"a", range(24), [100] * 24, bidirectional=True)
    reply = driver.add(request_for([IMAGE] * 25, 1), [span])
    for number in range(20):
        short = request_for(random_tokens(14, number, 3), 1, id=str(number), scope=Scope("other"))
        driver.add(short)
        driver.step()
    assert reply.reason == "length"
