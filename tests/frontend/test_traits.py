# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)
"""Templates with the habits of real ones, which mislead a careless probe."""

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


def test_a_template_may_add_to_the_list_of_messages():
    source = "{% set messages = messages + [] %}" + FAMILIES["mistral-named"].template
    assert processor(source, "mistral").chat.traits.tool_parser.name == "mistral-named"
