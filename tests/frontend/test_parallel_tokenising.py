"""A long text is tokenised in pieces and on several threads, to the same tokens."""

import json
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rorqual.core.errors import RequestError
from rorqual.frontend import parallel, word_cuts
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models.loaders.gguf.splitting import SPLITTINGS
from rorqual.util.cancellation import CancelScope, checkpoint
from rorqual.util.tokenizers_compat import encode
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M
from tests.scripted import real_processor

BITS = [*"abAZ17'.,/\n\r\t\u00a0\u0301語😸", " ", "  ", "'s", "'LL", "a b", "e I", "<|endoftext|>"]
TEXT = st.lists(st.sampled_from(BITS), max_size=30).map("".join)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def split(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def file_with(*steps, **fields):
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return json.dumps({"model": {}, "pre_tokenizer": pre_tokenizer} | fields).encode()


@pytest.fixture(scope="module", autouse=True)
def cuts_everywhere():
    with pytest.MonkeyPatch.context() as patch:
        for module in (parallel, word_cuts):
            patch.setattr(module, "SHARE", 1)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM2_135M, GRANITE_MOE])
@given(text=TEXT)
def test_pieces_have_the_tokens_of_the_whole(model, text):
    real = real_processor(model).tokenizer
    assert real._can_cut
    assert real.encode(text) == encode(real.backend, text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "llama3", "qwen35", "tekken", "gpt-4o", "deepseek-v3"])
def test_published_expressions_split_pieces_as_they_do_the_whole(name):
    steps = [split(pattern) for pattern in SPLITTINGS[name].patterns]
    assert word_cuts.can_cut(file_with(*steps, BYTES | {"use_regex": False}))
    each = (tokenizers.Regex(pattern) for pattern in SPLITTINGS[name].patterns)
    splits = [tokenizers.pre_tokenizers.Split(pattern, "isolated") for pattern in each]
    words = tokenizers.pre_tokenizers.Sequence(splits).pre_tokenize_str

    @given(TEXT)
    def check(text):
        in_pieces = [word for piece in word_cuts.cut(text) for word, _ in words(piece)]
        assert in_pieces == [word for word, _ in words(text)]

    check()


@pytest.mark.parametrize(
    "file",
    [
        file_with(),
        file_with(BYTES | {"use_regex": False}),
        file_with(BYTES | {"add_prefix_space": True}),
        file_with({"type": "Metaspace"}),
        file_with(BYTES | {"use_regex": False}, split(r"\p{L}+|\s+")),
        file_with(split(r"\p{L}+|\s+", "MergedWithPrevious"), BYTES),
        *(
            file_with(split(rf"{word}|\s+"), BYTES)
            for word in (r"\p{L}+ ?", r"[\p{L} ]+", r"[^\p{N}]+", r"[\n-z]+", r"\p{L}+$", ".+")
        ),
        file_with(BYTES, normalizer={"type": "Strip"}),
        file_with(BYTES, model={"dropout": 0.1}),
        file_with(BYTES, added_tokens=[{"content": "New York"}]),
        file_with(BYTES, added_tokens=[{"content": "end", "rstrip": True}]),
    ],
    ids=range(16),
)
def test_a_tokenizer_in_which_a_cut_could_show_is_not_cut(file):
    assert word_cuts.can_cut(file_with(BYTES, normalizer={"type": "NFC"}))
    assert not word_cuts.can_cut(file)


def test_special_tokens_go_around_the_whole(tiny_dense):
    file = json.loads((tiny_dense / "tokenizer.json").read_text())
    special = {"SpecialToken": {"id": "x", "type_id": 0}}
    around = [special, {"Sequence": {"id": "A", "type_id": 0}}, special]
    file["pre_tokenizer"], file["post_processor"] = (
        BYTES,
        {
            "type": "TemplateProcessing",
            "single": around,
            "pair": around,
            "special_tokens": {"x": {"id": "x", "ids": [1], "tokens": ["x"]}},
        },
    )
    tiny = Tokenizer(tokenizers.Tokenizer.from_str(source := json.dumps(file)), {}, source)
    assert word_cuts.can_cut(source.encode())
    assert tiny.encode("ab cd ef", add_special=True) == [1, *encode(tiny.backend, "ab cd ef"), 1]


@pytest.fixture
def helper(monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(parallel, "_threads", lambda: 2)
        monkeypatch.setattr(parallel, "_helpers", lambda: pool)
        yield pool


def test_two_texts_are_tokenised_at_once(helper):
    both = threading.Barrier(2, timeout=60)
    assert parallel.encode_each(lambda t: [len(t), both.wait() * 0], ["a", "bb"]) == [
        [1, 0],
        [2, 0],
    ]


def test_nobody_waits_for_a_helper_that_is_busy(helper):
    helper.submit((free := threading.Event()).wait, 60)
    assert parallel.encode_each(lambda text: [len(text)], ["a", "bb"]) == [[1], [2]]
    scope, seen = CancelScope(), []
    with pytest.raises(CancelledError):
        scope.run(lambda: parallel.encode_each(lambda t: seen.append(scope.cancel()), "abc"))
    free.set()
    helper.shutdown()
    assert len(seen) == 1


def test_a_helpers_time_counts_towards_the_requests_limit(helper, monkeypatch):
    clock, owner, both = threading.local(), threading.get_ident(), threading.Barrier(2, timeout=60)
    monkeypatch.setattr("time.thread_time", lambda: getattr(clock, "seconds", 0))

    def encode(text):
        both.wait()
        clock.seconds = 0 if threading.get_ident() == owner else 21
        return []

    with pytest.raises(RequestError, match="20 seconds of processor time"):
        CancelScope(20).run(lambda: parallel.encode_each(encode, "ab") and checkpoint())


def test_a_helper_stops_within_a_text_when_the_request_is_cancelled(helper):
    scope, both, went_on = CancelScope(), threading.Barrier(2, timeout=60), []

    def encode(text):
        both.wait()
        scope.cancel()
        checkpoint()
        went_on.append(text)

    with pytest.raises(CancelledError):
        scope.run(lambda: parallel.encode_each(encode, "ab"))
    helper.shutdown()
    assert not went_on
