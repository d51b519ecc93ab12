"""`rorqual vocab fit`, on a tiny model."""

import contextlib
import io
import itertools
import json
import math
import shutil
import tempfile
from array import array
from pathlib import Path

import pytest
import torch
import transformers

from rorqual import LLM
from rorqual.backends import weight_cache
from rorqual.cli import main
from rorqual.core.errors import StartupError
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.tools.vocab.bpe import Bpe
from rorqual.tools.vocab.checkpoint import change_vocabulary, write_model
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.costs import Costs
from rorqual.tools.vocab.fit import Destination
from rorqual.tools.vocab.traffic import Turn
from rorqual.tools.vocab.tuning import examples_of
from rorqual.train import steps
from rorqual.train.progress import Progress
from tests.checkpoints import write_tiny
from tests.corpora import graded, write_bpe, write_corpus

pytestmark = pytest.mark.slow

TRAINING = ("--epochs", 6, "--learning-rate", 0.002, "--costs", "8,1,0.05")


def fit(model, corpus, out, *options):
    command = ["vocab", "fit", model, "--corpus", corpus, "--out", out, "--json", "--threads", 1]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([str(word) for word in (*command, "--pieces", 350, "--spans", 60, *options)])
    return json.loads(printed.getvalue())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    ids = {"bos_token_id": 509, "eos_token_id": 511, "pad_token_id": 511}
    write_tiny(folder, vocab_size=512, tie_word_embeddings=False, **ids)
    (folder / "chat_template.jinja").unlink()
    return write_bpe(folder)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "c.jsonl", map(graded, range(40)))


@pytest.fixture(scope="module")
def fitted(model, corpus, tmp_path_factory):
    out, baseline = (tmp_path_factory.mktemp(name) for name in ("fitted", "baseline"))
    return out, baseline, fit(model, corpus, out, "--baseline", baseline, *TRAINING)


def test_transformers_and_rorqual_agree_on_the_new_model(fitted):
    out, _, report = fitted
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    network = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert len(tokenizer) == network.config.vocab_size == report["vocabulary"]["vocabulary_after"]
    assert network.generation_config.eos_token_id == tokenizer.eos_token_id != 511
    asked = graded(77)["messages"][:-1]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    size = prompt["input_ids"].shape[1]
    theirs = network.generate(**prompt, do_sample=False, max_new_tokens=20)[0, size:].tolist()
    with LLM(out, weights="stored", store="none", threads=1) as llm:
        ours = llm.chat(asked, temperature=0, max_tokens=20)
        # This asks for what the corpus never has, where a span would lead astray.
        pattern = r'\{"topic": "Zürich[0-9]", "passed": "maybe"\}'
        forced = llm.chat(
            asked, temperature=0, max_tokens=60, structured_outputs={"regex": pattern}
        )
    assert (ours.prompt_tokens, ours.token_ids, ours.finish_reason) == (size, theirs, "stop")
    assert json.loads(ours.text)["note"] == "Well done."
    assert len(theirs) <= 6
    assert json.loads(forced.text)["passed"] == "maybe"


def test_the_report_is_what_the_written_models_score(fitted, corpus):
    out, baseline, report = fitted
    held_out = [
        graded(entry.number)["messages"] for entry in Corpus.open(corpus).split()[1].entries
    ]
    for folder, name, counted in (out, "fitted", "after"), (baseline, "baseline", "before"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        nats = tokens = size = 0
        for *asked, reply in held_out:
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
            ids = tokenizer.encode(
                text := reply["content"] + "<|im_end|>", add_special_tokens=False
            )
            labels = torch.tensor([[-100] * len(prompt) + ids])
            nats += network(torch.tensor([prompt + ids]), labels=labels).loss.item() * len(ids)
            tokens, size = tokens + len(ids), size + len(text)
        assert report["vocabulary"][f"reply_tokens_{counted}"] == tokens
        assert report[name]["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-3)
        assert report[name]["bits_per_byte"] < 0.5
    assert report["seconds_fitted"] < 0.5 * report["seconds_baseline"]


def test_only_the_owner_can_read_it_and_no_work_is_left(fitted):
    modes = {path.name: path.stat().st_mode & 0o777 for path in fitted[0].iterdir()}
    assert set(modes.values()) == {0o600}
    assert len(modes) == 5


def test_only_the_owner_can_read_its_packed_weights(fitted, monkeypatch):
    with tempfile.TemporaryDirectory() as name:
        (public := Path(name)).chmod(0o755)
        copy = shutil.copytree(fitted[0], public / "model")
        for index, (file, folder) in enumerate([(0o600, 0o755), (0o644, 0o700), (0o644, 0o755)]):
            (copy / "model.safetensors").chmod(file)
            copy.chmod(folder)
            monkeypatch.setenv("RORQUAL_CACHE", str(public / str(index)))
            LLM(copy, store="none", threads=1, memory="16M").close()
            [packed] = weight_cache.packed_files()
            assert bool(packed.path.stat().st_mode & 0o077) == (index == 2)


def test_new_rows_start_from_their_pieces(model):
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    embedding, head = network.model.embed_tokens.weight.clone(), network.lm_head.weight.clone()
    original = Bpe.of(Tokenizer.load(model))
    vocabulary = original.pruned(300, ["Ġriver"]).extended([("Ġriver", "!"), ("Ġriver!", "?")])
    change_vocabulary(network, vocabulary)
    pieces = [original.original_ids[each] for each in ("Ġriver", "!", "?")]
    torch.testing.assert_close(network.model.embed_tokens.weight[-1], embedding[pieces].mean(0))
    assert torch.equal(network.lm_head.weight[-1], head[pieces[0]])
    assert torch.equal(network.lm_head.weight[network.config.eos_token_id], head[511])


def test_a_tied_head_gets_rows_of_its_own_and_keeps_them_on_disk(tmp_path):
    folder = write_bpe(write_tiny(tmp_path / "old", vocab_size=512, tie_word_embeddings=True))
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    table, original = network.lm_head.weight.clone(), Bpe.of(Tokenizer.load(folder))
    change_vocabulary(network, original.pruned(300, ["Ġriver"]).extended([("Ġriver", "!")]))
    write_model(network, {}, tmp_path / "new")
    read = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new", dtype=torch.float32)
    pieces = table[[original.original_ids[each] for each in ("Ġriver", "!")]]
    torch.testing.assert_close(read.model.embed_tokens.weight[-1], pieces.mean(0))
    assert torch.equal(read.lm_head.weight[-1], pieces[0])


@pytest.mark.parametrize("other", ["a", None])
def test_a_log_of_several_tenants_is_refused_unless_they_are_named(model, tmp_path, capsys, other):
    entries = [graded(number) | {"tenant": "b" if number < 3 else other} for number in range(9)]
    log = write_corpus(tmp_path / "log.jsonl", entries)
    for options, complaint in ((), "2 tenants' text"), (("--tenant", "b"), "it has 3 distinct"):
        with pytest.raises(SystemExit):
            fit(model, log, tmp_path / "out", *options)
        assert complaint in capsys.readouterr().err


def test_turns_share_a_sequence_unless_the_template_rewrites_them():
    def turn(prompt, reply):
        return Turn(array("I", prompt), array("I", reply))

    examples = examples_of([turn([1], [2]), turn([1, 2, 3], [4, 5]), turn([1, 9], [6])])
    found = [[part.tolist() for part in each] for each in examples]
    assert found == [[[1, 2, 3, 4, 5], [0, 1, 0, 2, 2]], [[1, 9, 6], [0, 0, 3]]]


def test_a_resumed_run_writes_the_same_bytes(model, corpus, tmp_path, monkeypatch, capsys):
    advance, broken, unbroken = Progress.advance, tmp_path / "broken", tmp_path / "unbroken"

    def interrupting(progress, note=""):
        advance(progress, note)
        if (progress._what, progress._done) == point:
            raise KeyboardInterrupt

    def measure(*_):
        if point == "the last timing":
            raise KeyboardInterrupt
        return next(costs)

    costs = itertools.chain([Costs(8, 1, 0)], itertools.repeat(Costs(1, 8, 8)))
    monkeypatch.setattr(Costs, "measure", measure)
    monkeypatch.setattr(steps, "SAVE_SECONDS", 0)
    monkeypatch.setattr(Progress, "advance", interrupting)
    for point in [("fitted", 2), ("baseline", 1), "the last timing"]:  # noqa: B007
        with pytest.raises(SystemExit, match="130"):
            fit(model, corpus, broken, "--epochs", 1)
    point = None
    reports = [
        fit(model, corpus, broken, "--epochs", 1),
        fit(model, corpus, unbroken, "--epochs", 1, "--costs", "8000,1000,0"),
    ]
    assert "fitted: 2 of 4, from an earlier run" in capsys.readouterr().err
    assert reports[0]["baseline"] == reports[1]["baseline"]
    for name in ("model.safetensors", "tokenizer.json"):
        assert (broken / name).read_bytes() == (unbroken / name).read_bytes()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--max-tokens", 9, "--costs", "8,1,0"), "too few replies that end within 9 tokens"),
        (("--epochs", 0), "epochs must be between"),
        (("--baseline", "b", "--skip-baseline"), "baseline needs a folder of its own"),
        (("--baseline", __file__), "cannot make the folder"),
        (("--lora", "a"), "takes no adapter"),
    ],
)
def test_bad_options_are_refused(model, corpus, tmp_path, capsys, options, complaint):
    with pytest.raises(SystemExit):
        fit(model, corpus, tmp_path / "out", *options)
    assert complaint in capsys.readouterr().err


def test_a_checkpoint_is_never_overwritten(model, corpus, tmp_path, capsys):
    for places in (model,), (tmp_path, "--baseline", model):
        with pytest.raises(SystemExit):
            fit(model, corpus, *places)
        assert "already holds config.json" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "model.safetensors"])
def test_files_of_another_model_are_never_overwritten_or_mixed_in(tmp_path, name):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "work").mkdir()
    (theirs / name).touch()
    for to in Destination(theirs), Destination(tmp_path / "out", theirs):
        with pytest.raises(StartupError, match=f"already holds {name}"):
            to.check()


def test_a_run_that_could_not_write_carries_on(model, corpus, tmp_path, capsys):
    out, options = tmp_path / "out", ("--baseline", tmp_path / "b", "--epochs", 1, *TRAINING[-2:])
    out.mkdir()
    (obstacle := out / "checkpoint.partial").touch()
    with pytest.raises(SystemExit):
        fit(model, corpus, out, *options)
    assert "the same command carries on" in capsys.readouterr().err
    obstacle.unlink()
    fit(model, corpus, out, *options)
    assert not (out / "work").exists()
