"""The rules that keep a conversation's prefix the same from turn to turn."""

import json
from dataclasses import replace
from datetime import datetime, timedelta
from random import Random

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rorqual.core.metadata import MemoryMetadata
from rorqual.core.options import PREFIX_RULES
from rorqual.frontend.conversation import Conversation, Tool
from rorqual.frontend.prefix_rules.histories import Histories
from rorqual.frontend.settings import Settings
from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.templates.variables import VariableBuilder
from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.util.lru import ScopedLru
from tests.frontend.families import NAMES, family_processor
from tests.frontend.talk import EDIT, READ, TEXT, Talk, assistant, results, system, user

pytestmark = pytest.mark.slow

ODD = ("He", "llo", "\n", "\n", "b")  # No tokenizer would divide it so.
BILLING = "x-anthropic-billing-header: cc_version=2.1.1.aaa; cch=11111;"
EVE = datetime(2031, 3, 9, 23, 59)


def without(rule, family="smollm2", **fields):
    return Talk(family, rules=PREFIX_RULES - {rule}, **fields)


def extends(later, said):
    return later[: len(said.computed)] == said.computed


def compact_call(family):
    """With spacing that the template would not give it."""
    text = family_processor(family).chat.traits.tool_parser.write(
        [("edit", {"z": 1.0, "a": [1, 2]})]
    )
    return text.replace("[1, 2]", "[1,2]")


@pytest.mark.parametrize(
    "billed",
    [
        [system(f"{BILLING}\nBe brief.")],
        [system(f"{BILLING}\r\n\r\nBe brief.")],
        [system(f"{BILLING}Be brief.")],
        [system(f"{BILLING} more=1\nBe brief.")],
        [system(BILLING), system("Be brief.")],
    ],
)
def test_a_billing_line_is_dropped(billed):
    talk = Talk()
    assert talk.ids([*billed, user("Hi")]) == talk.ids([system("Be brief."), user("Hi")])
    assert BILLING in talk.text([user(BILLING)])
    assert BILLING in without("billing").text([*billed, user("Hi")])


def test_tools_are_put_in_a_stable_order():
    def prompts(talk, *lists):
        return len({tuple(talk.ids([user("Hi")], tools=tools)) for tools in lists})

    assert prompts(Talk(), [READ, EDIT], [EDIT, READ]) == 1
    assert prompts(Talk(), [READ, EDIT], [READ, replace(EDIT, description="Other.")]) == 2
    assert prompts(without("tool-order"), [READ, EDIT], [EDIT, READ]) == 2


def test_a_schema_keeps_the_key_order_that_it_first_had():
    one = Tool("f", "", {"type": "object", "properties": {"z": TEXT, "a": TEXT}})
    other = Tool("f", "", json.loads(json.dumps(one.parameters, sort_keys=True)))
    talk, off = Talk(), without("schema-order")
    assert json.dumps(one.parameters) in talk.text([user("Hi")], tools=[one])
    assert talk.ids([user("Hi")], tools=[other]) == off.ids([user("Hi")], tools=[one])
    assert json.dumps(other.parameters) in off.text([user("Hi")], tools=[other])
    talk.pipeline = talk.pipeline.for_tenant("stranger")
    assert json.dumps(other.parameters) in talk.text([user("Hi")], tools=[other])


def test_later_system_messages_can_be_moved_to_the_top():
    moved = without("system-in-place").ids([system("One."), user("Hi"), system("Two.")])
    assert moved == Talk().ids([system("One.\nTwo."), user("Hi")])


@pytest.mark.parametrize("family", NAMES)
def test_a_replayed_reply_has_the_tokens_that_were_generated(family):
    talk, messages = Talk(family), [user("Hi")]
    for _ in range(3):
        said = talk.ask(messages, *ODD, thinking=False)
        messages = [*messages, said.message, user("More")]
        assert extends(talk.ids(messages, thinking=False), said)
    # For these, the empty reasoning stays too, which the template would leave out.
    if family not in ("qwen", "gemma4", "nemotron"):
        assert talk.text(messages, thinking=False) == Talk(family).text(messages, thinking=False)


def test_only_the_same_reply_in_the_same_place_and_scope_is_recalled():
    talk, fresh = Talk(), Talk()
    said = talk.ask([user("Hi")], *ODD)
    replayed = [user("Hi"), said.message, user("More")]
    assert talk.ids(replayed) != fresh.ids(replayed)
    assert extends(talk.ids([user("Hi"), assistant("Hello\n\nb\n"), user("More")]), said)
    for other in ([user("Hi"), assistant("Hello\n\nc")], [user("Ho"), said.message]):
        assert talk.ids(other) == fresh.ids(other)
    salted = Settings(cache_salt="salt")
    assert talk.pipeline.tokenize(Conversation(replayed), salted) == fresh.ids(replayed)
    assert talk.pipeline.for_tenant("b").tokenize(Conversation(replayed)) == fresh.ids(replayed)
    assert without("replay", metadata=talk.pipeline.metadata).ids(replayed) == fresh.ids(replayed)
    granite = Talk("granite", metadata=talk.pipeline.metadata, clock=lambda: EVE)
    assert granite.ids(replayed) == Talk("granite", clock=lambda: EVE).ids(replayed)


@pytest.mark.parametrize("family", NAMES)
def test_a_call_is_recalled_however_its_arguments_are_respelled(family):
    talk = Talk(family)
    said = talk.ask([user("Hi")], compact_call(family), tools=[EDIT], thinking=False)
    [call] = said.whole.calls

    def replay(arguments, by=talk):
        message = replace(said.message, tool_calls=[replace(call, id="new", arguments=arguments)])
        return by.ids([user("Hi"), message, *results(said)], tools=[EDIT], thinking=False)

    restarted = Talk(family, metadata=talk.pipeline.metadata)
    for arguments in (call.arguments, '{"a":[1,2],"z":1}', '{\n "z": 1.0,\n "a": [ 1, 2 ]}'):
        assert extends(replay(arguments), said)
        assert extends(replay(arguments, restarted), said)
    assert not extends(replay('{"z": 1.0, "a": [2, 1]}'), said)


@pytest.mark.parametrize(("family", "opener"), [("qwen", "<think>\n"), ("dsml", "")])
def test_reasoning_is_restored_but_never_replaced(family, opener):
    talk = Talk(family)
    first, second = (
        talk.ask([user("Hi")], opener, *thought, "</think>", compact_call(family), tools=[EDIT])
        for thought in (ODD, ("Ot", "her"))
    )

    def replay(reasoning):
        message = replace(first.message, reasoning=reasoning)
        return talk.ids([user("Hi"), message, *results(first)], tools=[EDIT])

    assert extends(replay(None), first)
    assert extends(replay(first.whole.reasoning), first)
    assert extends(replay("Other\n"), second)
    assert "Edited" in talk.processor.tokenizer.decode(replay("Edited"))


def test_reasoning_that_the_template_drops_stays_dropped():
    talk = Talk("qwen")
    said = talk.ask([user("Hi")], "<think>Hm.</think>", *ODD)
    messages = [user("Hi"), said.message, user("More")]
    assert talk.ids(messages) == Talk("qwen").ids(messages)
    assert "Hm." not in talk.text(messages)


@pytest.mark.parametrize(
    ("tail", "settings"),
    [(["\n", "END", " never"], {"stop": "\nEND"}), ([" more"], {"max_tokens": len(ODD)})],
)
def test_a_reply_that_was_stopped_is_recalled_up_to_there(tail, settings):
    talk = Talk()
    said = talk.ask([user("Hi")], *ODD, *tail, settings=settings)
    kept = [*said.prompt, *(token.id for token in said.whole.tokens[: len(ODD)]), 2]
    assert talk.ids([user("Hi"), said.message, user("More")])[: len(kept)] == kept


def test_tokens_that_say_more_than_the_reply_are_not_recalled():
    for script, settings in [(["a", " Hello"], {"stop": "llo"}), (["a<|im_start|>b"], {})]:
        talk = Talk()
        messages = [user("Hi"), talk.ask([user("Hi")], *script, settings=settings).message]
        assert talk.ids(messages) == Talk().ids(messages)


def test_a_continued_message_is_recalled_whole():
    talk = Talk()
    said = talk.ask([user("Hi"), assistant("Wel")], "l: ", *ODD, continue_final=True)
    assert extends(talk.ids([user("Hi"), assistant("Well: Hello\n\nb"), user("More")]), said)


def test_a_turn_that_shares_its_segment_is_recalled_only_under_the_same_tools():
    source = "{% for m in messages %}{{ m.content }}{{ '<|im_end|>' * (m.role == 'assistant') }}"
    processor = TextProcessor.build(
        family_processor("qwen").tokenizer, source + "{% endfor %}", {}, {}
    )
    talk = Talk(processor=processor)
    said = talk.ask([user("Hi")], *ODD, tools=[READ])
    messages = [user("Hi"), said.message, user("More")]
    assert extends(talk.ids(messages, tools=[READ]), said)
    assert READ.description not in talk.text(messages, tools=[EDIT])


def test_a_history_from_elsewhere_is_looked_for_once():
    class Counting(MemoryMetadata):
        reads = 0

        def get(self, *arguments):
            self.reads += 1
            return super().get(*arguments)

    talk, messages = Talk(metadata=Counting()), [user("Hi"), assistant("Hello\n\nb")] * 20
    talk.ids(messages)
    talk.ids(messages + messages[:2])
    assert talk.pipeline.metadata.reads == 21
    said = talk.ask(messages[:1], *ODD)
    assert extends(talk.ids(messages[:3]), said)


def test_a_running_conversation_keeps_its_date_and_a_new_one_gets_todays():
    metadata, messages = MemoryMetadata(), [user("Hi")]

    def on(day):
        return Talk("granite", metadata=metadata, clock=lambda: EVE + timedelta(day))

    for day in (0, 0.01, 1.5, 4, 6):
        assert "March 09, 2031" in on(day).text(messages)
        messages = [*messages, assistant("Hello"), user("More")]
    edited = [*messages[:2], user("Edited"), *messages[3:7]]
    assert "March 09, 2031" in on(2).text(edited)
    assert "March 10, 2031" in on(0.01).text(messages[:1])
    assert "March 10, 2031" in on(0.01).text(messages[:3])
    assert "March 29, 2031" in on(20).text(messages)
    off = without("date", "granite", metadata=metadata, clock=lambda: EVE + timedelta(6))
    assert "March 15, 2031" in off.text(messages)


def test_only_what_is_new_is_tokenised_and_only_within_a_scope(monkeypatch):
    talk, seen = Talk(), []
    messages = [say(f"Message {n}.") for n in range(30) for say in (user, assistant)]
    talk.ids(messages)
    encode = talk.processor.tokenizer.encode
    monkeypatch.setattr(talk.processor.tokenizer, "encode", lambda t: seen.append(t) or encode(t))
    talk.ids([*messages, user("Quite new.")])
    assert seen == ["<|im_start|>user\nQuite new."]
    talk.pipeline.tokenize(Conversation(messages), Settings(cache_salt="a salt of this test's own"))
    assert len(seen) > len(messages)


TEXTS = st.lists(st.text(" \nab<>|[]é1", max_size=6), min_size=1, max_size=4)


def check_segments(tokenizer, source, texts):
    chat = ChatFormat(source, tokenizer)
    whole = chat.template.render({"messages": [{"content": text} for text in texts]})
    assert chat.encode(Conversation([*map(user, texts)]), 999).ids.tolist() == tokenizer.encode(
        whole
    )


@given(texts=TEXTS)
def test_segments_give_the_ids_of_a_whole_tokenisation(texts):
    source = "{% for m in messages %} <|im_start|>{{ m.content }}<|im_end|>\n {% endfor %}"
    check_segments(family_processor("smollm2").tokenizer, source, texts)


@given(texts=TEXTS)
def test_so_they_do_with_sentencepiece_and_tokens_that_strip(sentencepiece, stripping, texts):
    source = (
        "{% for m in messages %}a [INST] {{ m.content }} [/INST]{{ m.content }}</s>{% endfor %}"
    )
    check_segments(sentencepiece, source, texts)
    check_segments(stripping, source, texts)


@pytest.fixture(scope="session")
def stripping(sentencepiece):
    backend = tokenizers.Tokenizer.from_str(sentencepiece.to_json())
    backend.add_special_tokens(
        [
            tokenizers.AddedToken("[INST]", lstrip=True, normalized=False),
            tokenizers.AddedToken("[/INST]", rstrip=True, normalized=False),
            tokenizers.AddedToken("</s>", normalized=True),
        ]
    )
    return Tokenizer(backend, {})


def test_an_lru_cache_is_bounded_and_keeps_what_is_used():
    cache = ScopedLru(20_000)
    cache.put("used", 1, 700)
    cache.put("huge", 1, 20_000)
    for number in range(100):
        cache.put(number, number + 1, 700)
        assert cache.get("used")
    assert not cache.get("huge")
    assert sum(cache.get(number) is not None for number in range(100)) <= 20
    assert cache.get(0) is None


@pytest.mark.parametrize("family", NAMES)
def test_resuming_from_the_last_turn_changes_no_token(family, monkeypatch):
    """Through random turns, retries, edits and changes of tools, against starting afresh."""
    talk, random = Talk(family, clock=lambda: EVE), Random(5)
    afresh = replace(talk.pipeline, _histories=Histories(size=0))
    laid_out = []
    add = VariableBuilder._add_assistant
    monkeypatch.setattr(VariableBuilder, "_add_assistant", lambda *a: laid_out.append(1) or add(*a))
    messages, tools, spared = [system("Be brief."), user("Hi")], [EDIT], 0
    for step in range(40):
        conversation = Conversation(messages, tools=tools)
        laid_out.clear()
        expected = afresh.tokenize(conversation)
        spared += len(laid_out)
        laid_out.clear()
        thought = {"qwen": "<think>Hm.</think>", "dsml": "Hm.</think>"}.get(family, "")
        script = random.choice([ODD, [compact_call(family)]])
        said = talk.ask(messages, thought, *script, tools=tools)
        spared -= len(laid_out)
        assert said.prompt == expected
        turns = [place for place, each in enumerate(messages) if each.role != "system"]
        match random.choice(["on"] * 7 + ["retry", "edit", "tools"]):
            case "on":
                reply = random.choice([said.message, replace(said.message, reasoning=None)])
                notice = random.choice([[], [system(f"{step} left")]])
                messages = [*messages, reply, *(results(said) or [user(f"<{step}>")]), *notice]
            case "edit":
                messages, place = [*messages], random.choice(turns)
                messages[place] = replace(messages[place], content=f"Edit {step}")
            case "tools":
                tools = random.choice([[EDIT], [EDIT, READ]])
    assert spared > 200
