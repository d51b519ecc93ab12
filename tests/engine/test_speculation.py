"""Whatever is drafted, replies keep their bits. Each test also shows that drafts were at work."""

import json
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from llguidance import LLMatcher

from rorqual import LLM
from rorqual.backends.step import RECENT, Anchor, Chunk, LogitsRequest, Step
from rorqual.core.errors import StartupError
from rorqual.core.request import Sampling
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.server.metrics import Metrics
from rorqual.server.registry.registry import ModelRegistry
from rorqual.train.layout import read_drafter
from tests import ggufs
from tests.checkpoints import SMOLLM2_135M, write_tiny
from tests.drafters import train_tiny
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    open_backend,
    patient_grammars,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.store.serving import Host, header_of

END = 2
EAGER = drafting(verify_up_to(9))
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "seeded": Sampling(temperature=0.7, top_p=0.9),
    "penalised": Sampling(temperature=0.3, repetition_penalty=1.1, frequency_penalty=0.2),
}
SCHEMA = {
    "type": "object",
    "properties": {
        "a_long_name": {"type": "string", "maxLength": 12},
        "kinds": {"type": "array", "items": {"enum": ["first", "second"]}, "maxItems": 4},
    },
    "required": ["a_long_name", "kinds"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def drafter(tiny_dense, tmp_path_factory):
    return train_tiny(tiny_dense, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module")
def backends(tiny_dense, drafter):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(open_backend(tiny_dense, draft=draft, threads=2))
            for name, draft in {"plain": None, "trained": str(drafter)}.items()
        }


@pytest.fixture(scope="module")
def grammars(tiny_dense):
    with patient_grammars(
        GrammarVocabulary((tiny_dense / "tokenizer.json").read_text, END), 320
    ) as it:
        yield it


def requests_of(sampling, count, **fields):
    # Replies cross pages, and the longest crosses one of attention's spans.
    lengths = [20, 230, 5, 61, 33, 9][:count]
    return [
        request_for(random_tokens(length, i), 70 - 7 * i, replace(sampling, seed=i), **fields)
        for i, length in enumerate(lengths)
    ]


def speculate(backends, source, requests, grammars=None, *, together=True):
    """The cold replies, the replies with drafts, and their driver."""
    cold = [alone(backends["plain"], request, grammars=grammars) for request in requests]
    backend = backends["trained" if source == "trained" else "plain"]
    if source == "adversarial":
        backend = Adversary(backend, *cold)
    driver = Driver(backend, grammars=grammars, speculation=EAGER)
    for reply in cold if source == "lookup" else ():  # It has seen each reply, but for some tokens.
        like = [7 if i % 11 == 10 else token for i, token in enumerate(reply.ids)]
        driver.run(request_for([9], len(like), output=like))
    replies = driver.run(*requests) if together else [driver.run(each)[0] for each in requests]
    assert driver.pool.held == 0
    return cold, replies, driver


@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("source", ["lookup", "trained", "adversarial"])
def test_drafts_change_no_bit(backends, source, sampling, together):
    requests = requests_of(SAMPLINGS[sampling], 6)  # A tiny drafter may miss all of one reply.
    cold, replies, driver = speculate(backends, source, requests, together=together)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in cold]
    counts = driver.drafts("lookup" if source == "lookup" else "drafter")
    assert counts.drafted >= counts.verified > counts.accepted > 0
    assert backends["trained"].numerics_id == backends["plain"].numerics_id


@pytest.mark.parametrize("stops", [frozenset([END]), frozenset()], ids=["stop token", "none"])
@pytest.mark.parametrize("sampling", ["greedy", "seeded"])
@pytest.mark.parametrize("source", ["lookup", "trained", "adversarial"])
def test_nor_with_a_grammar(backends, grammars, source, sampling, stops):
    schema = LLMatcher.grammar_from_json_schema(SCHEMA)
    requests = requests_of(SAMPLINGS[sampling], 5, grammar=schema, stop_tokens=stops)
    requests[3] = replace(requests[3], grammar=LLMatcher.grammar_from_regex("[a-f]{30}-end"))
    requests[4] = replace(requests[4], grammar=None)
    cold, replies, driver = speculate(backends, source, requests, grammars)
    assert [(r.tokens, r.reason) for r in replies] == [(r.tokens, r.reason) for r in cold]
    assert "stop" in [reply.reason for reply in replies[:4]]
    forced = driver.drafts("grammar")
    assert forced.verified == forced.accepted > 40


def test_steps_do_not_wait_for_a_grammar_that_forces_nothing(backends, grammars):
    free = LLMatcher.grammar_from_regex("[a-z]{60}-and-then-this")
    request = request_for([5, 6], 90, Sampling(seed=1), grammar=free)
    driver = Driver(backends["plain"], grammars=grammars, speculation=EAGER)
    [reply] = driver.run(request)
    assert reply.tokens == alone(backends["plain"], request, grammars=grammars).tokens
    assert sum(step.chunks[0].tokens == [~0] for step in driver.steps) > 25
    assert driver.drafts("grammar").accepted >= 10


def test_accepted_drafts_save_steps_and_are_cached(backends):
    [request] = requests_of(SAMPLINGS["seeded"], 1)
    _, [reply], driver = speculate(backends, "adversarial", [request])
    accepted = sum(each.accepted for each in driver.loop.stats().drafts)
    assert len(driver.steps) == len(reply.tokens) - accepted < 35
    follow_up = request_for([*request.prompt, *reply.ids, 7], 1)
    [second] = driver.run(follow_up)
    assert second.cached == len(follow_up.prompt) - 2
    assert second.tokens == alone(backends["plain"], follow_up).tokens


def test_the_store_gets_the_same_records_as_without_drafts(backends, tmp_path):
    requests = requests_of(SAMPLINGS["seeded"], 3)
    adversary = Adversary(backends["plain"], *(alone(backends["plain"], r) for r in requests))
    contents = []
    for name, backend, speculation in ("off", backends["plain"], None), ("on", adversary, EAGER):
        host = Host(backend, backends["plain"], tmp_path / name)
        with host.start(speculation=speculation) as run:
            run.driver.run(*requests)
        contents.append({path.name: header_of(path).sections for path in host.records()})
    assert len(contents[0]) == 3
    assert contents[0] == contents[1]


class Watched:
    def __init__(self, backend):
        self.backend, self.blocks = backend, []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def draft(self, anchors):
        self.blocks += (blocks := self.backend.draft(anchors))
        return blocks


def test_after_a_hit_or_a_restart_the_drafter_proposes_what_it_does_cold(
    backends, tiny_dense, drafter, tmp_path
):
    request = request_for(random_tokens(300), 30, SAMPLINGS["greedy"])

    def first_block(run):
        watched.blocks.clear()
        [reply] = run.ask_all(request)
        return reply.cached, watched.blocks[0]

    watched = Watched(backends["trained"])
    with Host(watched, backends["plain"], tmp_path).start(speculation=EAGER) as run:
        _, cold = first_block(run)
    with open_backend(tiny_dense, draft=str(drafter)) as restarted:
        watched = Watched(restarted)
        with Host(watched, backends["plain"], tmp_path).start(speculation=EAGER) as run:
            assert first_block(run) == (288, cold)
    watched = Watched(backends["trained"])
    with Host(watched, backends["plain"], tmp_path).start(speculation=EAGER, locations=()) as run:
        run.ask([*request.prompt[:200], 1], 1)
        assert first_block(run) == (200, cold)


def test_kv_that_was_stored_without_the_drafter_is_still_a_hit(backends, tmp_path):
    prompt, trained = random_tokens(300), backends["trained"]
    Host(backends["plain"], backends["plain"], tmp_path).hit(prompt)
    firsts = []
    for stale in (1, 2):  # What the pages held before must not count as context.
        Driver(trained).run(request_for(random_tokens(400, stale), 1))
        watched = Watched(trained)
        host = Host(watched, backends["plain"], tmp_path)
        assert host.hit(prompt, start={"speculation": EAGER}) == 288
        firsts.append(watched.blocks[0])
    assert firsts[0] == firsts[1]


def test_our_kernels_draft_what_the_trained_network_does(backends, tiny_dense, drafter):
    network, backend = read_drafter(drafter), backends["trained"]
    model = load_model(Checkpoint.open(str(tiny_dense)))
    tokens, positions = random_tokens(290), list(range(3, 280, 7))

    class Features:
        def forward(self, ops):
            layers = model.forward(ops).layers
            return [layers[i] for i in network.shape.target_layer_ids]

    features = np.concatenate(backend.load_encoder(Features(), 290, causal=True).run(tokens), 1)
    blocks, pages = [], list(range(10))
    for position in positions:
        backend.launch(Step([Chunk(tokens[:position], 0, pages)])).wait()
        anchor = Anchor(tokens[position], position, pages, SAMPLINGS["greedy"], recent=range(320))
        blocks += backend.draft([anchor])

    def disagreement(shift):
        """How far our drafts fall short of the network's best logit, and our confidences off."""
        anchors = torch.tensor(tokens)[positions]
        drafts = torch.tensor([block.tokens for block in blocks])
        previous = torch.cat([anchors[:, None], drafts[:, :-1]], 1)
        with torch.no_grad():
            states = network(torch.tensor(features), anchors, torch.tensor(positions) + shift)
            logits = network.base_logits(states) + network.markov_bias(previous)
            confidences = network.confidences(states, previous)
        short = logits.max(-1).values - logits.gather(-1, drafts[..., None])[..., 0]
        off = confidences - torch.tensor([block.confidences for block in blocks])
        return short.mean().item(), off.abs().mean().item()

    right, wrong = disagreement(0), disagreement(1)
    assert right[0] < 0.003  # Weights and activations have 8 bits on our side.
    assert right[1] < 0.003
    assert wrong[1] > 3 * right[1]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_drafter_scores_its_frequent_tokens_and_one_requests_own(
    tiny_dense, drafter, tmp_path, backend
):
    config = shutil.copytree(drafter, tmp_path / "d") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"frequent_tokens": [5, 70]}))
    options = {"backend": backend, "device": "cpu", "threads": 1, "memory": 2**24}
    with open_backend(tiny_dense, draft=str(config.parent), **options) as opened:
        opened.launch(Step([Chunk([5, 6, 7], 0, [page]) for page in (0, 1)])).wait()
        bare = Anchor(5, 3, [0], Sampling(seed=1))
        whole, few = opened.draft([replace(bare, pages=[1], recent=range(320)), bare])
        [enough] = opened.draft([replace(bare, recent=whole.tokens)])
    assert {*few.tokens} <= {5, 70}
    assert not {*whole.tokens} <= {5, 70}
    assert enough.tokens == whole.tokens


def test_the_engine_tells_the_drafter_a_requests_last_tokens(backends, monkeypatch):
    anchors, draft = [], backends["trained"].draft
    monkeypatch.setattr(backends["trained"], "draft", lambda a: anchors.extend(a) or draft(a))
    request = request_for(random_tokens(RECENT + 9), 3)
    [reply] = Driver(backends["trained"], speculation=EAGER).run(request)
    assert anchors[0].recent == [*request.prompt, reply.ids[0]][-RECENT:]


def test_a_head_that_skips_forbidden_rows_chooses_the_same_tokens(backends):
    def chosen(masks, logprobs):
        chunks = [Chunk([i + 3], 0, [i]) for i in range(len(masks))]
        samplings = (Sampling(seed=i, top_p=0.9) for i in range(len(masks)))
        reads = [LogitsRequest(*x, masked=True, logprobs=logprobs) for x in enumerate(samplings)]
        backends["plain"].launch(Step([Chunk([9], 0, [9])], reads[:1])).allow([b""])  # Stale rows.
        (launched := backends["plain"].launch(Step(chunks, reads))).allow(masks)
        return [token.id for token in launched.wait().tokens]

    for seed, counts in enumerate([(2,), (3,), (2, 2), (4, 1), (3, 200), (2, 0)] * 3):
        allowed = [random_tokens(count, 2 * seed + i, 320) for i, count in enumerate(counts)]
        bits = (np.isin(np.arange(320), each) for each in allowed)
        masks = [np.packbits(b, bitorder="little").tobytes() * bool(b.any()) for b in bits]
        assert chosen(masks, logprobs=None) == chosen(masks, logprobs=0)


def test_drafts_share_the_targets_noise(backends):
    class OwnNoise(Watched):
        def draft(self, anchors):
            return super().draft([replace(a, sampling=Sampling(choice=1)) for a in anchors])

    def accepted(backend):
        driver = Driver(backend, speculation=EAGER)
        driver.run(*requests_of(Sampling(), 6))
        return driver.drafts("drafter").accepted

    assert accepted(backends["trained"]) > 3 * accepted(OwnNoise(backends["trained"])) + 20


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"hidden_size": 64}, "a hidden size of 128, but this one has 64"),
        ({"vocab_size": 300}, "a vocabulary of 320 tokens, but this one has 300"),
        ({"num_hidden_layers": 3}, "2 layers, but this one has 3"),
        ({"seed": 1}, "another model of the same shape"),
    ],
)
def test_a_drafter_for_another_model_is_refused(drafter, tmp_path, target, message):
    with pytest.raises(StartupError, match=message):
        LLM(write_tiny(tmp_path, **target), draft=drafter, store="none")


def test_a_quantised_model_is_told_from_another_too(tiny_dense, drafter, tmp_path):
    def start(folder, name):
        settings, tensors = ggufs.describe(folder)
        blocks = gguf.quantize(tensors["token_embd.weight"], gguf.GGMLQuantizationType.Q4_0)
        tensors["token_embd.weight"] = ("Q4_0", blocks)
        LLM(ggufs.write(tmp_path / name, settings, tensors), draft=drafter, store="none").close()

    start(tiny_dense, "same.gguf")
    with pytest.raises(StartupError, match="another model of the same shape"):
        start(write_tiny(tmp_path, seed=1), "other.gguf")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "architectures is"),
        ({"markov_head_type": "gated"}, "markov_head_type = 'gated' is not supported"),
        ({"layer_types": ["sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_theta": 1, "rope_scaling": {"type": "yarn"}}, "rope_theta"),
        ({"frequent_tokens": [320]}, "frequent_tokens"),
        ({"block_size": 3}, "confidence_temperatures"),
        ({"mask_token_id": 320}, "mask_token_id"),
        ({"markov_rank": 7}, "markov_w1.weight has shape"),
        ({"target_layer_ids": [2], "num_target_layers": None}, "3 layers, but this one has 2"),
    ],
)
def test_a_drafter_that_we_cannot_run_is_refused(tiny_dense, drafter, tmp_path, change, message):
    folder = shutil.copytree(drafter, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(StartupError, match=message):
        LLM(tiny_dense, draft=folder, store="none")


def test_a_published_drafter_needs_none_of_our_own_keys(tiny_dense, drafter, tmp_path, backends):
    folder = shutil.copytree(drafter, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    del config["confidence_temperatures"], config["target_model"], config["frequent_tokens"]
    (folder / "config.json").write_text(json.dumps(config))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["hidden_norm.weight"] *= 2
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with open_backend(tiny_dense, draft=str(folder)) as other:
        assert other.parts["kv"] == backends["trained"].parts["kv"] == backends["plain"].parts["kv"]
        assert other.parts["draft"].id != backends["trained"].parts["draft"].id


def test_a_misspelt_source_is_refused(tiny_dense):
    with pytest.raises(StartupError, match="draft must be off, lookup or a drafter: there is no"):
        LLM(tiny_dense, draft="./lokup", store="none")


@pytest.mark.slow
def test_a_real_model_quotes_with_lookup_by_default_and_stops_where_it_would():
    text = "The rorquals are the largest group of baleen whales, and feed by lunging at krill. " * 2
    replies, accepted = [], []
    for draft in ("off", None):
        with LLM(SMOLLM2_135M, draft=draft, store="none") as llm:
            replies.append(llm.generate(text + "The", temperature=0, stop=" lung", logprobs=2))
            metrics = Metrics(ModelRegistry.of(llm._pipeline)).render().decode()
            accepted += re.findall(r'rorqual_accepted_tokens_total{source="lookup"} (.+)', metrics)
    assert replies[0] == replies[1]
    assert replies[0].text.endswith("and feed by")
    assert len(accepted) == 1
    assert float(accepted[0]) > 0
