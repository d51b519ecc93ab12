import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rorqual.errors import ContextOverflowError, StartupError
from rorqual.prompt.detokenizer import Detokenizer
from rorqual.prompt.tokenizer import Tokenizer
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M
from tests.scripted import real_codec

TEXT = st.text("ab é\n😸語<>/s", max_size=20)


def stream(tokenizer, ids, new_text=True):
    detokenizer = Detokenizer(tokenizer, new_text=new_text)
    return [detokenizer.add(id_) for id_ in ids]


@pytest.mark.parametrize("model", [SMOLLM2_135M, GRANITE_MOE])
def test_every_token_has_the_bytes_that_the_library_decodes(model):
    tokenizer = real_codec(model).tokenizer
    ids = range(tokenizer.backend.get_vocab_size())
    expected = tokenizer.backend.decode_batch([[id_] for id_ in ids], skip_special_tokens=False)
    assert [tokenizer.pieces[id_].decode(errors="replace") for id_ in ids] == expected
    assert tokenizer.pieces[len(ids) + 5] == b""


@given(TEXT)
def test_streamed_byte_level_text_equals_the_input(text):
    tokenizer = real_codec().tokenizer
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


def test_half_a_surrogate_pair_is_a_replacement_character():
    tokenizer = real_codec().tokenizer
    assert tokenizer.encode("a\ud83d b \ud83d\ude38") == tokenizer.encode("a\ufffd b 😸")


def test_an_enormous_text_is_refused_from_a_sample(monkeypatch):
    tokenizer, seen = real_codec().tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: seen.append(text) or encode(text))
    with pytest.raises(ContextOverflowError) as refusal:
        tokenizer.refuse_enormous(" word" * 2_000_000, 8192)
    assert refusal.value.tokens == pytest.approx(2_000_000, rel=0.01)
    assert sum(map(len, seen)) < 100_000


def test_a_long_text_of_few_tokens_is_not_refused():
    codec, text = real_codec(), " responsibilities" * 20_000
    assert len(codec.encode_text(text, 20_000)) == 20_000


def test_bad_tokenizer_files_are_named(tmp_path):
    with pytest.raises(StartupError, match=r"cannot read .*tokenizer\.json"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"tokenizer\.json is damaged"):
        Tokenizer.load(tmp_path)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text("[]")
    with pytest.raises(StartupError, match=r"tokenizer_config\.json is damaged"):
        Tokenizer.load(tmp_path)
    backend.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(StartupError, match="WordPiece decoder is not supported"):
        Tokenizer(backend, {})
