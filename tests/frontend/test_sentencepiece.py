"""Folders with only a tokenizer.model, against SentencePiece and transformers."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece

from rorqual import LLM
from rorqual.core.errors import StartupError
from rorqual.frontend.tokenizer import Tokenizer

LINES = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
TEXTS = [*(line.strip() for line in LINES), "two  spaces \n\ttab ", "ﬁne ½ naïve 鯨 🐋", "12345"]
AS_LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def train(folder, **settings):
    usual = {"model_type": "bpe", "vocab_size": 800, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(model := io.BytesIO()), **usual | settings
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "settings",
    [
        AS_LLAMA,
        AS_LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["--", "Work"]},
        {"byte_fallback": False},
        {"model_type": "unigram", "vocab_size": 700},
    ],
    ids=["llama", "gemma", "normalised", "unigram"],
)
def test_texts_have_sentencepieces_ids(tmp_path, settings):
    theirs, ours = train(tmp_path, **settings), Tokenizer.load(tmp_path)
    # A unigram model scores "i" + "ii" and "ii" + "i" alike, and each library takes another.
    texts = [text for text in TEXTS if "iii" not in text]
    if settings != AS_LLAMA:  # There, as in transformers, a leading space counts as the prefix.
        texts += ["  indented", "\tindented"]
    assert [ours.encode(text) for text in texts] == theirs.encode(texts)
    assert ours.encode("A model", add_special=True) == theirs.encode("A model", add_bos=True)
    assert ours.decode(ours.encode("A model's name")) == "A model's name"


@pytest.mark.slow
@pytest.mark.parametrize("legacy", [False, True])
def test_added_tokens_have_transformers_ids(tmp_path, legacy):
    from transformers import AutoTokenizer

    train(tmp_path, **AS_LLAMA)
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True}
    ends = {"800": {"content": "<|im_end|>", "special": True, "lstrip": True, "normalized": False}}
    files = {
        "tokenizer_config.json": config | ({} if legacy else {"added_tokens_decoder": ends}),
        "added_tokens.json": {"<|im_end|>": 800, "<tool>": 801} if legacy else {},
        "special_tokens_map.json": {"eos_token": "<|im_end|>"} if legacy else {},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("<s>user\nA model <|im_end|>then<tool> more</s>", " A model"):
        assert ours.encode(text, add_special=True) == theirs.encode(text)
    assert ours.special_ids == {0, 1, 2, 800}


@pytest.mark.parametrize("size", [0, 1000])
def test_a_model_cut_short_is_refused(tmp_path, size):
    train(tmp_path)
    (file := tmp_path / "tokenizer.model").write_bytes(file.read_bytes()[:size])
    with pytest.raises(StartupError, match="not a whole SentencePiece model"):
        Tokenizer.load(tmp_path)


@pytest.mark.slow
def test_such_a_folder_is_served_with_grammars(tmp_path):
    from tests.checkpoints import write_tiny

    folder = write_tiny(tmp_path / "model", vocab_size=800)
    for file in folder.glob("tokenizer*.json"):
        file.unlink()
    theirs = train(folder, **AS_LLAMA)
    with LLM(folder, store="none", memory="16M") as llm:
        reply = llm.generate(
            "A model", max_tokens=20, structured_outputs={"regex": "(yes|no) whale"}
        )
    assert reply.text in ("yes whale", "no whale")
    assert reply.prompt_tokens == 1 + len(theirs.encode("A model"))
