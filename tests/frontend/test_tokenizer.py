"""These also run beside the newest release of tokenizers: see tests/test_install.py."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLTokenizer

from rorqual.core.errors import ContextOverflowError, RequestError, StartupError
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.detokenizer import Detokenizer
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.util.tokenizers_compat import describe, make_normalizer
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M
from tests.scripted import END, real_processor

TEXT = st.text("ab é\n😸語<>/s", max_size=20)


def stream(tokenizer, ids, new_text=True):
    detokenizer = Detokenizer(tokenizer, new_text=new_text)
    return [detokenizer.add(id_) for id_ in ids]


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM2_135M, GRANITE_MOE])
def test_every_token_has_the_bytes_that_the_library_decodes(model):
    tokenizer = real_processor(model).tokenizer
    ids = range(tokenizer.backend.get_vocab_size())
    expected = [tokenizer.backend.decode([id_], skip_special_tokens=False) for id_ in ids]
    assert [tokenizer.pieces[id_].decode(errors="replace") for id_ in ids] == expected
    assert tokenizer.pieces[len(ids) + 5] == b""


@pytest.mark.slow
@given(TEXT)
def test_streamed_byte_level_text_equals_the_input(text):
    tokenizer = real_processor().tokenizer
    assert "".join(stream(tokenizer, tokenizer.encode(text))) == text


@given(text=TEXT)
def test_streamed_sentencepiece_text_equals_the_librarys(sentencepiece, text):
    ids = sentencepiece.encode(text, add_special=True)
    assert "".join(stream(sentencepiece, ids)) == sentencepiece.backend.decode(ids)
    assert sentencepiece.decode(ids) == sentencepiece.backend.decode(ids, skip_special_tokens=False)


def test_a_continuation_keeps_its_first_space(sentencepiece):
    ids = sentencepiece.encode("ab b")
    assert stream(sentencepiece, ids) == ["ab", " b"]
    assert stream(sentencepiece, ids, new_text=False) == [" ab", " b"]


def test_a_character_comes_whole_and_a_broken_one_is_replaced(sentencepiece):
    cat = [sentencepiece.backend.token_to_id(f"<0x{byte:02X}>") for byte in "😸".encode()]
    letter = sentencepiece.backend.token_to_id("a")
    assert stream(sentencepiece, cat) == ["", "", "", "😸"]
    assert stream(sentencepiece, [*cat[:2], letter]) == ["", "", "\ufffda"]


def test_bos_is_added_on_request_and_nothing_is_cut_or_padded(sentencepiece):
    ids = sentencepiece.encode("a b a b a b")
    assert len(ids) == 6
    assert sentencepiece.encode("a b a b a b", add_special=True) == [1, *ids]
    assert sentencepiece.named == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.slow
def test_half_a_surrogate_pair_is_a_replacement_character():
    tokenizer = real_processor().tokenizer
    assert tokenizer.encode("a\ud83d b \ud83d\ude38") == tokenizer.encode("a\ufffd b 😸")


@pytest.mark.slow
def test_an_enormous_text_is_refused_from_a_sample(monkeypatch):
    tokenizer, seen = real_processor().tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: seen.append(text) or encode(text))
    with pytest.raises(ContextOverflowError) as refusal:
        tokenizer.refuse_enormous(" word" * 2_000_000, 8192)
    assert refusal.value.tokens == pytest.approx(2_000_000, rel=0.01)
    assert sum(map(len, seen)) < 100_000


@pytest.mark.slow
@pytest.mark.parametrize("limit", [8192, 2**18])
@pytest.mark.parametrize("unit", [" ", "-", "\n        ", "a", "😸"])
@pytest.mark.parametrize("as_chat", [False, True])
def test_no_text_is_tokenised_far_beyond_the_limit(unit, limit, as_chat, monkeypatch):
    processor, text, sizes = real_processor(), unit * (15_000_000 // len(unit.encode())), []
    encode = processor.tokenizer.encode
    monkeypatch.setattr(processor.tokenizer, "encode", lambda t: sizes.append(len(t)) or encode(t))
    prompt = Conversation([Message("user", text)]) if as_chat else text
    with pytest.raises(RequestError, match=f"{limit} maximum|limit is 262144 bytes plus 16 "):
        (processor.encode_chat if as_chat else processor.encode_text)(prompt, limit)
    assert max(sizes) <= 2**16
    assert sum(sizes) < (2**19 if unit in " -" else 2**17 + 12 * limit)


@pytest.mark.slow
def test_words_do_not_pay_for_a_stretch_of_spaces_that_comes_before_them():
    with pytest.raises(RequestError, match="too large for its tokens"):
        real_processor().encode_text(" " * 2**20 + " word" * 2**17, 2**18)


@pytest.mark.slow
def test_long_texts_take_turns_and_short_ones_do_not_wait(monkeypatch):
    tokenizer, seen = real_processor().tokenizer, []

    def encode(_, text, add_special):
        if len(text) > 10:
            seen.append(tokenizer._one_long_text.locked())
            with ThreadPoolExecutor(1) as other:
                seen.append(other.submit(tokenizer.encode, "short").result())
        return [7]

    monkeypatch.setattr("rorqual.frontend.tokenizer.encode", encode)
    tokenizer.encode("語" * 100_000)
    assert seen == [True, [7]]


@pytest.mark.slow
def test_grammars_can_read_the_tokenizer():
    tokenizer, text = real_processor().tokenizer, '{"city": "Paris"}'
    theirs = LLTokenizer(tokenizer.to_json(), eos_token=END)
    assert theirs.tokenize_str(text) == tokenizer.encode(text)


def test_a_normalizer_runs_alone():
    steps = [tokenizers.normalizers.NFKC(), tokenizers.normalizers.Lowercase()]
    normalize = make_normalizer(describe(tokenizers.normalizers.Sequence(steps)))
    assert normalize("\uff1c\ufb01N É語<0x41> ") == "<fin é語<0x41> "


@pytest.mark.slow
def test_a_long_text_of_few_tokens_is_not_refused():
    processor, text = real_processor(), " responsibilities" * 20_000
    assert len(processor.encode_text(text, 20_000)) == 20_000


@pytest.mark.slow
def test_bad_tokenizer_files_are_named(tmp_path):
    with pytest.raises(StartupError, match=r"cannot read .*tokenizer\.json"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"tokenizer\.json is damaged"):
        Tokenizer.load(tmp_path)
    whole = json.loads(real_processor().tokenizer.to_json())
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole | {"normalizer": {"type": "Odd"}}))
    with pytest.raises(StartupError, match=r"tokenizer\.json is damaged"):
        Tokenizer.load(tmp_path)
    decoder = {"type": "BPEDecoder", "suffix": "</w>"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole | {"decoder": decoder}))
    with pytest.raises(StartupError, match="BPEDecoder decoder is not supported"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("[]")
    with pytest.raises(StartupError, match=r"tokenizer_config\.json is damaged"):
        Tokenizer.load(tmp_path)
