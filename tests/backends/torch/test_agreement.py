"""The torch back end against the CPU back end, beyond the plain text of the family table."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from rorqual import LLM
from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.backends.torch import operations
from rorqual.backends.torch.device import open_device
from rorqual.core.request import Sampling
from tests.backends.torch.opening import distances, on_cpu, on_torch
from tests.backends.torch.queued import Queued
from tests.checkpoints import write_tiny
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.ggufs import describe, random_blocks, write
from tests.models.v41.comparing import TOLERANCE
from tests.models.v41.tiny import TINY_VISION, write_v41
from tests.pictures import drawn, parts

OPTIONS = {"device": "cpu", "weights": "stored", "store": "none", "memory": "16M", "threads": 1}
PROMPT = random_tokens(40)
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def pair(tiny_dense):
    return on_torch(tiny_dense), on_cpu(tiny_dense)


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41"), floats=True, vision=TINY_VISION)


def test_it_samples_the_same_tokens_from_the_same_seeds(pair):
    samplings = [
        Sampling(seed=-5, choice=3),
        Sampling(seed=2**64 - 1, temperature=1.7, top_k=2**40),
        Sampling(top_k=7, top_p=0.8),
        Sampling(top_p=0.0),
        Sampling(min_p=0.1, logit_bias={5: 4.0, 319: 5.0}),
        Sampling(temperature=0, repetition_penalty=0.3),
        Sampling(temperature=1e-7, presence_penalty=-2, frequency_penalty=0.4),
    ]
    requests = [
        request_for(random_tokens(5 + i, i), 25, each, logprobs=[None, 0, 20][i % 3])
        for i, each in enumerate(samplings)
    ]
    for ours, theirs in zip(*(Driver(each).run(*requests) for each in pair), strict=True):
        assert ours.ids == theirs.ids
        first, expected = ours.tokens[0], theirs.tokens[0]
        assert first.logprob == pytest.approx(expected.logprob, abs=1e-3)
        assert dict(first.top) == pytest.approx(dict(expected.top), abs=1e-3)
        assert list(dict(first.top)) == list(dict(expected.top))


@pytest.mark.slow
def test_penalties_agree_under_drafts_preemption_scoring_and_resuming(pair):
    ours, theirs = pair
    few = dict.fromkeys([5, 6, PROMPT[0]], 100.0)  # Their counts decide whose turn it is.
    request = request_for(PROMPT[:20], 20, replace(GREEDY, frequency_penalty=2, logit_bias=few))
    expected = alone(theirs, request)
    driver = Driver(Adversary(ours, expected), speculation=drafting(verify_up_to(3)))
    assert driver.run(request)[0].ids == expected.ids
    assert driver.drafts("drafter").accepted > 0

    driver = Driver(ours, pages=3)
    scored, resumed = replace(request, score_prompt=True), replace(request, output=expected.ids[:5])
    other = request_for(PROMPT[20:], 20, request.sampling)
    assert driver.run(other, scored)[1].ids == expected.ids
    assert driver.scheduler.preemptions > 0
    assert alone(ours, resumed).ids == expected.ids[5:]


def test_masks_arrive_after_the_forward_pass_and_tokens_carry_on(pair):
    def tokens(backend):
        chunks = [Chunk([5, 6], 0, [0]), Chunk([7], 0, [1])]
        first = backend.launch(
            Step(chunks, [LogitsRequest(1, Sampling(), masked=True), LogitsRequest(2, GREEDY)])
        )
        first.allow([bytes(30) + b"\x06" + bytes(9), b""])
        carried = [Chunk([~1], 1, [1]), Chunk([~0], 2, [0])]
        second = backend.launch(Step(carried, [LogitsRequest(0, GREEDY), LogitsRequest(1, GREEDY)]))
        return [token.id for each in (first, second) for token in each.wait().tokens]

    ours, theirs = map(tokens, pair)
    assert ours == theirs
    assert ours[0] in (241, 242)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_an_8_bit_cache(family, tmp_path):
    """The two back ends round their bytes in different ways, and lose about as much."""
    folder, request = write_tiny(tmp_path, family), request_for(PROMPT, 0, score_prompt=True)
    ours, wide = (alone(on_torch(folder, kv=kv), request).scores for kv in ("q8", "f16"))
    theirs = alone(on_cpu(folder, kv="q8"), request).scores
    assert 0 < np.median(distances(ours, wide)) < np.median(distances(theirs, wide))


@pytest.mark.parametrize("family", ["deepseek_v3-fp8", "gpt_oss-mxfp4"])
def test_plain_pytorch_in_bf16_as_on_an_accelerator(family, tmp_path):
    device = open_device("cpu")
    device.operand = lambda stored: stored
    folder, request = write_tiny(tmp_path, family), request_for(PROMPT, 0, score_prompt=True)
    narrow, wide = (alone(on_torch(folder, each), request).scores for each in (device, None))
    assert 1e-3 < np.median(distances(narrow, wide)) < 5e-2


@pytest.mark.slow
@pytest.mark.parametrize("replay", ["off", "decoder", "both"])
def test_v41_agrees_in_chunks_and_after_a_hit(v41, replay, monkeypatch):
    monkeypatch.setattr(operations, "_MOST_SCORES", 1)  # So that rows are scored a few at a time.

    def replies(backend):
        driver = Driver(backend, step_tokens=45)
        for seed in range(6):
            prompt = random_tokens(75, seed)
            [first] = driver.run(request_for(prompt, 4, GREEDY))
            [hit] = driver.run(request_for(prompt[:67] + prompt[:9], 2, GREEDY))
            yield first.tokens + hit.tokens

    both = (replies(each(v41, replay=replay)) for each in (on_torch, on_cpu))
    # In many prompts, float32 noise tips some value of FP4. A fault would show in every one.
    assert min(distances(*each).max() for each in zip(*both, strict=True)) < TOLERANCE


def blocks_of(backend):
    """The first block that is drafted for each of a few prompts."""
    draft, blocks = backend.draft, {}

    def watched(anchors):
        for anchor, block in zip(anchors, drafted := draft(anchors), strict=True):
            blocks.setdefault(anchor.sampling.seed, block)
        return drafted

    backend.draft = watched
    requests = (request_for(random_tokens(30 + i, i), 9, Sampling(seed=i)) for i in range(5))
    Driver(backend, speculation=drafting(verify_up_to(4))).run(*requests)
    return [blocks[seed] for seed in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize("own", [True, False], ids=["V4.1's", "a separate one"])
def test_a_drafter_proposes_the_same_blocks(own, v41, tiny_dense, drafter, monkeypatch):
    monkeypatch.setattr("rorqual.backends.cpu.drafting._WEIGHTS", "stored")
    folder, draft = (v41, None) if own else (tiny_dense, drafter)
    ours, theirs = (blocks_of(each(folder, draft=draft)) for each in (on_torch, on_cpu))
    alike = [
        a.tokens == b.tokens and a.confidences == pytest.approx(b.confidences, abs=1e-3)
        for a, b in zip(ours, theirs, strict=True)
    ]
    assert sum(alike) >= (3 if own else 5)


@pytest.mark.slow
def test_pages_without_the_drafters_context_are_out_of_its_sight(tiny_dense, drafter):
    backend = on_torch(tiny_dense, Queued(open_device("cpu")), draft=drafter)
    backend.launch(Step([Chunk(random_tokens(100), 0, [4, 2, 0, 1])])).wait()
    copier = backend._opened.copier
    assert copier.drafts_from([4, 2, 0]) == 0
    backend.lack_drafts([2])
    assert copier.drafts_from([4, 2, 0]) == 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny_vlm", "v41"])
def test_images_give_the_logprobs_of_the_cpu_back_end(name, request):
    def logprobs(backend):
        with LLM(request.getfixturevalue(name), backend=backend, **OPTIONS) as llm:
            chats = (
                [{"role": "user", "content": parts("a", drawn(seed=s), "?")}] for s in range(4)
            )
            replies = [llm.chat(each, max_tokens=1, temperature=0, logprobs=5) for each in chats]
        return np.array([list(dict(each.top_logprobs[0]).values()) for each in replies])

    ours, theirs = logprobs("torch"), logprobs("cpu")
    apart = np.abs(ours - theirs).max(1)
    assert (apart.min() if name == "v41" else apart.max()) < 5e-3
    assert np.abs(ours - np.roll(theirs, 1, 0)).max(1).min() > 2e-2


def test_a_gguf_file_of_mixed_types_gives_the_bits_of_its_floats(tiny_moe, tmp_path):
    settings, tensors = describe(tiny_moe)
    kinds = {"blk.0.attn_q.weight": "Q8_0", "blk.1.ffn_down_exps.weight": "Q4_0"}
    blocks = {name: (k, random_blocks(k, tensors[name].shape, 0, 0.1)) for name, k in kinds.items()}
    floats = {n: gguf.dequantize(b, gguf.GGMLQuantizationType[k]) for n, (k, b) in blocks.items()}
    files = (
        write(tmp_path / f"{i}.gguf", settings, tensors | t) for i, t in enumerate([blocks, floats])
    )
    ours, expected = (alone(on_torch(file), request_for(random_tokens(9), 2)) for file in files)
    assert ours.tokens == expected.tokens
