"""Reasoning is limited, switched and sent back in the forms that clients really use."""

import html
from contextlib import closing
from dataclasses import replace

import pytest

from rorqual.frontend.text_processor import TextProcessor
from tests.frontend.families import QWEN, QWEN3_5, bytewise_processor
from tests.scripted import ScriptedEngine, serving
from tests.server.sdks import APIS, Chat, Messages, Responses, assistant, result, tool, user

READ = tool("read", path={"type": "string"})
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
RAMBLE = "so " * 100 + "there."
ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = f"{NEXT}<|channel|>final<|message|>"
# What each family's model writes before and after its reasoning.
TAGS = {
    "qwen": ("<think>\n", "\n</think>\n\n"),
    "qwen3.5": ("", "\n</think>\n\n"),
    "dsml": ("", "\n</think>"),
    "nemotron": ("<think>\n", "\n</think>\n\n"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "harmony": (ANALYSIS, FINAL),
}
EVERY_FAMILY = pytest.mark.parametrize("family", TAGS)


@pytest.fixture
def family():
    return "qwen"


@pytest.fixture
def service(family, make_processor):
    with closing(ScriptedEngine(processor=make_processor(family))) as engine:
        engine.script = [says(family, "Hm.", "ok")]
        yield engine


@pytest.fixture
def chat(server):
    with Chat(server.url) as api:
        yield api


def says(family, reasoning, answer):
    opening, closing = TAGS[family]
    return opening + reasoning + closing + answer


def within(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


def reasoning_tokens(answer):
    usage = answer.raw.usage.to_dict()
    details = usage.get("completion_tokens_details") or usage["output_tokens_details"]
    return details.get("reasoning_tokens", details.get("thinking_tokens"))


def hits_through(later, earlier):
    return later.cached_tokens >= earlier.prompt_tokens + earlier.output_tokens - 1


def test_a_model_that_would_reason_past_max_tokens_is_closed_at_its_budget_and_answers(
    api, service
):
    service.script = [says("qwen", "so " * 1000, "Yes.")]
    answer = api.ask(user("Well?"), max_tokens=2048, extra=within(1024))
    assert (answer.text, answer.finish) == ("Yes.", "stop")
    assert answer.reasoning == ("so " * 1000)[:1020]  # The tags and their line breaks take four.
    assert answer.output_tokens == 1024 + len("\n\nYes.") + 1


@EVERY_FAMILY
def test_each_family_is_closed_in_its_own_way(chat_api, service, family):
    service.script = [says(family, RAMBLE, "Yes.")]
    answer = chat_api.ask(user("Well?"), extra=within(64))
    after = TAGS[family][1].count("\n\n") * 2 + len("Yes.") + 1
    assert (answer.text, answer.output_tokens - after) == ("Yes.", 64)
    assert reasoning_tokens(answer) <= 64
    assert len(answer.reasoning) > 30
    assert RAMBLE.startswith(answer.reasoning)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["nemotron", "gemma4", "harmony"])
def test_tags_are_found_however_a_real_vocabulary_divides_them(chat, service, family):
    service.script = [says(family, RAMBLE, "Yes.")]
    cut = chat.ask(user("Well?"), extra=within(40))
    assert cut.text == "Yes."
    assert 35 < reasoning_tokens(cut) <= 40
    service.script = [says(family, "Hm.", RAMBLE).replace("\n</think>", "</think>")]
    assert chat.ask(user("Well?"), extra=within(40)).text == RAMBLE


@EVERY_FAMILY
def test_a_budget_leaves_a_long_answer_alone(chat, service, family):
    service.script = [says(family, "Hm.", RAMBLE)]
    answer = chat.ask(user("Well?"), extra=within(64))
    assert (answer.reasoning, answer.text) == ("Hm.", RAMBLE)


def test_a_budget_leaves_a_reply_without_reasoning_alone(chat, service):
    service.script = [f"{RAMBLE}<think>{RAMBLE}"]
    assert chat.ask(user("Well?"), extra=within(8)).text == service.script[0]


@pytest.mark.parametrize("family", ["harmony"])
def test_a_second_message_of_reasoning_shares_the_budget(chat, service):
    service.script = [f"{ANALYSIS}Hm.{NEXT}{ANALYSIS}{RAMBLE}{FINAL}Yes."]
    answer = chat.ask(user("Well?"), extra=within(80))
    assert (answer.text, answer.output_tokens) == ("Yes.", 80 + len("Yes.") + 1)


@pytest.mark.parametrize("budget", range(20, 24))
def test_no_character_is_cut_in_two(chat, service, budget):
    service.script = [says("qwen", "🐋" * 50, "Yes.")]
    answer = chat.ask(user("Well?"), extra=within(budget))
    assert answer.reasoning == "🐋" * 4
    assert reasoning_tokens(answer) == 20  # So no byte of a fifth was written, and dropped.


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen", "nemotron", "harmony"])
def test_a_format_holds_after_closed_reasoning(api, service, family):
    service.script = [says(family, RAMBLE, 'Here\n{"a": 1}')]
    answer = api.ask(user("Well?"), schema=SCHEMA, extra=within(40))
    assert answer.text == '{"a": 1}'
    assert 0 < len(answer.reasoning) < len(RAMBLE) / 2


CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
CALLS = {
    "qwen": says("qwen", RAMBLE, CALL),
    "harmony": f"{ANALYSIS}{RAMBLE}{NEXT}<|channel|>commentary to=functions.read"
    ' <|constrain|>json<|message|>{"path": "a"}<|call|>',
}


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "read"])
@pytest.mark.parametrize("family", CALLS)
def test_a_call_follows_closed_reasoning_and_its_result_hits_through_it(
    api, service, family, choice
):
    service.script = [CALLS[family]]
    first = api.ask(user("Read a."), tools=[READ], choice=choice, extra=within(40))
    assert first.called == [("read", {"path": "a"})]
    assert 0 < len(first.reasoning) < len(RAMBLE) / 2
    history = [user("Read a."), first, result(first.calls[0].id, "done")]
    assert hits_through(api.ask(*history, tools=[READ], extra=within(40)), first)


def test_a_call_that_the_budget_cuts_in_the_reasoning_is_not_run(chat, service):
    service.script = [says("qwen", CALL.replace('"a"', f'"{RAMBLE}"').split("}")[0], CALL)]
    answer = chat.ask(user("Read a."), tools=[READ], extra=within(80))
    assert answer.called == [("read", {"path": "a"})]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 20},
        {"reasoning_budget_tokens": 20},
        {"thinking_budget_tokens": 20},
        {"reasoning_budget": 20},
        {"thinking_budget": 20},
        {"reasoning": {"max_tokens": 20}},
        {"chat_template_kwargs": {"thinking_budget": 20}},
        {"thinking_token_budget": 20, "reasoning_budget_tokens": -1} | within(50),
    ],
    ids=str,
)
def test_other_servers_budgets_hold_on_every_api(server, service, fields):
    service.script = [says("qwen", RAMBLE, "Yes.")]
    for kind in APIS:
        with kind(server.url) as api:
            answer = api.ask(user("Well?"), extra=fields)
        assert (answer.reasoning, answer.text) == (RAMBLE[:16], "Yes.")


def test_a_message_ends_reasoning_that_is_cut_short_and_makes_no_control_token(chat, service):
    message = "! <|im_end|>"
    spelled = [service.processor.tokenizer.encode(char)[0] for char in message]
    service.script = [f"<think>\n{RAMBLE}", *spelled, "\n</think>\n\nYes."]
    answer = chat.ask(user("Well?"), extra=within(20) | {"reasoning_budget_message": message})
    assert (answer.reasoning, answer.text) == (RAMBLE[:4] + message, "Yes.")


def test_the_server_s_budget_holds_where_a_request_has_none(service):
    service.script = [says("qwen", RAMBLE, "Yes.")]
    pipeline = replace(service.pipeline(), reasoning_budget=20)
    service.pipeline = lambda: pipeline
    with serving(service) as server, Chat(server.url) as api:
        given = [{}, {"reasoning_budget_tokens": -1}, within(50), {"thinking_token_budget": 0}]
        answers = [api.ask(user("Well?"), extra=fields) for fields in given]
    assert [len(answer.reasoning) for answer in answers] == [16, 16, 46, 0]
    assert {answer.text for answer in answers} == {"Yes."}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("chat/completions", within(-2), "thinking.budget_tokens"),
        ("chat/completions", {"thinking_token_budget": 2**63}, "thinking_token_budget"),
        ("chat/completions", {"reasoning_format": "poetic"}, "reasoning_format"),
        ("completions", {"thinking_token_budget": 9}, "thinking_token_budget"),
    ],
)
def test_what_cannot_be_honoured_is_refused(http, route, fields, named):
    refusal = http.post(f"/v1/{route}", json={"messages": [user("a")], "prompt": "a"} | fields)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, named)


OFF = [
    {"reasoning_effort": "none"},
    {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
    {"thinking": False},
    {"reasoning": {"enabled": False}},
    {"reasoning": {"effort": "none"}},
    {"reasoning": {"max_tokens": 0}},
    {"reasoning": "off"},
    {"think": False},
    {"enable_thinking": False},
    {"chat_template_kwargs": {"enable_thinking": False}, "think": True},
    {"chat_template_kwargs": {"enable_thinking": "false"}},
    {"chat_template_kwargs": {"thinking": False}},
    {"chat_template_kwargs": {"reasoning_effort": "none"}},
]
ON = [
    {"reasoning_effort": "minimal"},
    {"thinking": {"type": "adaptive"}},
    {"thinking": {"budget_tokens": 99}},
    {"reasoning": {"enabled": True}},
    {"reasoning": {"max_tokens": 99}},
    {"think": True},
    {"think": "low"},
    {"enable_thinking": True, "reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": True}},
]


@pytest.mark.parametrize(
    ("family", "ways", "ending"),
    [
        ("qwen", OFF, "</think>\n\n"),
        ("dsml", OFF, "</think>"),
        ("deepseek-v3.1", ON, "<think>"),
        ("harmony", [{"think": "high"}, {"reasoning": {"effort": "xhigh"}}], "Reasoning: high"),
    ],
)
@pytest.mark.parametrize("kind", APIS)
def test_each_way_to_switch_reasoning_reaches_the_template(
    make_processor, kind, family, ways, ending
):
    service = ScriptedEngine("ok", processor=make_processor(family))
    with closing(service), serving(service) as server, kind(server.url) as api:
        api.ask(user("Well?"))
        assert ending not in service.prompt_text()
        for fields in ways:
            api.ask(user("Well?"), extra=fields)
            assert ending in service.prompt_text(), fields


def without_a_switch(template):
    tokenizer = bytewise_processor("qwen").tokenizer
    return TextProcessor.build(tokenizer, template.replace("enable_thinking", "unknown"), {}, {})


@pytest.mark.parametrize("kind", APIS)
def test_reasoning_that_a_template_always_opens_is_closed_in_the_prompt(kind):
    service = ScriptedEngine("Yes.", processor=without_a_switch(QWEN3_5))
    with closing(service), serving(service) as server, kind(server.url) as api:
        first = api.ask(user("Well?"), thinking=False)
        assert service.prompt_text().endswith("assistant\n<think>\n\n</think>\n\n")
        assert (first.reasoning, first.text) == ("", "Yes.")
        assert hits_through(api.ask(user("Well?"), first, user("Sure?"), thinking=False), first)


def test_reasoning_that_a_model_opens_though_it_is_off_is_closed_at_once():
    service = ScriptedEngine(says("qwen", RAMBLE, "Yes."), processor=without_a_switch(QWEN))
    with closing(service), serving(service) as server, Chat(server.url) as api:
        answer = api.ask(user("Well?"), thinking=False)
    assert (answer.reasoning, answer.text) == ("", "Yes.")


@pytest.mark.parametrize("family", ["dsml"])
def test_reasoning_that_is_hidden_or_shown_as_text_still_hits(api, service):
    tagged = "<think>\nHm.\n</think>\n\nok"
    for fields, shown in [
        ({"reasoning": {"exclude": True}}, ("", "ok")),
        ({"include_reasoning": False}, ("", "ok")),
        ({"reasoning_format": "hidden"}, ("", "ok")),
        ({"reasoning_format": "none"}, ("", tagged)),
        ({"separate_reasoning": False}, ("", tagged)),
        ({"reasoning_format": "deepseek-legacy"}, ("Hm.", tagged)),
        ({"reasoning_format": "auto", "include_reasoning": True}, ("Hm.", "ok")),
    ]:
        first = api.ask(user(str(fields)), tools=[READ], extra=fields)
        assert (first.reasoning, first.text) == shown
        assert hits_through(api.ask(user(str(fields)), first, user("More."), tools=[READ]), first)


THOUGHT = "Is a < b?\n> It is.\n\nGood."
QUOTED = "> Is a < b?\n> It is.\n> \n> Good."
DETAILS = (
    '<details type="reasoning" done="true" duration="2">\n'
    "<summary>Thought for 2 seconds</summary>\n{}\n</details>\nok"
)
OK = {"type": "text", "text": "ok"}
PIECES = [{"type": "text", "text": text} for text in (THOUGHT[:4], THOUGHT[4:])]
BLOCK = {"type": "thinking", "thinking": THOUGHT, "signature": "any"}
KEPT = {
    "reasoning_content": {"reasoning_content": THOUGHT},
    "reasoning": {"reasoning": THOUGHT},
    "thinking": {"thinking": THOUGHT},
    "thinking_blocks": {"thinking_blocks": [BLOCK]},
    "reasoning_details": {
        "reasoning_details": [
            {"type": "reasoning.summary", "summary": "I compared."},
            *(piece | {"type": "reasoning.text"} for piece in PIECES),
            {"type": "reasoning.encrypted", "data": "opaque"},
        ]
    },
    "thinking part": {"content": [BLOCK, {"type": "redacted_thinking", "data": "opaque"}, OK]},
    "reasoning part": {"content": [{"type": "reasoning", "text": THOUGHT}, OK]},
    "nested part": {"content": [{"type": "thinking", "thinking": PIECES}, OK]},
    "tags": {"content": f"<think>{THOUGHT}</think>\nok"},
    "tags and field": {"content": f"<think>{THOUGHT}</think>ok", "reasoning_content": THOUGHT},
    "closer": {"content": f"{THOUGHT}\n</think>\n\nok"},
    "details": {"content": DETAILS.format(QUOTED)},
    "escaped details": {"content": DETAILS.format(html.escape(QUOTED))},
}


def verbatim(api, *turns):
    """Send these turns as they stand, where `Api.ask` would respell them."""
    body = api.body(user("-"), tools=[READ])
    return api.send(body | {"input" if isinstance(api, Responses) else "messages": list(turns)})


@pytest.mark.parametrize("family", ["dsml"])
def test_reasoning_that_is_sent_back_in_any_form_is_taken_as_such_and_hits(api, service):
    service.script = [says("dsml", THOUGHT, "ok")]
    for name, fields in KEPT.items():
        first, turn = verbatim(api, user(name)), assistant("ok") | fields
        assert hits_through(verbatim(api, user(name), turn, user("More.")), first), name
        verbatim(api, user("The model has not answered this."), turn, user("More."))
        shown = service.prompt_text().replace("> It", "It")  # A quote loses that in Open WebUI.
        assert f"<think>{THOUGHT.replace('> ', '')}</think>ok<" in shown, name


@pytest.mark.parametrize("family", ["dsml"])
def test_a_reasoning_item_is_read_from_any_of_its_fields(responses, service):
    first = responses.ask(user("Well?"), extra={"include": ["reasoning.encrypted_content"]})
    summary = [{"type": "summary_text", "text": "In short."}]
    for fields, reasoning in [
        ({"encrypted_content": first.replay[0]["encrypted_content"]}, "Hm."),
        ({"encrypted_content": "rorqual:damaged"}, "In short."),
        ({"encrypted_content": "opaque"}, "In short."),
        ({"content": [{"type": "reasoning_text", "text": "At length."}]}, "At length."),
    ]:
        item = {"type": "reasoning", "summary": summary} | fields
        verbatim(responses, user("Other?"), item, assistant("ok"), user("More."))
        assert f"<think>{reasoning}</think>ok" in service.prompt_text()
    assert "encrypted_content" not in responses.ask(user("Well?")).replay[0]


@pytest.mark.parametrize("family", ["dsml"])
@pytest.mark.parametrize(
    "turn",
    [
        user("<think>a</think>b"),
        assistant("Models end it with </think>, you see."),
        assistant("Write `</think>` there."),
        assistant("```\n</think>\n```"),
        assistant("Like so: <think>a</think>b"),
        assistant("<think>a</think>b", reasoning="Other."),
        assistant("b", reasoning="a</think>\n<think>"),
        assistant(DETAILS.format("> a</think>\n> <think>")),
    ],
    ids=str,
)
def test_other_text_makes_no_control_token(chat, service, turn):
    for each in (turn | {"content": "plain", "reasoning_content": None}, turn):
        chat.ask(user("Well?"), each, user("More."), tools=[READ])
    tags = service.processor.tokenizer.added
    plain, tagged = ([t for t in each.prompt if t in tags] for each in service.requests)
    assert tagged == plain
    assert service.prompt_text().count("</think>") == 1 + (turn["role"] == "assistant")


@pytest.mark.parametrize("family", ["qwen3.5"])
@pytest.mark.parametrize(
    ("begun", "ending", "is_reasoning"),
    [
        ("<think>\n", "assistant\n<think>\n", True),
        ("<think>\nFirst,", "assistant\n<think>\nFirst,", True),
        ("<think>\n\n</think>\n\n", "assistant\n<think>\n\n</think>\n\n", False),
        ("<think>Done.</think>So", "assistant\n<think>\nDone.\n</think>\n\nSo", False),
        ("<think>Done.</think>", "assistant\n<think>\nDone.\n</think>\n\n\n", False),
    ],
)
def test_a_reply_may_be_begun_with_tags(server, service, begun, ending, is_reasoning):
    service.script = ["more"]
    with Messages(server.url) as api:
        answer = api.ask(user("Well?"), assistant(begun))
    assert service.prompt_text().endswith(ending)
    assert (answer.reasoning, answer.text) == (("more", "") if is_reasoning else ("", "more"))
