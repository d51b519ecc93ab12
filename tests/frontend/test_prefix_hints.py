"""The hints of where later prompts leave a prompt, against those very prompts."""

from dataclasses import replace

import pytest

from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.settings import Settings
from rorqual.frontend.templates.template import ChatTemplate
from rorqual.frontend.text_processor import TextProcessor
from rorqual.prompt.parts import ToolCall
from tests.frontend.families import FAMILIES, REAL, family_processor
from tests.frontend.talk import EDIT, READ, Talk, shared, system, user
from tests.frontend.test_images import pipeline_for, request
from tests.pictures import drawn, parts
from tests.server import sdks

pytestmark = pytest.mark.slow

FEW = 8  # Tokens by which a hint may fall short.
SYSTEM = system("You are a careful assistant, and you answer in few words. " * 3)
ANSWER = Message("assistant", "Done.", reasoning="That is all.")
ROUND = [
    Message("assistant", "", reasoning="Look.", tool_calls=[ToolCall("a", "read", "{}")]),
    Message("tool", "Again, please.", tool_call_id="a"),
]
ASKED = [SYSTEM, user("Begin."), *ROUND, ANSWER, user("Again, please.")]


def prepared(talk, messages, tools=(READ,), **fields):
    conversation = Conversation(messages, tools=tools, **fields)
    return talk.pipeline.prepare("id", [conversation], Settings()).replies[0].request


def kept(talk, messages, **fields):
    """The hint, and how much of the prompt truly survives the user's next message."""
    now = prepared(talk, messages, **fields)
    later = prepared(talk, [*messages, ANSWER, user("Next.")], **fields)
    return now.stable_prefix, shared(now.prompt, later.prompt)


def with_template(source):
    return Talk(processor=TextProcessor.build(family_processor("qwen").tokenizer, source, {}, {}))


@pytest.mark.parametrize("family", [*REAL, *FAMILIES])
def test_the_shared_prefix_is_what_other_conversations_begin_with(family):
    talk = Talk(family)
    for opening, tools in [
        ([SYSTEM], [READ]),
        ([SYSTEM], [replace(READ, description="?")]),
        ([], [EDIT]),
    ]:
        first, *others = (
            prepared(talk, [*opening, *messages], tools)
            for messages in (ASKED[1:], [user("Begin.")], [user("\n\n1")], [user(" Zebra")])
        )
        common = min(shared(first.prompt, other.prompt) for other in others)
        assert {other.shared_prefix for other in others} == {first.shared_prefix}
        assert common - FEW <= first.shared_prefix <= common


def test_tools_that_move_to_the_last_message_are_shared_only_by_first_turns():
    talk = with_template(
        "{% for m in messages %}<|im_start|>{{ tools | tojson if loop.last }}\n{{ m.content }}"
        "{% endfor %}<tool_call>"
    )
    later, first = (prepared(talk, messages) for messages in (ASKED, ASKED[:2]))
    assert later.shared_prefix <= shared(later.prompt, first.prompt) < first.shared_prefix


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "glm-4.5", "harmony", "nemotron"])
@pytest.mark.parametrize("served", [True, False], ids=["turn by turn", "afresh"])
def test_the_stable_prefix_is_what_survives_the_users_next_message(family, served):
    talk = Talk(family)
    for rounds in range(4):
        hint, truth = kept(talk if served else Talk(family), ASKED + ROUND * rounds)
        assert truth - FEW - 4 <= hint <= truth


def test_a_system_message_that_is_shown_as_the_users_begins_a_new_loop():
    hint, truth = kept(Talk("qwen3.5"), [*ASKED, *ROUND, system("Hurry."), *ROUND])
    assert truth - FEW <= hint <= truth


def test_it_holds_where_replies_are_replayed_and_the_tools_change():
    talk, messages = Talk("qwen3.5"), [SYSTEM, user("Begin.")]
    call = "<tool_call>\n<function=read>\n</function>\n</tool_call>"
    for script in (["He", "llo"], ["Hm.</think>", call], ["So.</think>", call]):
        said = talk.ask(messages, *script, tools=[READ], thinking=len(messages) > 2)
        messages = [*messages, said.message, ROUND[1] if said.whole.calls else user("On.")]
    for tools in ([READ], [READ, EDIT], [READ]):
        hint, truth = kept(talk, messages, tools=tools)
        assert truth - FEW <= hint <= truth


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("smollm2", {}),
        ("smollm3", {}),
        ("dsml", {}),
        ("qwen3.5", {"variables": {"preserve_thinking": True}}),
    ],
)
def test_there_is_none_where_the_template_keeps_everything(family, fields):
    talk = Talk(family)
    assert kept(talk, ASKED + ROUND, **fields) == (
        None,
        len(prepared(talk, ASKED + ROUND, **fields).prompt),
    )


def test_settings_and_tools_decide_whether_reasoning_is_kept():
    dsml, qwen = Talk("dsml"), Talk("qwen3.5")
    assert [kept(dsml, ASKED[:2], tools=tools)[0] is None for tools in ([READ], [])] == [
        True,
        False,
    ]
    hints = [kept(qwen, ASKED, variables={"preserve_thinking": on})[0] for on in (True, False)]
    assert [hint is None for hint in hints] == [True, False]


def test_nothing_is_promised_where_earlier_turns_change_too():
    talk = with_template(
        "{% for m in messages %}<|im_start|>"
        "{{ m.content if loop.revindex < 3 else m.content.split('</think>')[-1] }}{% endfor %}"
    )
    assert kept(talk, ASKED)[0] == 0


def test_a_template_that_refuses_the_samples_still_serves():
    talk = with_template(
        "{# </think> #}{{ 'Yes' if 'Begin.' in messages[-1].content else raise_exception('no') }}"
    )
    served = prepared(talk, ASKED[:2])
    assert (served.shared_prefix, served.stable_prefix) == (0, 0)


def test_a_follow_up_turn_is_rendered_once_and_other_scopes_learn_nothing(monkeypatch):
    talk, rendered, render = Talk("qwen3.5"), [], ChatTemplate.render
    prepared(talk, ASKED[:2])
    monkeypatch.setattr(ChatTemplate, "render", lambda *a: rendered.append(1) or render(*a))
    for end in (4, 6, 8, 10):
        prepared(talk, (ASKED + ROUND * 2)[:end])
    assert len(rendered) == 4
    talk.pipeline.erase(lambda tenant: True)
    for tenant in (talk.pipeline.tenant, "stranger"):
        talk.pipeline = talk.pipeline.for_tenant(tenant)
        rendered.clear()
        prepared(talk, ASKED)
        assert len(rendered) == 5  # The prompt, its opening, and three samples.


def test_images_count_as_their_tokens():
    pipeline = pipeline_for(FAMILIES["qwen3.5"].template)
    called = sdks.assistant("", ("a", "read", "{}"), reasoning="Look.")
    opening = [sdks.system(SYSTEM.content), sdks.user(parts(drawn(), "What is it?"))]
    messages = [*opening, called, sdks.result("a", parts(drawn(seed=1)))]
    now = request(pipeline, *messages)
    later = request(pipeline, *messages, sdks.assistant("A whale."), sdks.user("Next."))
    first, second = now.images
    truth = shared(now.prompt, later.prompt)
    assert first.positions[-1] < truth - FEW <= now.stable_prefix <= truth < second.positions[0]
    common = shared(now.prompt, request(pipeline, opening[0], sdks.user("Hello")).prompt)
    assert common - FEW <= now.shared_prefix <= common <= first.positions[0]
