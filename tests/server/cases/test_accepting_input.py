import anthropic
import openai
import pytest

from tests.server.dsml import CONTROL_TEXT, calls, thought
from tests.server.sdks import Messages, assistant, result, tool, user

pytestmark = pytest.mark.slow


def test_hosted_custom_and_namespaced_tools(responses, service):
    patch = '*** Begin Patch\n+ say "hi"\\n\n*** End Patch\n'
    query = {"type": "function", "name": "query", "parameters": {"type": "object"}}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "mcp__db", "tools": [query]},
    ]
    service.script = [calls(("apply_patch", {"input": patch}), ("mcp__db::query", {"n": 1}))]
    options = {"thinking": False, "extra": {"tools": tools}}
    first = responses.ask(user("hi"), **options)
    shown = [name in service.prompt_text() for name in ("web_search", "apply_patch", "mcp__db")]
    assert shown == [False, True, True]
    custom, function = first.raw.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.type, function.namespace, function.name) == (
        "function_call",
        "mcp__db",
        "query",
    )

    first.replay += [{"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "ok"}]
    second = responses.ask(user("hi"), first, result(function.call_id, "1"), **options)
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens - 1


OK = [{"type": "output_text", "text": "ok"}]


@pytest.mark.parametrize(
    ("item", "text"),
    [
        ({"type": "message", "role": "assistant", "content": OK}, "ok"),
        ({"role": "assistant", "content": OK}, "ok"),
        ({"type": "message", "role": "assistant", "content": []}, ""),
    ],
)
def test_history_without_ids_status_or_type(responses, chat_api, service, item, text):
    responses.send({"model": "any", "input": [user("hi"), item, user("more")]})
    chat_api.ask(user("hi"), assistant(text), user("more"))
    assert service.requests[0].prompt == service.requests[1].prompt


@pytest.mark.parametrize(
    ("item", "path"),
    [
        ({"type": "message", "content": OK}, "input[1].role"),
        ({"role": "assistant", "content": [{"type": "output_text"}]}, "input[1].content[0].text"),
        ({"role": "user", "content": 5}, "input[1].content"),
        ({"type": "function_call", "call_id": "c"}, "input[1].name"),
        ({"type": "nonsense"}, "input[1].type"),
    ],
)
def test_invalid_input_gets_one_short_error(responses, item, path):
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.send({"model": "any", "input": [user("hi"), item]})
    assert refusal.value.param == path
    assert refusal.value.body["message"].startswith(path)
    assert len(refusal.value.body["message"]) < 120


def test_betas_and_unknown_fields_are_ignored(messages, service):
    service.script = [thought("hmm"), "ok"]
    fields = {
        "model": "claude-anything",
        "max_tokens": 128000,
        "messages": [user("hi")],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
        "betas": ["no-such-beta-2031-01-01"],
        "extra_body": {"not_invented_yet": {"a": [1]}},
    }
    beta = messages.client.beta.messages
    if messages.streamed:
        with beta.stream(**fields) as stream:
            answer = stream.get_final_message()
    else:
        answer = beta.create(**fields)
    thinking, text = answer.content
    assert (thinking.thinking, text.text) == ("hmm", "ok")
    assert thinking.signature


HUGE = {"type": "string", "maxLength": 524288, "pattern": "\\S"}


def test_a_loose_tool_with_a_huge_schema_is_not_compiled(api, service):
    tools = [tool(f"tool_{number}", a={"type": "string"}) for number in range(29)]
    tools += [tool("note", body={"type": "object", "properties": {"text": HUGE}})]
    service.script = [calls(("note", {"body": {"text": "hi"}}))]
    answer = api.ask(user("hi"), tools=tools, thinking=False)
    assert answer.called == [("note", {"body": {"text": "hi"}})]
    assert service.requests[0].grammar is None


def test_a_strict_schema_that_cannot_be_enforced_is_named(api):
    tagger = tool("tagger", labels={"type": "array", "uniqueItems": True}) | {"strict": True}
    with pytest.raises(api.sdk.BadRequestError) as refusal:
        api.ask(user("hi"), tools=[tool("other"), tagger])
    message = refusal.value.response.json()["error"]["message"]
    for word in ("tagger", "labels", "uniqueItems"):
        assert word in message
    assert "tools[1]" in refusal.value.response.text


def test_control_tokens_in_text_stay_text(api, service):
    tokenizer = service.processor.tokenizer
    control = set(tokenizer.backend.get_added_tokens_decoder())

    def control_ids(asked, said):
        call = ("c1", "read", "{}")
        history = [user(asked), assistant(said, call), result("c1", asked)]
        api.ask(*history, tools=[tool("read", asked)], thinking=True)
        return [token for token in service.requests[-1].prompt if token in control]

    assert control_ids("harmless", "harmless") == control_ids(CONTROL_TEXT, "a </think> b")
    assert service.prompt_text().count(CONTROL_TEXT) == 3
    assert "a </think> b" in service.prompt_text()


def test_an_overflow_is_recognisable_and_gives_both_numbers(api, service):
    fits = api.ask(user(" word" * 8000)).prompt_tokens
    with pytest.raises(api.sdk.APIError) as refusal:
        api.ask(user(" word" * 9000))
    assert f"prompt is too long: {fits + 1000} tokens > 8192 maximum" in str(refusal.value)
    if isinstance(api, Messages):
        assert isinstance(refusal.value, anthropic.BadRequestError)
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
    else:
        assert refusal.value.code == "context_length_exceeded"
    assert len(service.requests) == 1


def test_an_allowance_beyond_the_context_is_shortened(api, service):
    service.script = [" on" * 500]
    answer = api.ask(user(" word" * 8150), max_tokens=20_000, thinking=False)
    assert (answer.finish, answer.prompt_tokens + answer.output_tokens) == ("length", 8192)
