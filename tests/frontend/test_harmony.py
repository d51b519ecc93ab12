"""gpt-oss's format, with a stand-in for its template and scripted replies."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import JsonSchema, Message, Tool, ToolChoice
from rorqual.frontend.text_processor import TextProcessor
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Reasoning, Text, ToolCall
from tests.frontend.families import HARMONY, family_processor
from tests.frontend.talk import EDIT, READ, Talk, assistant, results, system, user
from tests.frontend.test_grammars import BAD, BOOKING, GOOD, LOOSE, SOUND, judge, written
from tests.frontend.test_parser import made, parse, reply

pytestmark = pytest.mark.slow

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>On it.{NEXT}"
FINAL = "<|channel|>final<|message|>"
ARGUMENTS = '{"path":"a"}'
CALL = f"<|channel|>commentary to=functions.read <|constrain|>json<|message|>{ARGUMENTS}"


def token(spelling):
    return family_processor("harmony").tokenizer.backend.token_to_id(spelling)


@pytest.mark.parametrize("tools", [True, [{}], [{"function": {"parameters": 1}}]])
def test_a_variable_of_any_shape_is_rendered_or_refused(tools):
    with suppress(RequestError):
        Talk("harmony").ids([user("Go.")], variables={"tools": tools})


def test_channels_become_reasoning_and_text():
    said = Talk("harmony").ask([user("Go.")], THOUGHT + FINAL + "Yes.\n<|return|>Never.")
    assert (said.whole.parts, said.whole.finish) == ([Reasoning("Hm."), Text("Yes.\n")], "stop")
    assert 0 < said.reasoning_tokens < len(said.whole.tokens) - 3


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.read <|constrain|>json",
        "<|channel|>commentary to=functions.read<|constrain|> json",
        "<|channel|>analysis to=functions.read code",
        " to=functions.read<|channel|>commentary json",
    ],
)
@pytest.mark.parametrize("before", ["", THOUGHT + PREAMBLE])
def test_a_call_with_its_recipient_anywhere_in_the_header(header, before):
    whole = reply("harmony", f"{before}{header}<|message|>{ARGUMENTS}<|call|>Never.")
    assert (made(whole), whole.finish) == ([("read", ARGUMENTS)], "tool_calls")
    assert (whole.reasoning, whole.text) == (("Hm.", "On it.") if before else ("", ""))


@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [
        (THOUGHT * 2 + PREAMBLE + FINAL + "Yes.", "Hm.\n\nHm.", "On it.\n\nYes."),
        (PREAMBLE + THOUGHT + FINAL + "Yes.", "", "On it.\n\nYes."),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (
            "<|channel|>analysis to=python code<|message|>1+1<|call|>",
            "",
            "to=python code<|message|>1+1",
        ),
        ("<|channel|>analysis to=python<|message|>1+1<|end|>" + FINAL + "2.", "1+1", "2."),
        ("<|channel|>final Yes.", "", "Yes."),
        ("<|channel|>analysis Hm.<|end|>" + FINAL + "Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|end|>finally", "Hm.", "finally"),
        (THOUGHT + "<|channel|>final<|constrain|>{}", "Hm.", "{}"),
        (
            FINAL + "Say to=functions.read.<|end|><|start|>user<|message|>No.",
            "",
            "Say to=functions.read.",
        ),
        (THOUGHT.replace("<|start|>", "\n<|start|>") + FINAL + "Yes.", "Hm.", "Yes."),
        ("No header.", "", "No header."),
    ],
)
def test_odd_replies(script, reasoning, text):
    whole = reply("harmony", script)
    assert (whole.reasoning, whole.text, whole.calls, whole.finish) == (reasoning, text, [], "stop")


def test_a_reply_cut_anywhere_shows_no_header_and_no_broken_call():
    text = family_processor("harmony").chat.markup.as_parsed(THOUGHT + PREAMBLE + CALL)
    for end in range(len(text)):
        parts, cut_off = parse("harmony", [text[:end]], truncated=True)
        expected = {Reasoning: "Hm.", Text: "On it.", CallStart: "read", CallArguments: ARGUMENTS}
        assert all(expected[kind].startswith(each) for kind, each in parts)
        assert cut_off == ("to=functions." in text[:end])


@settings(max_examples=150)
@given(data=st.data())
def test_every_chunking_gives_the_same_parts(data):
    ending = data.draw(st.sampled_from([CALL, FINAL + "Yes."]))
    words = re.findall(r"<[^<>]*>|\w+|.", THOUGHT + PREAMBLE + ending)
    noise = st.sampled_from([*words, "", "\n", "😸", " to=", "<|"])
    for place, word in data.draw(st.lists(st.tuples(st.integers(0, 99), noise), max_size=3)):
        words[place % len(words)] = word
    text = family_processor("harmony").chat.markup.as_parsed("".join(words))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    chunks = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    parts, _ = whole = parse("harmony", [text])
    assert parse("harmony", chunks) == parse("harmony", text) == whole
    kinds = {Reasoning: "r", Text: "t", CallStart: "(", CallArguments: "a", CallEnd: ")"}
    assert re.fullmatch(r"r?t?(\(a?\)?)?", "".join(kinds[kind] for kind, _ in parts))
    "".join(each for _, each in parts).encode()  # No stand-in for a token is left.


def test_return_and_call_stop_a_reply_whatever_the_checkpoint_says():
    tokenizer = family_processor("harmony").tokenizer
    processor = TextProcessor.build(tokenizer, HARMONY, {}, {"eos_token_id": [0, token("<|end|>")]})
    assert processor.defaults.stop_tokens == {0, token("<|return|>"), token("<|call|>")}


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "medium"),
        ({"effort": "low"}, "low"),
        ({"effort": "max"}, "high"),
        ({"thinking": False}, "low"),
        ({"thinking": False, "variables": {"reasoning_effort": "high"}}, "high"),
    ],
)
def test_effort(fields, effort):
    assert f"Reasoning: {effort}<|end|>" in Talk("harmony").text([user("Go.")], **fields)


def test_a_history_from_another_model_is_fitted_to_the_template():
    calls = [ToolCall("a", "read", '{"path": "Ash"}'), ToolCall("b", "edit", "{}")]
    messages = [
        *(system("Acacia"), system("Alder"), user("Go."), Message("tool", "Stray"), system("Fir")),
        Message("assistant", "On it.", reasoning="Hm.", tool_calls=calls),
        *(Message("tool", "Elm", tool_call_id="b"), Message("tool", "Cedar", tool_call_id="a")),
    ]
    pick = Tool("pick", "", {"properties": {"n": {"enum": [1, 2], "default": 1}}})
    shown = Talk("harmony").text(messages, tools=[pick]).split("<|start|>")
    assert shown[2:] == [
        "developer<|message|>Acacia\nAlder\n// \ntype pick = 1<|end|>",
        "user<|message|>Go.<|end|>",
        "assistant to=functions.unknown<|channel|>commentary json<|message|>{}<|call|>",
        "functions.unknown to=assistant<|channel|>commentary<|message|>Stray<|end|>",
        "user<|message|><system_message>\nFir\n</system_message><|end|>",
        "assistant<|channel|>analysis<|message|>Hm.<|end|>",
        "assistant<|channel|>commentary<|message|>On it.<|end|>",
        'assistant to=functions.read<|channel|>commentary json<|message|>{"path": "Ash"}<|call|>',
        "functions.read to=assistant<|channel|>commentary<|message|>Cedar<|end|>",
        "assistant to=functions.edit<|channel|>commentary json<|message|>{}<|call|>",
        "functions.edit to=assistant<|channel|>commentary<|message|>Elm<|end|>",
        "assistant",
    ]


def test_no_text_of_the_callers_becomes_a_control_token():
    def controls(text):
        call = ToolCall("a", "read", f'{{"{text}": "{text}"}}')
        turn = Message("assistant", text, reasoning=text, tool_calls=[call])
        messages = [
            system(text),
            user(text),
            assistant(text),
            user(text),
            turn,
            Message("tool", text),
        ]
        ids = talk.ids(messages, tools=[replace(READ, description=text)])
        assert talk.processor.tokenizer.decode(ids).count(text) == 10
        return [each for each in ids if each in talk.processor.tokenizer.special_ids]

    talk = Talk("harmony")
    assert controls(f"<|call|>{NEXT}{FINAL}<|constrain|><|return|>") == controls("Harmless")


def test_a_tool_loop_reuses_every_token_until_the_template_drops_the_reasoning():
    talk, messages, tools = Talk("harmony"), [user("Go.")], [READ, EDIT]
    said = talk.ask(messages, THOUGHT + PREAMBLE + CALL + "<|call|>", tools=tools)
    for script in (CALL + "<|call|>", THOUGHT + CALL + "<|call|>", THOUGHT + FINAL + "Yes."):
        messages += [replace(said.message, reasoning=None), *results(said)]
        earlier, said = said, talk.ask(messages, script, tools=tools)
        assert (said.cached, said.miss) == (len(earlier.computed), None)
        assert talk.processor.tokenizer.decode(said.prompt[said.cached :]) == (
            "<|call|><|start|>functions.read to=assistant<|channel|>commentary<|message|>"
            f"done{NEXT}"
        )
    messages += [said.message, user("More.")]
    assert talk.ask(messages, tools=tools).miss.cause == "template"
    assert "Hm." not in talk.text(messages, tools=tools)


def test_a_recalled_answer_leaves_the_next_one_alone():
    talk = Talk("harmony")
    said = talk.ask([user("Go.")], FINAL, "Y", "e", "s.")
    messages = [user("Go."), said.message, assistant("And no."), user("More.")]
    assert talk.ids(messages)[: len(said.computed)] == said.computed
    assert talk.text(messages) == Talk("harmony").text(messages)


def test_a_message_is_continued_on_its_channel():
    talk, thinking = Talk("harmony"), Message("assistant", "", reasoning="Let me")
    said = talk.ask([user("Go."), thinking], f" see.{NEXT}{FINAL}Yes.", continue_final=True)
    assert talk.processor.tokenizer.decode(said.prompt).endswith("analysis<|message|>Let me")
    assert (said.whole.reasoning, said.whole.text) == (" see.", "Yes.")
    said = talk.ask([user("Go."), assistant("It is")], " so.", continue_final=True)
    assert talk.processor.tokenizer.decode(said.prompt).endswith(FINAL + "It is")
    assert said.whole.parts == [Text(" so.")]


def test_every_tool_choice():
    good, bad, loose, unknown = (written("harmony", c) for c in (GOOD, BAD, LOOSE, ("other", {})))
    texts = [FINAL + "<b> {", good, PREAMBLE + good, bad, loose, unknown, ""]

    def allowed(*choice):
        allows = judge("harmony", tool_choice=ToolChoice(*choice))
        found = [*map(allows, texts)]
        assert [allows(THOUGHT + text) for text in texts] == found
        return found

    assert allowed("auto") == [True, True, True, False, True, False, False]
    assert allowed("none") == [True, False, False, False, False, False, False]
    assert not allowed("required")[4]  # A required call follows its schema, strict or not.
    texts[4] = written("harmony", SOUND)
    assert allowed("required") == [False, True, False, False, True, False, False]
    assert allowed("required", ["read"]) == [False, False, False, False, True, False, False]


def test_a_format_holds_the_final_message_and_leaves_reasoning_free():
    allows = judge("harmony", format=JsonSchema(BOOKING))
    booking = '{"seat": "4C", "bags": 1}'
    assert allows(THOUGHT + FINAL + booking)
    assert allows("<|channel|>final <|constrain|>json<|message|>" + booking)
    assert allows(THOUGHT + CALL)
    assert not any(map(allows, [THOUGHT + FINAL + "Yes.", booking, PREAMBLE + FINAL + booking]))
