# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)
"""Templates with the habits of real ones, which mislead a careless probe."""

from dataclasses import replace

import pytest

from rorqual.frontend.conversation import Message
from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.prompt.parts import ToolCall
from tests.frontend.families import FAMILIES, family_processor
from tests.frontend.talk import READ, Talk, assistant, system, user

pytestmark = pytest.mark.slow

CALLED = [
    Message("assistant", "", tool_calls=[ToolCall("a", "read", '{"path": "Oak"}')]),
    Message("tool", "Elm", tool_call_id="a"),
]
TURNS = "{% for m in messages %}<|im_start|>{{ m.content }}CHECK<|im_end|>{% endfor %}"


def processor(source, family="qwen"):
    return TextProcessor.build(
        Tokenizer(family_processor(family).tokenizer.backend, {}), source, {}, {}
    )


@pytest.mark.parametrize(
    ("family", "head"),
    [("deepseek-v3", "function<｜tool▁sep｜>{}\n```json\n"), ("deepseek-v3.1", "{}<｜tool▁sep｜>")],
)
def test_deepseek_is_told_of_tools_and_shown_calls_in_its_own_syntax(family, head):
    text = Talk(family).text([user("Go."), *CALLED], tools=[READ])
    told, _, history = text.partition("<｜User｜>")
    opener = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
    assert READ.description in told
    assert opener + head.format("NAME") in told
    assert opener + head.format("read") + '{"path": "Oak"}' in history
    assert "<｜tool▁output▁begin｜>Elm<｜tool▁output▁end｜>" in history


def test_the_token_that_closes_a_turn_stops_a_reply_though_the_checkpoint_omits_it():
    assert processor(TURNS).defaults.stop_tokens == frozenset()  # Text comes before the token.
    closing = processor(TURNS.replace("CHECK", ""))
    assert closing.defaults.stop_tokens == {closing.tokenizer.backend.token_to_id("<|im_end|>")}


def test_a_later_system_message_does_not_upset_a_template_that_counts_turns():
    check = (
        "{% set turn = loop.index0 - (messages[0].role == 'system') %}"
        "{% if turn >= 0 and (m.role == 'user') != (turn is even) %}{{ raise_exception('no') }}"
        "{% endif %}"
    )
    messages = [user("Ash"), system("Birch"), assistant("Cedar"), user("Elm")]
    assert "Birch" in Talk(processor=processor(TURNS.replace("CHECK", check))).text(messages)


def test_the_system_text_stays_in_a_tool_loop():
    forgetful = FAMILIES["mistral"].template.replace(
        "[SYSTEM_PROMPT]{{ m.content }}",
        "[SYSTEM_PROMPT]{{ m.content if messages[-1].role == 'user' else '' }}",
    )
    talk = Talk(processor=processor(forgetful, "mistral"))
    assert "Birch" in talk.text([system("Birch"), user("Go."), *CALLED], tools=[READ])


@pytest.mark.parametrize(
    ("family", "stops"),
    [("gemma4", ["<turn|>", "<|tool_response>"]), ("glm-4.7", ["<|user|>", "<|observation|>"])],
)
def test_a_reply_stops_where_a_result_or_the_user_would_follow(family, stops):
    built = processor(FAMILIES[family].template, family)
    assert built.defaults.stop_tokens == {*map(built.tokenizer.backend.token_to_id, stops)}


@pytest.mark.parametrize(("effort", "shown"), [("low", "low"), ("high", "xhigh"), ("max", "xhigh")])
def test_an_effort_has_a_name_that_the_template_takes(effort, shown):
    talk = Talk(processor=processor(FAMILIES["qwen3.5"].template + "={{ reasoning_effort }}"))
    assert talk.text([user("Go.")], effort=effort).endswith("=" + shown)


@pytest.mark.parametrize("opening", [[], [system("Birch")]])
def test_a_template_with_no_switch_is_told_in_words_not_to_think(opening):
    source = TURNS + "{{ '<think>' if '/no_think' not in messages[0].content else '</think>' }}"
    talk, messages = Talk(processor=processor(source)), [*opening, user("Go.")]
    assert talk.text(messages, thinking=False).endswith("</think>")
    assert "/no_think" not in talk.text(messages, thinking=True) + talk.text(messages)
    switched = Talk(processor=processor(source + "{{ enable_thinking }}"))
    assert "/no_think" not in switched.text(messages, thinking=False)


def test_gemma_is_shown_its_text_before_its_calls_and_its_turn_stays_open():
    text = Talk("gemma4").text([user("Go."), replace(CALLED[0], content="Look."), CALLED[1]])
    assert text.endswith(
        '<|turn>model\nLook.<|tool_call>call:read{path:<|"|>Oak<|"|>}<tool_call|>'
        '<|tool_response>response:read{value:<|"|>Elm<|"|>}<tool_response|>'
    )


def test_an_answer_of_gemmas_that_is_recalled_does_not_displace_the_next():
    talk = Talk("gemma4")
    messages = [user("Go."), talk.ask([user("Go.")], "Ash").message, assistant("Elm"), user("On.")]
    assert "model\nAsh<turn|>\n<|turn>model\nElm<turn|>" in talk.text(messages)


def test_mistrals_reasoning_is_written_without_line_breaks():
    talk = Talk(processor=processor("{# [/THINK] #}" + FAMILIES["mistral"].template, "mistral"))
    messages = [user("Go."), Message("assistant", "Elm", reasoning="Hm."), user("On.")]
    assert "[/INST][THINK]Hm.[/THINK]Elm</s>" in talk.text(messages)


def test_a_template_may_add_to_the_list_of_messages():
    source = "{% set messages = messages + [] %}" + FAMILIES["mistral-named"].template
    assert processor(source, "mistral").chat.traits.tool_parser.name == "mistral-named"
