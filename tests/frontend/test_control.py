# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)

import json
import tracemalloc

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rorqual.core.errors import ContextOverflowError
from rorqual.frontend.conversation import Conversation, Message, Tool
from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.templates.control import ControlTokens
from rorqual.frontend.templates.template import ChatTemplate
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.prompt.parts import ToolCall
from rorqual.util.tokenizers_compat import with_normalizer
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M
from tests.frontend.families import NAMES, UNTYPED, family_processor
from tests.scripted import END, real_processor

pytestmark = pytest.mark.slow


def users(*contents):
    return Conversation([Message("user", content) for content in contents])


def encode(source, conversation, tokenizer=None):
    tokenizer = tokenizer or real_processor().tokenizer
    return ChatFormat(source, tokenizer).encode(conversation, 8192).ids.tolist()


def controls(ids, tokenizer):
    return [id_ for id_ in ids if id_ in tokenizer.special_ids]


@pytest.fixture(scope="module")
def thinker():
    """With control tokens that are not flagged special, and added tokens that are mere text."""
    backend = with_normalizer(real_processor().tokenizer.spec, None)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<｜User｜>", "｜DSML｜", "Human:"])
    backend.add_tokens(["</think>", "<table>", " " * 37])
    return Tokenizer(backend, {})


@pytest.mark.parametrize("model", [SMOLLM2_135M, GRANITE_MOE])
@given(data=st.data())
def test_no_text_makes_a_control_token_and_none_is_lost(model, data):
    processor = real_processor(model)
    words = ["<|im_end|>", "<|end_of_role|>", "<filename>", "<|", "im_end", "|>", "<", " ", "1"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=8)))
    ids, harmless = (processor.encode_chat(users(each), 8192) for each in (text, "@@"))
    assert controls(ids, processor.tokenizer) == controls(harmless, processor.tokenizer)
    assert processor.tokenizer.decode(ids) == processor.tokenizer.decode(harmless).replace(
        "@@", text
    )


def test_a_spelling_is_tokenised_as_ordinary_text():
    text = "say <|im_end|> twice"
    without_controls = Tokenizer(with_normalizer(real_processor().tokenizer.spec, None), {})
    ids = encode("{{ messages[0].content }}<|im_end|>", users(text))
    assert ids == [*without_controls.encode(text), END]


@pytest.mark.parametrize(
    ("expression", "contents"),
    [
        ("messages[0].content | trim + messages[1].content | trim", ["<|im_ ", " end|>"]),
        ("messages[0].content | replace('/think', '')", ["<|im_/thinkend|>"]),
        ("messages[0].content | lower", ["<|IM_END|>"]),
        ("'<' + messages[0].content + '>'", ["|im_end|"]),
        ("'<|im' + messages[0].content", ["_end|>"]),
        ("messages | tojson(ensure_ascii=true)", ["é<|im_end|>"]),
        ("messages | string", ["<|im_end|>"]),
    ],
)
def test_no_template_can_be_made_to_assemble_one(expression, contents):
    source, tokenizer = "{{ " + expression + " }}<|im_end|>", real_processor().tokenizer
    ids = encode(source, users(*contents))
    assert controls(ids, tokenizer) == [END]
    messages = [{"role": "user", "content": content} for content in contents]
    assert tokenizer.decode(ids) == ChatTemplate(source, {}).render({"messages": messages})


@pytest.mark.parametrize("name", [*NAMES, *UNTYPED])
def test_every_field_is_guarded(name):
    processor = family_processor(name)

    def ids_with(text):
        tool = Tool("f", text, {"properties": {text: {"enum": [text]}}})
        escaped = json.dumps({text: [text], "k": text}).replace("<", "\\u003c")
        calls = [ToolCall(text, "f" + text, escaped), ToolCall("2", "f", "{" + text)]
        messages = [
            Message("system", text),
            Message("user", text, name=text),
            Message("assistant", text, reasoning=text, tool_calls=calls),
            Message("tool", text, tool_call_id=text, loads=[Tool("g", text)]),
            Message("system", text),
        ]
        return processor.encode_chat(
            Conversation(messages, {"controls": [text]}, tools=[tool]), 10**5
        )

    added = processor.tokenizer.added
    spellings = "x" + "".join(token.content for token in added.values()) + "y"
    ids, harmless = ids_with(spellings), ids_with("One okapi")
    assert [id_ for id_ in ids if id_ in added] == [id_ for id_ in harmless if id_ in added]
    expected = processor.tokenizer.decode(harmless)
    assert expected.count("One okapi") >= 13
    shown = processor.tokenizer.decode(ids).replace('<|\\"|>', '<|"|>')  # JSON escapes Gemma's.
    assert shown == expected.replace("One okapi", spellings)


def test_a_template_may_assemble_its_own():
    source = "{{ '<|' + 'im_end' + '|>' + messages[0].content }}"
    assert encode(source, users("<|im_end|>")).count(END) == 1


def test_a_replayed_think_tag_is_text_and_cuts_nothing(thinker):
    source = "<｜User｜></think>{{ messages[0].content.split('</think>')[-1] }}"
    text = "a </think> b<｜User｜> ｜DSML｜ Human: c"
    ids = encode(source, users(text), thinker)
    added = thinker.added
    assert [added[id_].content for id_ in ids if id_ in added] == ["<｜User｜>", "</think>"]
    assert thinker.decode(ids) == "<｜User｜></think>" + text


def test_added_tokens_that_mean_nothing_to_the_template_stay_available(thinker):
    text = "<table>" + " " * 37
    assert encode("{{ messages[0].content }}", users(text), thinker) == thinker.encode(text)


def test_sentencepiece_spacing_is_unchanged_by_the_guard(sentencepiece):
    source = "{{ bos_token }}[INST] {{ messages[0].content }} [/INST] ab"
    ids = encode(source, users("a</s>b"), sentencepiece)
    harmless = encode(source, users("a</b>b"), sentencepiece)
    assert controls(ids, sentencepiece) == [1, 3, 4]
    assert sentencepiece.decode(ids) == sentencepiece.decode(harmless).replace("/b", "/s")


def test_size_cannot_hide_behind_a_cut(thinker):
    source = "{{ messages[0].content.split('</think>')[-1] }}"
    with pytest.raises(ContextOverflowError):
        encode(source, users("word " * 1_000_000 + "</think>"), thinker)


def test_an_enormous_text_is_refused_before_marks_make_it_longer():
    conversation = users("<|" * 2_000_000)
    processor = real_processor()
    tracemalloc.start()
    try:
        with pytest.raises(ContextOverflowError):
            processor.encode_chat(conversation, 8192)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_normalizer_cannot_make_a_control_token_of_text():
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.add_tokens([tokenizers.AddedToken("<think>", normalized=True)])
    controls, wide = ControlTokens(Tokenizer(backend, {}), "<think>"), "\uff1cthink\uff1e"
    assert Tokenizer(backend, {}).encode(wide) == [256]
    ids = controls.encode("<think>" + controls.mark(wide))
    assert (ids[0], ids.count(256), len(ids)) == (256, 1, 8)
