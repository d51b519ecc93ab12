"""A budget for reasoning holds to the bit when a request changes worker."""

import pytest

from rorqual.core.request import Sampling
from rorqual.engine.reasoning import ReasoningTracker
from tests.distributed.fleets import Fleet, opener, served_alone
from tests.driving import CLOSING, budget_of, random_tokens, request_for

pytestmark = pytest.mark.slow


def budgeted(tokens):
    sampling = Sampling(seed=3, frequency_penalty=1, logit_bias={CLOSING[-1]: -100})
    return request_for(random_tokens(100), 60, sampling, reasoning_budget=budget_of(tokens))


@pytest.mark.parametrize("tokens", [0, 30])
async def test_a_closing_survives_a_handoff(tiny_dense, tokens):
    """With no budget at all, the prefill worker writes the closing's first token."""
    engine, request = opener(tiny_dense), budgeted(tokens)
    async with Fleet("prefill", "decode", engine=engine) as fleet:
        reply = await fleet.ask(request)
        assert fleet.moves == {"handoff": 1}
    assert reply.tokens == (await served_alone(engine(), request)).tokens
    assert reply.ids.index(CLOSING[-1]) < max(tokens, len(CLOSING))


async def test_a_closing_survives_a_worker_that_fails_in_the_middle_of_it(tiny_dense, monkeypatch):
    engine, request = opener(tiny_dense), budgeted(30)
    cold = await served_alone(engine(), request)
    take, failures = ReasoningTracker.take, []

    def fail_once(tracker, token):
        if token == CLOSING[-1] and not failures:
            failures.append(token)
            raise RuntimeError("the worker broke")
        take(tracker, token)

    monkeypatch.setattr(ReasoningTracker, "take", fail_once)
    async with Fleet("all", "all", engine=engine) as fleet:
        reply = await fleet.ask(request)
        assert fleet.moves["failover"] == len(failures) == 1
    assert reply.tokens == cold.tokens
