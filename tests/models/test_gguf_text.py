"""The tokenizers inside GGUF files, against those that they were made from."""

import io
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models import Checkpoint
from rorqual.models.loaders.gguf.text import GgufTokenizer
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M
from tests.ggufs import describe, tokenizer_settings, write

LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text()
PARTS = [*"aZ09 \n\t'.,-é漢😸²", "  ", "'ll", "2026", " the", "License", "\r\n"]
AWKWARD = "I'LL getX(a.py+=12345 हिन्दी x漢字;\n/"
TEXTS = [LICENCE, *("".join(random.Random(i).choices(PARTS, k=30)) for i in range(200))]


def converted(settings, folder):
    for name, content in GgufTokenizer(**settings).files(None).items():
        (folder / name).write_text(content)
    return Tokenizer.load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "pre"), [(SMOLLM2_135M, "smollm"), (GRANITE_MOE, "gpt-2")])
def test_a_byte_level_tokenizer_matches_its_original(model, pre, tmp_path):
    folder = Checkpoint.open(model).folder
    original = Tokenizer.load(folder).backend
    ours = converted(tokenizer_settings(folder, pre), tmp_path)
    for text in [*TEXTS, "a<|im_end|>b<|end_of_text|> c"]:
        assert ours.encode(text, add_special=True) == (ids := original.encode(text).ids)
        assert ours.decode(ids) == original.decode(ids, skip_special_tokens=False)


def test_deepseeks_distilled_qwen_splits_as_qwen2(tiny_dense):
    qwen, distilled = (
        GgufTokenizer(**tokenizer_settings(tiny_dense, pre)).files(None)
        for pre in ("qwen2", "deepseek-r1-qwen")
    )
    assert distilled == qwen


def test_a_sentencepiece_tokenizer_matches_its_original(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LICENCE.splitlines()),
        model_writer=(model := io.BytesIO()),
        vocab_size=900,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.vocab_size())
    settings = {
        "model": "llama",
        "tokens": [original.id_to_piece(i) for i in ids],
        "scores": [original.get_score(i) for i in ids],
        "token_type": [2, 3, 3, *(6 if original.is_byte(i) else 1 for i in ids[3:])],
        "unknown_token_id": 0,
        "bos_token_id": 1,
    }
    ours = converted(settings, tmp_path)
    for text in TEXTS:
        assert ours.encode(text, add_special=True) == original.encode(text, add_bos=True)
        assert ours.decode(original.encode(text)) == text


def test_a_damaged_or_unwritable_cache_costs_only_time(tiny_dense, tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    name = str(write(tmp_path / "m.gguf", *describe(tiny_dense)))
    file = Checkpoint.open(name).folder / "tokenizer.json"
    sound = file.read_text()
    file.write_text(sound.replace("w300", "w301"))
    assert (Checkpoint.open(name).folder, file.read_text()) == (file.parent, sound)
    monkeypatch.setenv("RORQUAL_CACHE", name)
    assert (Checkpoint.open(name).folder / "tokenizer.json").read_text() == sound


@pytest.mark.slow
def test_granite_splits_as_its_own_tokenizer_whatever_the_converter_named(tmp_path):
    folder = Checkpoint.open(GRANITE_MOE).folder
    settings = {f"tokenizer.ggml.{k}": v for k, v in tokenizer_settings(folder, "refact").items()}
    vocabulary = GgufTokenizer.read(settings | {"granitemoe.context_length": 131072})
    (tmp_path / "tokenizer.json").write_text(vocabulary.files(None)["tokenizer.json"])
    text = "x =   12\n    3"
    assert Tokenizer.load(tmp_path).encode(text) == Tokenizer.load(folder).encode(text)
    assert GgufTokenizer.read(settings).pre == "refact"


def tiny(tokens, controls=(), architecture="llama", **settings):
    """Read a tokenizer of these tokens and then these control tokens."""
    types = [1] * len(tokens) + [3] * len(controls)
    given = {"model": "gpt2", "tokens": [*tokens, *controls], "token_type": types} | settings
    metadata = {f"tokenizer.ggml.{key}": value for key, value in given.items()}
    return GgufTokenizer.read(metadata | {"general.architecture": architecture})


def loaded(vocabulary, folder):
    (folder / "tokenizer.json").write_text(vocabulary.files(None)["tokenizer.json"])
    return Tokenizer.load(folder)


@pytest.mark.parametrize(
    ("architecture", "tokens", "pre", "meant"),
    [
        ("gpt-oss", ["a"], "default", "gpt-4o"),
        ("qwen2", ["a"], None, "qwen2"),
        ("qwen2", ["a"], "gpt-2", "gpt-2"),
        ("deepseek2", ["[gMASK]"], "default", "glm4"),
        ("llama", [""] * 128009 + ["<|eot_id|>"], None, "llama-bpe"),
    ],
)
def test_a_file_that_names_no_rule_gets_its_familys(architecture, tokens, pre, meant):
    assert tiny(tokens, architecture=architecture, pre=pre).pre == meant


@pytest.mark.parametrize(("nfc", "text"), [(True, "\u00e9"), (False, "e\u0301")])
def test_accents_are_composed_if_the_file_says_so(tmp_path, nfc, text):
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    ours = loaded(tiny(alphabet, pre="qwen2", **{"normalizer.nfc": nfc}), tmp_path)
    assert ours.decode(ours.encode("e\u0301")) == text


def test_gemma_3_ends_its_turn_whatever_the_tokens_type_and_has_no_prefix(tmp_path):
    pieces, settings = ["a", "▁", "<end_of_turn>", "b"], {"token_type": [1, 1, 4, 1]}
    vocabulary = tiny(pieces, architecture="gemma3", model="llama", eos_token_ids=[3], **settings)
    ours = loaded(vocabulary, tmp_path)
    assert (vocabulary.end_ids, ours.special_ids, ours.encode("a a")) == ([2, 3], {2}, [0, 1, 0])


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        (None, "I|'|LL| getX|(|a|.|py|+=|123|45| ह|ि|न|्|द|ी| x漢字|;|\n|/"),
        ("default", "I|'|LL| getX|(|a|.|py|+=|123|45| ह|ि|न|्|द|ी| x漢字|;|\n|/"),
        ("qwen2", "I|'LL| getX|(a|.py|+=|1|2|3|4|5| ह|िन|्द|ी| x漢字|;\n|/"),
        ("qwen35", "I|'LL| getX|(a|.py|+=|1|2|3|4|5| हिन्दी| x漢字|;\n|/"),
        ("glm4", "I|'LL| getX|(a|.py|+=|123|45| ह|िन|्द|ी| x漢字|;\n|/"),
        ("lfm2", "I|'LL| getX|(a|.py|+=|123|45| ह|िन|्द|ी| x漢字|;\n|/"),
        ("tekken", "I|'LL| get|X|(a|.py|+=|1|2|3|4|5| हिन्दी| x漢字|;\n/"),
        ("gpt-4o", "I'LL| get|X|(a|.py|+=|123|45| हिन्दी| x漢字|;\n/"),
        ("deepseek-v3", "I|'LL| getX|(a|.py|+=|123|45| हिन्दी| x|漢字|;\n|/"),
        ("kimi-k2", "I'LL| get|X|(a|.py|+=|123|45| हिन्दी| x|漢字|;\n|/"),
    ],
)
def test_each_rule_splits_words_where_llama_cpp_does(pre, words):
    spec = tiny(["a"], pre=pre).files(None)["tokenizer.json"]
    splitter = tokenizers.Tokenizer.from_str(spec).pre_tokenizer
    pieces = [AWKWARD[start:end] for _, (start, end) in splitter.pre_tokenize_str(AWKWARD)]
    assert "|".join(pieces) == words


@pytest.mark.parametrize(
    "kind", [{"model": "gemma4", "add_bos_token": False}, {"model": "llama", "pre": "gemma4"}]
)
def test_gemma_4_merges_pieces_in_the_stated_order(tmp_path, kind):
    pieces = ["a", "b", "▁", "ab", "▁a", "<0xC3>", "<0xA9>", "<bos>", "<|tool_call>"]
    settings = {"merges": ["▁ a", "a b"], "bos_token_id": 7, "token_type": [1] * 5 + [6, 6, 3, 4]}
    ours = loaded(tiny(pieces, **kind | settings), tmp_path)
    assert ours.encode("ab abé<|tool_call>", add_special=True) == [7, 3, 4, 1, 5, 6, 8]
    assert (ours.decode([4, 1, 5, 6]), ours.special_ids) == (" abé", {7, 8})


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),
        (["<|end|>"], ["<|user|>"]),
        (["<|user|>", "<|observation|>", "<|endoftext|>"], ["[gMASK]", "<|assistant|>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["<|turn>", "<tool_call|>"]),
    ],
)
def test_turns_end_at_each_familys_tokens(ends, others):
    assert tiny(["</s>"], [*ends, *others]).end_ids == list(range(1, len(ends) + 1))


@pytest.mark.parametrize(("architecture", "ids"), [("smollm3", [2]), ("llama", [0, 1])])
def test_smollm3_takes_a_word_that_is_a_token_whole(tmp_path, architecture, ids):
    vocabulary = tiny(["a", "b", "ab"], architecture=architecture, pre="smaug-bpe", bos_token_id=0)
    assert loaded(vocabulary, tmp_path).encode("ab", add_special=True) == ids
