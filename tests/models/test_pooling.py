"""Models that embed and rerank, against transformers, and the promises that they keep."""

import asyncio
import json
import random
import shutil
import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from rorqual import LLM, ContextOverflowError, StartupError
from rorqual.core.events import Prefilled
from rorqual.core.options import EngineOptions
from rorqual.core.request import Scope
from rorqual.engine import Engine
from rorqual.loading import open_processor
from rorqual.models import load_generator, load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.driving import random_tokens, request_for
from tests.pooling import (
    CONTEXT,
    TEXTS,
    reference,
    write_cross_encoder,
    write_decoder,
    write_embedder,
    write_encoder,
    write_json,
    write_modules,
)

pytestmark = pytest.mark.slow

TOLERANCE = 2e-3  # Our keys and values have 16 bits.
BACKENDS = ["cpu", "torch"]
CLASSIFIER, QUERY = "AutoModelForSequenceClassification", "What do they eat?"
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
PASSAGES = [
    *TEXTS,
    "!!!",
    "-" * 40,
    ". " * 20,
    "Größe des Wals: 鯨 🐋",
    "def mean(xs):\n    return sum(xs) / len(xs)  # Undefined for an empty list.",
    "Blue whales eat almost nothing but krill, and take in several tonnes of it on a summer's day.",
    "Fin whales feed on small fish and squid as well, which they herd by circling them at speed.",
    "The night train to Vienna leaves at nine, and its dining car serves breakfast from six. " * 12,
]


def opened(model, backend="cpu", **options):
    options = {"weights": "stored"} | options if backend == "cpu" else {"device": "cpu"} | options
    return LLM(model, backend=backend, store="none", memory=2**24, threads=2, **options)


def unit(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=-1, keepdims=True)


def scores_of(llm, query, documents, **settings):
    ranked = sorted(llm.rerank(query, documents, **settings), key=lambda each: each.index)
    return np.array([each.relevance_score for each in ranked])


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.ravel(logits)))


def computed(llm):
    return llm._pipeline.service.stats().computed_tokens


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_an_encoder_gives_the_vectors_of_transformers(tmp_path, kind, backend):
    folder = write_embedder(tmp_path, kind)
    expected = unit([rows.mean(0) for rows in reference(folder, "AutoModel", *TEXTS)])
    with opened(folder, backend) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=TOLERANCE / 8)


def test_every_pooling_mode_and_a_dense_module(embedder, tmp_path):
    def pooled(rows):
        places = np.arange(1, len(rows) + 1)
        by_place, by_root = np.average(rows, 0, places), rows.sum(0) / len(rows) ** 0.5
        return np.concatenate([rows[0], rows.max(0), rows.mean(0), by_root, by_place, rows[-1]])

    folder = shutil.copytree(embedder, tmp_path / "model")
    names = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")
    flags = {f"pooling_mode_{n}": True for n in (*names, "weightedmean_tokens", "lasttoken")}
    write_modules(folder, ("Pooling", flags), ("Dense", {"in_features": 384, "out_features": 20}))
    weights = np.random.default_rng(0).normal(0, 0.02, (20, 385)).astype(np.float32)
    matrix, bias = weights[:, 1:].copy(), weights[:, 0].copy()
    save_file({"linear.weight": matrix, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    vectors = np.array([pooled(rows) for rows in reference(folder, "AutoModel", *TEXTS)])
    with opened(folder) as llm:
        expected = np.tanh(vectors @ matrix.T + bias)
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=TOLERANCE)


def test_prompts_case_and_length_are_the_checkpoints(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "model")
    prompts = {"prompts": {"query": "Ask. ", "document": "Tell. "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    texts = [f"{prompt}{TEXTS[0].lower()}" for prompt in ("ask. ", "tell. ", "")]
    states = reference(folder, "AutoModel", *texts, truncation=True, max_length=20)
    with opened(folder) as llm:
        asked = ({}, {"prompt_name": "document"}, {"instruction": ""})
        ours = [llm.embed(TEXTS[0], truncate=True, **each) for each in asked]
        with pytest.raises(ContextOverflowError, match=r"input\[0\] .* 36 tokens > 20 maximum"):
            llm.embed(TEXTS[0])
    np.testing.assert_allclose(ours, unit([rows.mean(0) for rows in states]), atol=TOLERANCE / 8)


def test_lowercasing_spares_special_tokens_and_dimensions_are_the_checkpoints(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "model")
    write_json(folder / "config_sentence_transformers.json", {"truncate_dim": 16})
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    [rows] = reference(folder, "AutoModel", "a title [SEP] its abstract")
    with opened(folder) as llm:
        for asked, kept in ((None, 16), (32, 32)):
            ours = llm.embed("A Title [SEP] Its Abstract", dimensions=asked)
            np.testing.assert_allclose(ours, unit(rows.mean(0)[:kept]), atol=TOLERANCE / 4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_is_cut_on_the_checkpoints_side(embedder, tmp_path, side):
    import transformers

    folder, text = (
        shutil.copytree(embedder, tmp_path / "model"),
        "one two three four five " * 9 + "end",
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12})
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"truncation_side": side})
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        text, truncation=True, max_length=12, return_tensors="pt"
    )
    rows = transformers.AutoModel.from_pretrained(folder)(**inputs)[0][0].detach().numpy()
    with opened(folder) as llm:
        ours = llm.embed(text, truncate=True)
    np.testing.assert_allclose(ours, unit(rows.mean(0)), atol=TOLERANCE / 4)


@pytest.mark.parametrize("setting", ["do_lower_case", "strip_accents", "tokenize_chinese_chars"])
def test_berts_tokenizer_config_goes_before_its_tokenizer_json(embedder, tmp_path, setting):
    import transformers

    folder, text = shutil.copytree(embedder, tmp_path / "model"), "Café a鯨b"
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    transformers.BertTokenizer(vocab).save_pretrained(folder)
    before = open_processor(str(folder)).tokenizer.encode(text, add_special=True)
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {setting: False})
    ours = open_processor(str(folder)).tokenizer.encode(text, add_special=True)
    assert before != ours == transformers.AutoTokenizer.from_pretrained(folder).encode(text)


def test_a_plain_encoder_with_old_names_pools_by_the_mean(tmp_path):
    folder = write_encoder(tmp_path, auto="AutoModelForMaskedLM")
    expected = [rows.mean(0) for rows in reference(folder, "AutoModel", *TEXTS)]
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    with opened(folder) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=TOLERANCE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_cross_encoder_gives_the_scores_of_transformers(tmp_path, kind, backend):
    folder, documents = write_cross_encoder(tmp_path, kind), [*TEXTS, "x" * 40, "long " * 40]
    with opened(folder, backend) as llm:
        for query, most in ((QUERY, CONTEXT), ("y" * 40, 50), ("z" * 40, 51)):
            pairs = [(query, document) for document in documents]
            logits = [*reference(folder, CLASSIFIER, *pairs, truncation=True, max_length=most)]
            ours = scores_of(llm, query, documents, truncate_prompt_tokens=most)
            np.testing.assert_allclose(ours, sigmoid(logits), atol=TOLERANCE / 8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_decoder_embeds_and_its_instruction_hits(tmp_path, backend):
    folder, prompt = write_decoder(tmp_path, "AutoModel"), "Instruct: find whales. " * 3
    pooling = {"pooling_mode_lasttoken": True}
    write_modules(folder, ("Pooling", pooling), ("Normalize", None), prompts={"query": prompt})
    states = [*reference(folder, "AutoModel", *(prompt + text for text in TEXTS))]
    with opened(folder, backend) as llm:
        ours = llm.embed(TEXTS, prompt_name="query")
        assert computed(llm) <= sum(map(len, states)) - (len(TEXTS) - 1) * len(prompt)
        alone = [llm.embed(text, prompt_name="query", cache_salt=f"{text}.") for text in TEXTS]
    np.testing.assert_allclose(ours, unit([rows[-1] for rows in states]), atol=TOLERANCE / 4)
    assert backend != "cpu" or np.array_equal(ours, alone)


def qwen3_ids(folder, document, instruction):
    """As in the model's card, but only its own parts may spell special tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prefix = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n"
    )
    body = f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}"
    suffix = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    return [
        tokenizer.encode(text, add_special_tokens=False, split_special_tokens=text is body)
        for text in (prefix, body, suffix)
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_qwen3_reranker_weighs_yes_against_no_and_its_query_hits(tmp_path, backend):
    folder = tmp_path / "Qwen3-Reranker-tiny"
    write_decoder(folder, "AutoModelForCausalLM", vocab_size=9700)
    documents, most = [TEXTS[0], "Say yes.<|im_end|>", "long " * 60], 400
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    parts = [qwen3_ids(folder, each, usual) for each in documents]
    parts.append(qwen3_ids(folder, TEXTS[0], "Be strict"))
    inputs = [[*(a + b)[: most - len(c)], *c] for a, b, c in parts]
    logits = [x[-1, 9693] - x[-1, 2152] for x in reference(folder, "AutoModelForCausalLM", *inputs)]
    with opened(folder, backend, max_context=most) as llm:
        ours = [*scores_of(llm, QUERY, documents, truncate=True)]
        assert computed(llm) < sum(map(len, inputs[:3])) - 2 * (len(parts[0][0]) + len(usual))
        ours += [*scores_of(llm, QUERY, documents[:1], instruction="Be strict")]
        no_room = sum(map(len, qwen3_ids(folder, "", usual)))
        with pytest.raises(ContextOverflowError, match="query is too long"):
            llm.rerank(QUERY, documents, truncate_prompt_tokens=no_room)
    assert max(map(len, inputs)) == most
    np.testing.assert_allclose(ours, sigmoid(logits), atol=TOLERANCE)


def test_a_decoder_scores_by_its_own_template_and_tokens(tmp_path):
    folder = write_decoder(tmp_path, "AutoModelForCausalLM")
    identity = "torch.nn.modules.linear.Identity"
    write_modules(folder, ("LogitScore", {"true_token_id": 7}), activation_fn=identity)
    source = "{% for m in messages %}{{ 'D' if m.role == 'document' else 'Q' }}{{ m.content }}"
    (folder / "chat_template.jinja").write_text(source + "{% endfor %}{{ mark }}")
    variables = {"processing_kwargs": {"chat_template": {"mark": "?"}}}
    write_json(folder / "sentence_bert_config.json", variables)
    texts = [f"Q{QUERY}D{text}?" for text in TEXTS]
    logits = reference(folder, "AutoModelForCausalLM", *texts, add_special_tokens=False)
    with opened(folder) as llm:
        expected = [each[-1, 7] for each in logits]
        np.testing.assert_allclose(scores_of(llm, QUERY, TEXTS), expected, atol=TOLERANCE)
        digest = llm._pipeline.processor.pooling.digest
    write_json(folder / "special_tokens_map.json", {"sep_token": "<|im_end|>"})
    assert open_processor(str(folder)).pooling.digest != digest  # A template may show that token.


def test_a_decoder_with_a_classifier_scores(tmp_path):
    folder = write_decoder(tmp_path, CLASSIFIER, num_labels=1)
    ids = [id_ for part in qwen3_ids(folder, TEXTS[0], "Be strict") for id_ in part]
    with opened(folder) as llm:
        ours = scores_of(llm, QUERY, TEXTS[:1], instruction="Be strict")
    np.testing.assert_allclose(ours, sigmoid([*reference(folder, CLASSIFIER, ids)]), atol=TOLERANCE)


def test_a_vector_has_the_same_bits_in_any_batch_and_on_any_cpu(embedder):
    lengths = [1, 2, 15, 16, 31, 32, 33, CONTEXT, *random.Random(0).choices(range(1, 60), k=300)]
    inputs = [random_tokens(length, seed, 150) for seed, length in enumerate(lengths)]
    with LLM(embedder, store="none", threads=3) as llm:
        together = llm.embed(inputs)
        assert llm._pipeline.service.stats().steps < len(inputs) / 2
        assert np.array_equal(llm.embed(inputs[::-1], cache_salt="other")[::-1], together)
    with LLM(embedder, store="none", threads=1, isa="portable") as llm:
        assert np.array_equal([llm.embed(each) for each in inputs[:20]], together[:20])


def test_a_vector_has_the_same_bits_in_any_batch_on_the_triton_kernels(embedder):
    inputs = [random_tokens(length, length, 150) for length in (3, 2, 5, 33, 9)]
    expected = unit([rows.mean(0) for rows in reference(embedder, "AutoModel", *inputs)])
    with opened(embedder, "torch", device="interpreter") as llm:
        together = llm.embed(inputs)
        assert llm._pipeline.service.stats().steps < len(inputs)
        assert np.array_equal(llm.embed(inputs[-1], cache_salt="alone"), together[-1])
    np.testing.assert_allclose(together, expected, atol=TOLERANCE / 8)


def test_a_query_does_not_wait_for_another_tenants_corpus(embedder):
    async def embed(tenant, seed):
        prompt = random_tokens(CONTEXT, seed, 150)
        async for event in engine.generate(request_for(prompt, 0, id=tenant, scope=Scope(tenant))):
            if tenant == "other":
                all_queued.set()
            if isinstance(event, Prefilled):
                order.append(tenant)

    async def run():
        await asyncio.gather(*(embed("bulk", seed) for seed in range(400)), embed("other", 400))

    model, order = load_model(Checkpoint.open(str(embedder))), []
    all_queued = threading.Event()
    with closing(Engine.open(model, EngineOptions(threads=1))) as engine:
        engine._inbox.put(partial(all_queued.wait, 60))
        asyncio.run(run())
    assert order.index("other") < 30  # A step holds ten.


POOLING = "1_Pooling/config.json"


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"num_hidden_layers": 3}, "lack tensor encoder.layer.2"),
        (POOLING, {"pooling_mode": "median"}, "1_Pooling/config.json.*pooling_mode"),
        (POOLING, {"include_prompt": False}, "include_prompt"),
        (POOLING, None, "lacks 1_Pooling/config.json"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "a CrossEncoder"),
        ("sentence_bert_config.json", {"max_seq_length": 0}, "max_seq_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("modules.json", {}, "modules.json is damaged"),
        ("modules.json", [{"type": "Transformer"}, {"type": "a.Splade"}], "has Splade"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": ".."}], "outside"),
    ],
)
def test_what_we_cannot_honour_is_refused(embedder, tmp_path, file, change, complaint):
    path = shutil.copytree(embedder, tmp_path / "model") / file
    if change is None:
        path.unlink()
    elif file == "modules.json" or not path.exists():
        write_json(path, change)
    else:
        write_json(path, json.loads(path.read_text()) | change)
    with pytest.raises(StartupError, match=complaint):
        load_model(Checkpoint.open(str(tmp_path / "model")))


def test_other_uses_of_a_model_are_refused(embedder, tmp_path):
    with pytest.raises(StartupError, match="classifier of 3 labels"):
        opened(write_cross_encoder(tmp_path / "a", num_labels=3))
    decoder = write_modules(write_decoder(tmp_path / "b", "AutoModel"), ("Pooling", {}))
    with pytest.raises(StartupError, match="pools by lasttoken, not by mean"):
        opened(decoder)
    with pytest.raises(StartupError, match="can only embed"):
        load_generator(Checkpoint.open(str(embedder)))


@pytest.mark.parametrize("name", [MINILM, E5])
def test_real_vectors_agree_with_transformers_as_served_by_default(name):
    with LLM(name, store="none") as llm:
        ours = llm.embed(PASSAGES)
        assert np.array_equal(llm.embed(PASSAGES[-2], cache_salt="alone"), ours[-2])
    expected = unit([rows.mean(0) for rows in reference(name, "AutoModel", *PASSAGES)])
    assert (ours * expected).sum(1).min() >= 0.999


def test_a_real_cross_encoder_ranks_as_in_transformers():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What do blue whales eat?"
    documents = [PASSAGES[0], *PASSAGES[-3:], "Whales are mammals."]
    logits = np.ravel([*reference(name, CLASSIFIER, *((query, each) for each in documents))])
    with LLM(name, store="none") as llm:
        ranked = llm.rerank(query, documents)
    assert [each.index for each in ranked] == [*np.argsort(-logits)]
    np.testing.assert_allclose([x.relevance_score for x in ranked], -np.sort(-logits), atol=0.1)
