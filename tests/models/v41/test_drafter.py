"""The blocks that the built-in drafter proposes while it serves, against the plain reference."""

from types import SimpleNamespace

import numpy as np
import pytest

from rorqual.backends.cpu import CpuBackend
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.driving import Driver, drafting, random_tokens, request_for, verify_up_to
from tests.models.v41.comparing import TOLERANCE

PROMPTS = [random_tokens(22, seed) for seed in range(6)]
POSITIONS = range(23, 27)  # Of the anchors. The window of 24 fills, and then slides.


def serve(folder):
    """The sequences, and each one's tokens and confidences at each position."""
    model, blocks = load_model(Checkpoint.open(str(folder))), {}
    backend = CpuBackend(
        model, EngineOptions(weights="stored", memory=1 << 24, replay="off"), model.drafter
    )
    draft = backend.draft

    def watched(anchors):
        drafted = draft(anchors)
        blocks.update(zip([(a.sampling.seed, a.position) for a in anchors], drafted, strict=True))
        return drafted

    backend.draft = watched
    requests = (request_for(p, 12, Sampling(temperature=0, seed=i)) for i, p in enumerate(PROMPTS))
    replies = Driver(backend, speculation=drafting(verify_up_to(5))).run(*requests)
    table = [[blocks[i, position] for position in POSITIONS] for i in range(len(PROMPTS))]
    return SimpleNamespace(
        sequences=np.hstack([PROMPTS, [reply.ids for reply in replies]])[:, : POSITIONS.stop],
        tokens=np.array([[block.tokens for block in row] for row in table]),
        confidences=np.array([[block.confidences for block in row] for row in table]),
    )


@pytest.fixture(scope="module")
def ours(whole_v41):
    """Without the rounding of its weights to 8 bits, which would hide small faults."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rorqual.backends.cpu.drafting._WEIGHTS", "stored")
        return serve(whole_v41)


@pytest.fixture(scope="module")
def expected(ours, plain):
    _, entering = plain.run(ours.sequences)

    def drafts(**mistake):
        each = (plain.draft(entering, ours.sequences[:, p], p, **mistake) for p in POSITIONS)
        return [np.stack(part, 1) for part in zip(*each, strict=True)]

    return drafts


def distances(ours, confidences):
    """For each prompt. In some, float32 noise tips a value of FP8 or FP4, as in the backbone."""
    return abs(ours.confidences - confidences).max((1, 2))


def test_tokens_and_confidences_agree(ours, expected):
    tokens, confidences = expected()
    untipped = distances(ours, confidences) < TOLERANCE
    assert untipped.any()
    np.testing.assert_array_equal(ours.tokens[untipped], tokens[untipped])


@pytest.mark.parametrize(
    "mistake",
    [{"wider": 1}, {"wider": -1}, {"later": 1}, {"markov": 1.05}, {"causal": True}],
    ids=str,
)
def test_the_comparison_notices_a_slightly_wrong_drafter(ours, expected, mistake):
    assert distances(ours, expected(**mistake)[1]).min() > 100 * TOLERANCE


def test_in_8_bits_it_mostly_drafts_the_same(whole_v41, expected):
    rounded, (tokens, confidences) = serve(whole_v41), expected()
    assert np.mean(rounded.tokens[..., 0] == tokens[..., 0]) > 0.8
    assert np.median(abs(rounded.confidences - confidences)[..., 0]) < 0.02
