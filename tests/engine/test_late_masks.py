"""Random histories in which masks come late, beside tenants, windows, drafts and preemption."""

import random

import pytest

from rorqual.core.request import Sampling, Scope
from rorqual.engine.sequence import Sequence
from tests.driving import Driver, Reply, drafting, random_tokens, request_for, verify_up_to
from tests.engine.fake_backend import VOCAB_SIZE, FakeBackend, expected_ids

KINDS = {
    "plain": lambda window: {},
    "windows": lambda window: {"window": window},
    "replay": lambda window: {"window": window, "replayed": window},
    "recurrent": lambda window: {"states": 2 * window},
}


class Tardy:
    """A constraint that allows every token, and often takes some steps to say so."""

    def __init__(self, rng):
        self.rng, self.probation, self.arrived, self.asked, self.late = rng, 0, True, False, 0

    @property
    def slow(self):
        return self.probation > 0

    @property
    def ready(self):
        self.arrived = self.arrived or self.rng.random() < 0.4
        return self.arrived

    def take(self, token):
        pass

    def request_mask(self):
        self.probation, self.arrived, self.asked = max(self.probation - 1, 0), False, True

    def request_preview(self, drafts):
        self.asked = True

    def forced(self):
        return []

    def allows(self, token):
        return True

    def masks(self, needed_at):
        if self.asked and not self.slow and self.rng.random() < 0.3:
            self.probation, self.late = 2, self.late + 1
            return None
        return [b"\x0f"]


def add_call(rng, driver, name, opening):
    length = rng.randint(1, min(45, driver.context - 2))
    prompt = rng.choice([opening[:length], random_tokens(length, rng.random(), VOCAB_SIZE)])
    scope, max_tokens, constrained = (
        Scope(rng.choice("abc")),
        rng.randint(0, 25),
        rng.random() < 0.6,
    )
    for _ in range(rng.choice([1, 1, 3, 8])):
        sampling = Sampling(seed=rng.randrange(10**9))
        request = request_for(prompt, max_tokens, sampling, id=name, scope=scope)
        sequence = Sequence(request, driver.context, Tardy(rng) if constrained else None)
        driver.scheduler.add(sequence)
        driver.replies[sequence] = Reply(sequence)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_replies_are_right_and_nothing_stalls_or_leaks(kind):
    late = preemptions = 0
    for seed in range(20):
        rng = random.Random(seed)
        sizes = rng.choice([16, 24, 60]), 4, rng.choice([16, 64]), rng.choice([2, 4, 16])
        extras = KINDS[kind](rng.choice([3, 6, 9]))
        extras |= {"window_pages": rng.choice([10, 16, 40])} if "window" in extras else {}
        backend = FakeBackend(*sizes, block=3, lies=0.3, **extras)
        speculation = rng.choice([None, drafting(verify_up_to(3))])
        driver = Driver(backend, rng.choice([1e9, 1.3]), speculation=speculation)
        for call in range(rng.randint(3, 10)):
            add_call(rng, driver, str(call), random_tokens(50, seed, VOCAB_SIZE))
            driver.step(rng.randint(0, 8))
        for _ in range(8000):
            if driver.loop.idle_timeout is not None or driver.scheduler.waiting:
                driver.step()
        for sequence, reply in driver.replies.items():
            assert (reply.ids, reply.reason) == (
                expected_ids(sequence.request, driver.context),
                "length",
            )
            late += sequence.constraint.late if sequence.constraint else 0
        assert driver.pool.held == driver.window_pool.held == 0
        preemptions += driver.scheduler.preemptions
    assert min(late, preemptions) > 50
