"""A checkpoint's own MTP head drafts by default, as a plain reference does, and changes no bit.

transformers drops these heads. So the reference is one more of its decoder layers, fed as vLLM
feeds the head.
"""

import asyncio
import copy
import logging
from contextlib import closing
from functools import cache

import pytest
import safetensors.torch
import torch
import transformers

from rorqual.backends import opening
from rorqual.backends.step import Anchor, Chunk, Step
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.engine import Engine
from rorqual.models import Checkpoint, load_model
from rorqual.models.mtp import DEEPSEEK, QWEN, Names
from tests.checkpoints import FAMILIES, write_tiny
from tests.driving import Driver, alone, drafting, random_tokens, request_for, verify_up_to
from tests.store.serving import Host

pytestmark = pytest.mark.slow

NAMES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN,
    "qwen3_next": QWEN,
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": DEEPSEEK,
    "glm4_moe_lite": DEEPSEEK,
}
GREEDY = Sampling(temperature=0)
PROMPT = random_tokens(75)


def write_with_head(folder, family):
    """Write a model, and take its head's layer from a model of one more layer, which attends."""
    count = FAMILIES[family]["num_hidden_layers"]
    longer = {"num_hidden_layers": count + 1}
    for name, last in (("layer_types", "full_attention"), ("mlp_layer_types", "sparse")):
        if name in FAMILIES[family]:
            longer[name] = [*FAMILIES[family][name], last]
    donor = write_tiny(folder / "donor", family, seed=1, dtype="float32", **longer)
    file = write_tiny(folder / "model", family, dtype="float32") / "model.safetensors"
    weights, generator = safetensors.torch.load(file.read_bytes()), torch.Generator().manual_seed(2)
    names = Names(*(each.format(f"model.layers.{count}") for each in NAMES[family]))
    for name, weight in safetensors.torch.load_file(donor / "model.safetensors").items():
        if f".layers.{count}." in name:
            weights[names.layer + name.partition(f".layers.{count}")[2]] = weight
    own = [torch.randn(128, 256, generator=generator) / 16]
    own += [0.3 * torch.randn(128, generator=generator) + (NAMES[family] != QWEN) for _ in range(3)]
    weights |= {f"{name}.weight": weight for name, weight in zip(names[1:], own, strict=True)}
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    return folder / "model", donor, own


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: write_with_head(tmp_path_factory.mktemp(family), family))


@torch.inference_mode()
def reference_logprobs(folder, donor, own, tokens, drafts):
    """Give the head's log-probabilities for each draft, after the tokens and the earlier drafts."""
    model, other = (transformers.AutoModelForCausalLM.from_pretrained(f) for f in (folder, donor))
    projection, *gains = own
    of_embedding, of_hidden, last = (copy.deepcopy(model.model.norm) for _ in gains)
    for norm, gain in zip((of_embedding, of_hidden, last), gains, strict=True):
        norm.weight.data = gain
    # With every other layer passing its input on, the donor runs just the head's layer.
    for layer in other.model.layers[:-1]:
        layer.register_forward_hook(lambda _, args, out: args[0])
    other.model.norm = last
    states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
    before, ids, found = torch.cat([0 * states[:, :1], states], 1), list(tokens), []
    for draft in drafts:
        embedded = of_embedding(model.model.embed_tokens(torch.tensor([ids])))
        joined = torch.cat([embedded, of_hidden(before)], -1) @ projection.T
        final = other.model(inputs_embeds=joined).last_hidden_state[:, -1:]
        found.append(model.lm_head(final)[0, 0].log_softmax(0))
        before, ids = torch.cat([before, final], 1), [*ids, draft]
    return found


def open_with_head(folder, backend="cpu", **options):
    model = load_model(Checkpoint.open(str(folder)))
    options = EngineOptions(backend=backend, device="cpu", threads=1, memory=2**24, **options)
    return closing(opening.open_backend(model, options, model.mtp_head()))


@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "cpu") for family in NAMES), ("qwen3_5_text", "torch"), ("deepseek_v3", "torch")],
)
def test_drafts_are_those_of_the_reference(written, family, backend, monkeypatch):
    monkeypatch.setattr("rorqual.backends.drafts._LEAST_CHANCE", 0)
    monkeypatch.setattr("rorqual.backends.cpu.drafting._WEIGHTS", "stored")
    folder, *reference = written(family)
    with open_with_head(folder, backend, weights="stored") as opened:
        pages = [2, 0, 1]
        for start, end in [(0, 32), (32, 45), (45, 46), (46, 74)]:
            opened.launch(Step([Chunk(PROMPT[start:end], start, pages)])).wait()
        [block] = opened.draft([Anchor(PROMPT[74], 74, pages, GREEDY)])
    expected = reference_logprobs(folder, *reference, PROMPT, block.tokens)
    assert len(block.tokens) == 3
    for token, confidence, logprobs in zip(block.tokens, block.confidences, expected, strict=True):
        # States pass from token to token as bfloat16.
        assert logprobs[token] > logprobs.max() - 0.03
        assert confidence == pytest.approx(logprobs[token].exp().item(), rel=0.03)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_head_scores_the_lowest_ids_and_the_requests_own(written, backend, monkeypatch):
    monkeypatch.setattr("rorqual.backends.drafts._LEAST_CHANCE", 0)
    monkeypatch.setattr("rorqual.backends.drafts._LEAST_FREQUENT", 50)
    monkeypatch.setattr("rorqual.backends.cpu.drafting._WEIGHTS", "stored")
    (folder, *reference), own = written("qwen3_5_text"), range(200, 230)
    with open_with_head(folder, backend, weights="stored") as opened:
        opened.launch(Step([Chunk(PROMPT[:74], 0, [2, 0, 1])])).wait()
        [block] = opened.draft([Anchor(PROMPT[74], 74, [2, 0, 1], GREEDY, recent=own)])
    scored = sorted({*range(50), *own, PROMPT[74]})
    expected = reference_logprobs(folder, *reference, PROMPT, block.tokens)
    for token, confidence, logprobs in zip(block.tokens, block.confidences, expected, strict=True):
        chances = logprobs[scored].softmax(0)
        assert token in scored
        assert confidence == pytest.approx(chances.max().item(), rel=0.03)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm4_moe_lite"])
def test_drafts_change_no_bit_and_their_context_outlives_a_restart(written, family, tmp_path):
    # The bias makes replies that the head guesses now and then.
    request = request_for(random_tokens(200), 80, Sampling(seed=3, logit_bias={7: 9, 8: 8}))
    folder, speculation = written(family)[0], drafting(verify_up_to(3))
    with open_with_head(folder) as backend, open_with_head(folder) as restarted:
        cold = alone(backend, request)
        driver = Driver(backend, speculation=speculation, step_tokens=37)
        *_, reply = driver.run(request_for(random_tokens(30, 1), 40), request)
        assert reply.tokens == cold.tokens
        assert driver.drafts("drafter").verified > driver.drafts("drafter").accepted > 5
        counts = []
        for each in (backend, restarted):
            with Host(each, None, tmp_path).start(speculation=speculation) as run:
                [reply] = run.driver.run(request)
                counts.append((reply.cached > 0, run.driver.drafts("drafter")))
            assert reply.tokens == cold.tokens
    assert counts == [(False, counts[0][1]), (True, counts[0][1])]


def draft_block(folder, **options):
    async def ask(engine):
        return [e async for e in engine.generate(request_for(PROMPT, 9)) if isinstance(e, Token)]

    model = load_model(Checkpoint.open(str(folder)))
    with closing(Engine.open(model, EngineOptions(memory=2**24, **options))) as engine:
        assert len(asyncio.run(ask(engine))) == 9
        assert ("MTP and lookup drafts" in engine.info.summary) == bool(engine.limits.draft_block)
        return engine.limits.draft_block


def test_the_head_drafts_unless_another_source_is_named(written):
    folder = written("qwen3_5_text")[0]
    assert [draft_block(folder, draft=each) for each in (None, "lookup", "off")] == [3, 0, 0]


def test_a_model_whose_head_was_partly_dropped_is_served_without_it(tmp_path, caplog):
    file = write_with_head(tmp_path, "qwen3_5_text")[0] / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    del weights["mtp.layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, file)
    with caplog.at_level(logging.WARNING):
        assert draft_block(file.parent) == 0
    assert "mtp.layers.0.mlp.up_proj" in caplog.text
