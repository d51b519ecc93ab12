"""A new kind of state needs no change to the scheduler. Recurrent state stands as the example."""

import random
from collections import Counter

import pytest

from rorqual.engine.cache.block_pool import NONE, SnapshotPool
from rorqual.engine.cache.kind import Resume, SnapshotKind
from rorqual.engine.cache.state import ModelState
from tests.driving import Driver, drafting, verify_up_to
from tests.engine.fake_backend import FakeBackend, expected_ids, state_of
from tests.engine.test_scheduler import random_request


class Recurrent(SnapshotKind):
    """One hash for all of a sequence's tokens. It cannot be cut back, so hits end at snapshots."""

    part = "recurrent"

    def __init__(self, context, counts):
        self.pool, self.context, self.counts = SnapshotPool(1000), context, counts
        self.size, self.states, self.snapshots = context.pool.page_tokens, {}, {}
        context.pool.on_discard.append(self.pool.forget)

    def find(self, sequence, prefix, latest):
        pages = prefix.shared[: latest // self.size]
        ends = [end for end, page in enumerate(pages, 1) if self.pool.of(page) != NONE]
        return Resume(max(ends, default=0) * self.size, latest)

    def begin(self, sequence, prefix, resume, step):
        pages = prefix.shared[: resume.position // self.size]
        state = self.snapshots[self.pool.of(pages[-1])] if pages else 0
        self.states[sequence] = (resume.position, state)
        self.counts["resumed"] += resume.position > 0

    def describe(self, sequence, chunk):
        # Only the token that a launched step is sampling may lie between the state and a chunk.
        if chunk.tokens and chunk.start:
            assert 0 <= chunk.start - self.states[sequence][0] <= 1

    def commit(self, sequence):
        position, state = self.states[sequence]
        assert position <= sequence.committed
        for end in range(position + 1, sequence.committed + 1):
            state = hash((state, sequence.tokens[end - 1]))
            if end % (2 * self.size) == 0:
                page = self.context.tables[sequence].pages[end // self.size - 1]
                self.snapshots[block := self.pool.allocate()] = state
                self.pool.attach(page, block)
                self.pool.keep([page])
                self.pool.release([block])
        self.states[sequence] = (sequence.committed, state)
        return []

    def release(self, sequence):
        position, state = self.states.pop(sequence)
        assert state == state_of(sequence.tokens[:position])


@pytest.mark.parametrize("window", [0, 3])
def test_recurrent_state_survives_hits_drafts_and_preemption(monkeypatch, window):
    counts = Counter()

    def with_recurrent_state(backend):
        state = ModelState(backend)
        state.kinds.append(Recurrent(state.context, counts))
        state.block_bytes["recurrent"] = 1
        return state

    monkeypatch.setattr("rorqual.engine.loop.ModelState", with_recurrent_state)
    for seed in range(60):
        rng = random.Random(seed)
        backend = FakeBackend(
            30, 2, 12, 4, window=window, window_pages=8 * window, block=5, lies=0.3
        )
        driver = Driver(backend, speculation=rng.choice([None, drafting(verify_up_to(6))]))
        replies = []
        for _ in range(12):
            earlier = [each.sequence.tokens[: each.sequence.known] for each in replies]
            replies.append(driver.add(random_request(rng, earlier, driver.context)))
            driver.step(rng.randrange(6))
        driver.run()
        for reply in replies:
            assert reply.ids == expected_ids(reply.sequence.request, driver.context), seed
        assert not driver.loop.state.kinds[-1].states
        counts["preempted"] += driver.scheduler.preemptions
        counts["rejected"] += sum(d.verified - d.accepted for d in driver.loop.stats().drafts)
    assert min(counts["resumed"], counts["preempted"], counts["rejected"]) > 20
