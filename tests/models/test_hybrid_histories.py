"""Random histories on the real kernels, with 8-bit weights and KV, in a cache that is too small.

They mix choices, scores, grammars, images, MTP drafts, clients that leave, purges and restarts.
"""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from llguidance import LLMatcher

from benchmarks.memory_tier import MemoryTier
from rorqual.backends.opening import open_backend
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling, Scope
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.engine.sequence import ImageEmbedding
from rorqual.models import Checkpoint, load_model
from tests.checkpoints import write_tiny
from tests.driving import (
    Driver,
    drafting,
    patient_grammars,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.engine.test_erasure import ANN, erase_ann
from tests.engine.test_histories import known, store_over
from tests.models.multimodal.tiny import write_case
from tests.models.test_mtp import write_with_head

pytestmark = pytest.mark.slow

GRAMMAR = LLMatcher.grammar_from_regex("([a-f]{3}-forced-){9}")
PLACES = range(60, 72)  # Of an image, across the end of a page.
SEEDS = range(2)
# Each family's writer, and how its images are placed if it takes any.
CASES = {
    "qwen3_5_moe_text": (lambda *args: write_with_head(*args)[0], None),
    "qwen3_5": (write_case, {"columns": 4}),
    "gemma4 large": (write_case, {"bidirectional": True}),
    "qwen4_exp_text": (write_tiny, None),
    "nemotron_h": (write_tiny, None),
    "lfm3": (write_tiny, None),
}


def draw_call(rng, earlier, placement):
    """Give a call's requests, which mostly go on from an earlier one, and their images."""
    before = rng.choice([[], *earlier[-6:]])
    kept = rng.choice([len(before), rng.randint(0, len(before))])
    prompt = before[: min(kept, 200)] + random_tokens(rng.choice([1, 9, 80]), rng.random())
    images = []
    if placement and len(prompt) > PLACES.stop:
        kind = rng.choice([1, 1, 1, 2])
        rows = np.random.default_rng(kind).standard_normal((len(PLACES), 128), np.float32)
        images.append(ImageEmbedding(bytes([kind]), PLACES, rows, **placement))
    fields = {
        "id": str(rng.random()),
        "scope": rng.choice([Scope(), Scope(), ANN]),
        "score_prompt": not images and rng.random() < 0.15,
        "grammar": GRAMMAR if rng.random() < 0.2 else None,
    }
    # The bias makes replies that drafters guess now and then.
    sampling = Sampling(seed=rng.randrange(2), logit_bias={7: 9, 8: 8})
    choices = [replace(sampling, choice=i) for i in range(rng.choice([1, 1, 3]))]
    return [request_for(prompt, rng.choice([1, 9, 45]), each, **fields) for each in choices], images


def serve(rng, driver, earlier, placement):
    served = []
    for _ in range(45):
        if (action := rng.random()) < 0.15:
            requests, images = draw_call(rng, earlier + [known(r) for r, _ in served], placement)
            served += [(driver.add(request, images), images) for request in requests]
        elif action < 0.2 and served:
            driver.scheduler.cancel(rng.choice(served[-4:])[0].sequence)
        elif action < 0.22:
            erase_ann(driver)
        else:
            driver.step(rng.choice([1, 6]))
    driver.run()
    earlier += [known(reply) for reply, _ in served]
    return served


@pytest.mark.parametrize("case", CASES)
def test_every_reply_has_the_bits_of_one_served_alone(case, tmp_path):
    write, placement = CASES[case]
    model = load_model(Checkpoint.open(str(folder := write(tmp_path, case))))
    head = model.mtp_head() if hasattr(model, "mtp_head") else None
    options = EngineOptions(kv="q8", threads=1, memory=2**25)
    vocabulary, hits = GrammarVocabulary((folder / "tokenizer.json").read_text, 2), 0
    with (
        closing(open_backend(model, options, head)) as backend,
        patient_grammars(vocabulary, 320) as grammars,
    ):
        for rng in map(random.Random, SEEDS):
            tier, earlier, served = MemoryTier(), [], []
            for _ in range(2):
                limits = {"pages": rng.choice([14, 40]), "step_tokens": rng.choice([37, 512])}
                if backend.limits.recurrent_blocks:
                    limits["recurrent_blocks"] = rng.choice([3, 6, 20])
                with closing(store := store_over(tier)):
                    drafts = drafting(verify_up_to(7))
                    driver = Driver(backend, 1e9, store, grammars, drafts, step_logits=12, **limits)
                    served += serve(rng, driver, earlier, placement)
                assert not any(kind.pool.held for kind in driver.loop.state.kinds if kind.pool)
            for reply, images in served:
                alone = Driver(backend, grammars=grammars)
                cold = alone.add(reply.sequence.request, images)
                alone.run()
                assert reply.tokens == cold.tokens[: None if reply.reason else len(reply.tokens)]
                assert reply.scores == cold.scores or reply.cached is None
                hits += bool(reply.cached)
    assert hits > 3
