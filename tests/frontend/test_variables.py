"""What the model is shown of tools, calls, results and later system messages."""

import json
from dataclasses import replace

import pytest

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import JsonSchema, Message, Tool, ToolChoice
from rorqual.frontend.text_processor import TextProcessor
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.prompt.parts import Reasoning, Text, ToolCall
from tests.checkpoints import GRANITE_MOE
from tests.frontend.families import FAMILIES, NAMES, UNTYPED, family_processor
from tests.frontend.talk import EDIT, READ, Talk, assistant, system, user

pytestmark = pytest.mark.slow

CALLS = [ToolCall("a", "read", '{"path":"Ash"}'), ToolCall("b", "edit", '{"z": "Birch", "a": 1}')]


def turn(*calls):
    return Message("assistant", "", tool_calls=calls)


def result(text, call_id=None):
    return Message("tool", text, tool_call_id=call_id)


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


def with_template(source):
    return Talk(processor=TextProcessor.build(family_processor("qwen").tokenizer, source, {}, {}))


def test_the_tool_parser_follows_from_the_template():
    others = {"lfm2": "pythonic", "qwen3.5": "qwen-coder", "glm-4.5": "glm", "glm-4.7": "glm"}
    others |= dict.fromkeys(("smollm2", "smollm3", "qwen"), "hermes")
    for name in (*NAMES, *UNTYPED):
        assert family_processor(name).chat.traits.tool_parser.name == others.get(name, name)


@pytest.mark.parametrize("family", ["granite", "qwen", "llama3", "mistral-named", "dsml"])
def test_a_template_that_knows_tools_gives_the_ids_of_transformers(family):
    from transformers import PreTrainedTokenizerFast

    talk = Talk(family)
    if family == "granite":
        reference = PreTrainedTokenizerFast.from_pretrained(Checkpoint.open(GRANITE_MOE).folder)
    else:
        reference = PreTrainedTokenizerFast(tokenizer_object=talk.processor.tokenizer.backend)
        reference.chat_template = FAMILIES[family].template
    function = {"name": "read", "arguments": {"path": "<é> [a|b]", "at": 1}}
    calls = [{"id": "call00000", "type": "function", "function": function}]
    theirs = [
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "<ok>", "tool_call_id": "call00000"},
    ]
    call = ToolCall("x", "read", json.dumps(function["arguments"]))
    ours = [user("Read it."), replace(turn(call), reasoning="Hm."), result("<ok>", "x")]
    count = 1 if family == "granite" else 3  # Its template drops calls.
    shown = {"name": "read", "description": READ.description, "parameters": READ.parameters}
    assert talk.ids(ours[:count], tools=[READ]) == reference.apply_chat_template(
        theirs[:count],
        tools=[{"type": "function", "function": shown}],
        add_generation_prompt=True,
        return_dict=False,
    )


@pytest.mark.parametrize("family", NAMES)
def test_every_model_sees_its_tools_and_history_and_the_prompt_only_grows(family):
    talk = Talk(family)
    messages = [system("Acacia"), user("Alder"), system("Apple")]
    steps = [
        [turn(*CALLS), result("Elm", "b"), result("Cedar", "a"), system("Fir")],
        [assistant("Hazel"), user("Larch"), user("Lime"), system("Maple")],
        [turn(CALLS[0]), result("Oak"), user("Pine")],
    ]
    earlier = talk.ids(messages, tools=[READ, EDIT])
    for step in steps:
        later = talk.ids(messages := messages + step, tools=[READ, EDIT])
        assert later[: len(earlier) - 1] == earlier[:-1]  # What follows may change the last.
        earlier = later
    text = talk.processor.tokenizer.decode(earlier)
    words = "Acacia Alder Apple Ash Birch Cedar Elm Fir Hazel Larch Lime Maple Oak Pine"
    assert in_order(text, *words.split())
    assert in_order(text, EDIT.description, READ.description, "Alder")
    keys = {"lfm2": ("z=", "a="), "gemma4": ("a:", "z:")}  # Gemma's template sorts them.
    assert in_order(text.partition("Ash")[2], *keys.get(family, ('"z"', '"a"')))


def test_a_template_with_an_unknown_way_to_call_gets_the_convention():
    talk = with_template(
        "{{ tools or '' }}{% for m in messages %}<|im_start|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}CALL {{ c.function }}{% endfor %}<|im_end|>{% endfor %}"
    )
    text = talk.text([user("Go."), turn(CALLS[0]), result("Cedar")], tools=[READ])
    assert "CALL" not in text
    assert text.count(READ.description) == 1
    assert '<tool_call>\n{"name": "read", "arguments": {"path": "Ash"}}\n</tool_call>' in text


def test_a_template_that_hoists_or_refuses_system_messages():
    rest = "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.content }}{% endfor %}"
    hoists = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + rest
    refuses = "{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + rest
    for source in (hoists, refuses):
        text = with_template(source).text([system("Acacia"), user("Alder"), system("Apple")])
        assert in_order(text, "Acacia", "Alder", "<system_message>\nApple")


def test_reasoning_goes_into_the_text_where_a_template_has_no_field_for_it():
    talk = with_template("{# </think> #}{% for m in messages %}{{ m.content }}|{% endfor %}")
    ids = talk.ids([user("a"), Message("assistant", "c", reasoning="b")])
    assert ids == talk.processor.tokenizer.encode("a|<think>\nb\n</think>\n\nc|")


def test_careless_histories_give_the_tokens_of_careful_ones():
    talk = Talk("mistral-named")
    first, second = result("Cedar", "a"), result("Elm", "b")
    careful = talk.ids([user("Go."), turn(*CALLS), first, second])
    for careless in (
        [turn(*CALLS), second, first],
        [turn(CALLS[0]), turn(CALLS[1]), first, second],
        [replace(turn(*CALLS), content=" \n"), second, result("Cedar", "lost")],
        [turn(*(replace(call, id="") for call in CALLS)), result("Cedar"), result("Elm")],
        [turn(*(replace(call, id="b") for call in CALLS)), result("Cedar", "b"), second],
    ):
        assert talk.ids([user("Go."), *careless]) == careful
    assert "call00000 (no result)" in talk.text([user("Go."), turn(*CALLS), second])
    assert "Elm" in talk.text([user("Go."), second])


@pytest.mark.parametrize("broken", ['{"path": "Ash', "[1]", "NaN", "[" * 5000])
def test_broken_arguments_are_shown_as_one_string(broken):
    text = Talk("qwen").text([user("Go."), turn(ToolCall("a", "read", broken))])
    assert json.dumps({"arguments": broken}) in text


def test_a_deferred_tool_appears_where_it_is_loaded():
    talk, hidden = Talk("qwen"), replace(EDIT, deferred=True)
    messages = [user("Alder"), turn(CALLS[0]), replace(result("Cedar"), loads=[hidden])]
    assert talk.ids(messages[:1], tools=[READ, hidden]) == talk.ids(messages[:1], tools=[READ])
    assert in_order(talk.text(messages, tools=[READ, hidden]), "Cedar", EDIT.description)
    said = talk.ask(messages, tools=[hidden], tool_choice=ToolChoice("required"))
    assert "edit" in said.grammar


def test_neither_tool_choice_nor_strictness_nor_a_format_changes_the_prompt():
    talk, messages = Talk("granite"), [user("Go.")]
    plain = talk.ids(messages, tools=[READ, EDIT])
    for choice in (ToolChoice("none"), ToolChoice("required", ["read"], parallel=False)):
        assert talk.ids(messages, tools=[READ, EDIT], tool_choice=choice) == plain
    assert talk.ids(messages, tools=[replace(READ, strict=True), EDIT]) == plain
    assert talk.ids(messages, tools=[READ, EDIT], format=JsonSchema({"type": "array"})) == plain


def test_thinking_and_effort_reach_the_template():
    talk = with_template("{{ enable_thinking }} {{ reasoning_effort }}")
    assert talk.text([user("a")]) == " "
    assert talk.text([user("a")], effort="low") == "True low"
    assert talk.text([user("a")], effort="low", thinking=False) == "False "
    assert talk.text([user("a")], thinking=True, variables={"enable_thinking": 0}) == "0 "


@pytest.mark.parametrize("family", NAMES)
def test_a_final_message_is_continued(family):
    talk = Talk(family)
    said = talk.ask([user("Go."), assistant("One, ")], " two.", continue_final=True)
    assert talk.processor.tokenizer.decode(said.prompt).endswith("One, ")
    assert said.whole.parts == [Text(" two.")]


@pytest.mark.parametrize("family", ["qwen", "dsml"])
def test_reasoning_is_continued(family):
    talk, begun = Talk(family), Message("assistant", "", reasoning="Hm,")
    said = talk.ask([user("Go."), begun], " yes.</think>Yes.", continue_final=True)
    assert talk.processor.tokenizer.decode(said.prompt).endswith("Hm,")
    assert said.whole.parts == [Reasoning(" yes."), Text("Yes.")]


@pytest.mark.parametrize(
    ("fields", "field", "complaint"),
    [
        ({"tools": [Tool("a b", path="tools[0]")]}, "tools[0]", "not 'a b'"),
        ({"tools": [READ, replace(READ, path="tools[1]")]}, "tools[1]", "two tools"),
        ({"tool_choice": ToolChoice("required")}, "tool_choice", "no tools"),
        ({"tools": [READ], "tool_choice": ToolChoice("auto", ["x"])}, "tool_choice", "names 'x'"),
        ({"continue_final": True}, "messages[0]", "only an assistant's text"),
    ],
)
def test_what_cannot_be_served_is_named(fields, field, complaint):
    with pytest.raises(RequestError, match=complaint) as error:
        Talk().ask([user("Go.")], **fields)
    assert error.value.field == field
