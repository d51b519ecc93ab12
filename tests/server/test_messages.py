import itertools

import anthropic
import pytest

from tests.scripted import ScriptedService
from tests.server.dsml import calls, thought
from tests.server.sdks import Messages, assistant, events_of, result, system, tool, user

READ = tool("read", path={"type": "string"})
LATER = {"name": "later", "description": "Waits.", "input_schema": {}, "defer_loading": True}


@pytest.fixture
def service(make_processor):
    return ScriptedService("ok", processor=make_processor("dsml"))


@pytest.fixture
def api(server):
    with Messages(server.url) as whole:
        yield whole


def test_the_order_of_events(api, http, service):
    service.script = [thought("Let me see."), "On it.", calls(("read", {"path": "a"}))]
    service.cached = lambda request: 7
    body = api.json(user("hi"), tools=[READ], thinking=True) | {"stream": True}
    events = events_of(http.post(api.path, json=body).text)
    kinds = [(e.get("index"), e.get("delta", e).get("type", e["type"])) for e in events]
    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        (None, "message_start"),
        *[(0, "content_block_start"), (0, "thinking_delta"), (0, "signature_delta")],
        (0, "content_block_stop"),
        *[(1, "content_block_start"), (1, "text_delta"), (1, "content_block_stop")],
        *[(2, "content_block_start"), (2, "input_json_delta"), (2, "content_block_stop")],
        *[(None, "message_delta"), (None, "message_stop")],
    ]
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] == 7
    assert events[-2]["usage"]["output_tokens_details"]["thinking_tokens"] > 0


def test_count_tokens_gives_the_prompts_length_and_runs_nothing(api, service):
    body = api.body(system("Be brief."), user("hi"), tools=[READ], thinking=True)
    asked = api.send(body)
    del body["max_tokens"]
    assert api.resource.count_tokens(**body).input_tokens == asked.prompt_tokens
    assert api.resource.count_tokens(**body | {"system": " word" * 5000}).input_tokens > 5000
    assert len(service.requests) == 1


def test_cache_marks_change_no_token_and_never_shorten_retention(api, service):
    def marked(text, **mark):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral", **mark}}]

    api.ask(system("Be brief."), user("hi"))
    for first, second in [({}, {}), ({"ttl": "5m"}, {}), ({"ttl": "1h"}, {"ttl": "5m"})]:
        turn = {"role": "user", "content": marked("hi", **second)}
        api.send(
            api.body(user("hi")) | {"system": marked("Be brief.", **first), "messages": [turn]}
        )
    assert len({tuple(request.prompt) for request in service.requests}) == 1
    assert [each.retention for each in service.requests] == [259200] * 4


def test_blocks_of_other_types(api, service):
    text = {"type": "text", "text": "found"}
    blocks = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [text], "is_error": True},
        {"type": "document", "title": "Log", "source": {"type": "text", "data": "day one"}},
        {"type": "search_result", "title": "Hit", "source": "notes", "content": [text]},
    ]
    body = api.body(user("hi"), assistant("", ("c1", "read", "{}")))
    body["messages"][1]["content"] += [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "error"}},
    ]
    api.send(body | {"messages": [*body["messages"], {"role": "user", "content": blocks}]})
    assert "<tool_result>Error: found</tool_result>" in service.prompt_text()
    assert "Log\nday one\nHit\nnotes\nfound" in service.prompt_text()
    assert "web_search" not in service.prompt_text()


@pytest.mark.parametrize(
    "loading",
    [
        result("c1", [{"type": "tool_reference", "tool_name": "later"}]),
        system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "later"}}]),
        system(
            [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LATER}}]
        ),
    ],
)
def test_a_deferred_tool_appears_where_it_is_loaded(api, service, loading):
    body = api.body(user("hi"), assistant("", ("c1", "read", "{}")), tools=[READ])
    body["tools"] += [LATER, {"type": "web_search_20250305", "name": "web_search"}]
    api.send(body | {"messages": body["messages"][:1]})
    assert "Waits." not in service.prompt_text()
    body["messages"] += api.turns(loading) if loading["role"] == "tool" else [loading]
    api.send(body)
    assert service.prompt_text().index("Waits.") > service.prompt_text().index("invoke")


def test_tools_are_not_left_to_wait_for_a_hosted_search(api, service):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    api.ask(user("hi"), extra={"tools": [search, LATER]})
    assert "Waits." in service.prompt_text()


def turn(role, **block):
    return {"messages": [{"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        (turn("user", type="text"), "messages[0].content[0].text"),
        (turn("user", type="tool_use", name="read"), "messages[0].content[0]"),
        (turn("assistant", type="tool_use"), "messages[0].content[0].name"),
        (turn("user", type="tool_result", content=[{}]), "messages[0].content[0].content[0].text"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"cache_control": {"ttl": "long"}}, "cache_control.ttl"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
    ],
)
def test_a_bad_field_is_named(api, fields, path):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        api.ask(user("hi"), extra=fields)
    assert refusal.value.body["error"]["message"].split()[0].rstrip(":") == path
