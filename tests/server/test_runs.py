"""A follow-up turn reads only its new messages, and a body is scanned once for its fields."""

import json
from dataclasses import replace

import pytest

from rorqual.core.errors import RequestError
from rorqual.server import parsing
from rorqual.server.chat_completions import request as chat
from rorqual.server.common.runs import RUN
from rorqual.server.formats import read_conversation
from rorqual.server.messages import request as messages
from rorqual.server.parsing import JsonBody
from rorqual.server.responses import request as responses
from rorqual.util.lru import ScopedLru
from tests.scripted import ScriptedService
from tests.server.sdks import APIS, assistant, result, user

PARSERS = {
    "/v1/chat/completions": chat.parse_request,
    "/v1/messages": messages.parse_request,
    "/v1/responses": responses.parse_request,
}


@pytest.fixture(params=APIS)
def api(request):
    with request.param("http://127.0.0.1") as client:
        yield client


def history(turns, first='{"n": 1}'):
    calls = [(f"c{n}", "tool", "{}" if n else first) for n in range(turns)]
    return [user("Go"), *(m for c in calls for m in (assistant("", c), result(c[0], "Done")))]


def read(pipeline, api, turns):
    body = json.dumps(api.json(*turns)).encode()
    [conversation] = PARSERS[api.path](pipeline, "0", JsonBody(body)).prompts
    assert conversation == read_conversation(body, api.path)
    assert repr(conversation) == repr(read_conversation(body, api.path))  # With the paths.
    return conversation.messages


def count_new(messages, earlier):
    return len({*map(id, messages)} - {*map(id, earlier)})


def test_only_new_and_changed_messages_are_read_again(api):
    pipeline = ScriptedService().pipeline()
    first = read(pipeline, api, history(100))
    assert count_new(read(pipeline, api, history(101)), first) <= RUN
    assert RUN < count_new(read(pipeline, api, history(100, '{"n": 1.0}')), first) <= 2 * RUN


def test_what_was_read_is_neither_shared_nor_kept_after_a_purge(api):
    pipeline = ScriptedService().pipeline()
    first = read(pipeline, api, history(40))
    assert count_new(read(pipeline.for_tenant("other"), api, history(40)), first) == len(first)
    pipeline.erase(lambda _: True)
    assert count_new(read(pipeline, api, history(40)), first) == len(first)


def test_a_message_that_was_mended_as_an_old_one_is_still_refused_as_the_last():
    pipeline, turns = ScriptedService().pipeline(), [{"role": "user"}] * RUN

    def parse(*more):
        body = JsonBody(json.dumps({"messages": [*turns, *more]}).encode())
        return chat.parse_request(pipeline, "0", body)

    parse({"role": "user", "content": "Hi"})
    with pytest.raises(RequestError, match=rf"messages\[{RUN - 1}\].content is required"):
        parse()


def test_a_tool_that_an_old_message_loads_is_the_one_now_offered():
    pipeline = ScriptedService().pipeline()
    loads = {"role": "user", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    for description in ("Old", "New"):
        tool = {"name": "late", "description": description, "defer_loading": True}
        body = {"messages": [loads] * (RUN + 1), "tools": [tool | {"input_schema": {}}]}
        parsed = messages.parse_request(pipeline, "0", JsonBody(json.dumps(body).encode()))
        assert parsed.prompts[0].messages[0].loads[0].description == description


def test_a_tool_that_is_offered_later_is_loaded_by_an_old_message():
    pipeline = ScriptedService().pipeline()
    loads = {"role": "user", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    for tools in ([], [{"name": "late", "defer_loading": True, "input_schema": {}}]):
        body = JsonBody(json.dumps({"messages": [loads] * (RUN + 1), "tools": tools}).encode())
        [conversation] = messages.parse_request(pipeline, "0", body).prompts
        assert len(conversation.messages[0].loads) == len(tools)


@pytest.mark.parametrize(
    ("parse", "content"),
    [
        (messages.parse_request, [{"type": "tool_reference", "tool_name": "late"}]),
        (chat.parse_request, [{"type": "odd"}] * 3000),
    ],
    ids=["tools", "attachments"],
)
def test_what_is_kept_of_a_run_counts_in_full(parse, content):
    pipeline = replace(ScriptedService().pipeline(), read_messages=ScopedLru(1 << 20))
    tool = {"name": "late", "description": "x" * 2**20, "defer_loading": True, "input_schema": {}}
    turns = [{"role": "user", "content": each} for each in [content] + ["Hi"] * RUN]
    body = json.dumps({"messages": turns, "tools": [tool]}).encode()
    first, again = (parse(pipeline, "0", JsonBody(body)).prompts[0].messages for _ in range(2))
    assert count_new(again, first) == len(first)  # It is too large for the cache.


def test_old_messages_are_not_decoded_again(api, monkeypatch):
    pipeline, turns = ScriptedService().pipeline(), history(200)
    read(pipeline, api, turns)
    calls, decode = [], parsing._decode
    monkeypatch.setattr(parsing, "_decode", lambda b, s: calls.append(s) or decode(b, s))
    PARSERS[api.path](pipeline, "1", JsonBody(json.dumps(api.json(*turns)).encode()))
    assert len(calls) < RUN


def test_a_fault_in_an_old_message_is_named_by_its_place(api):
    body, field = api.json(*history(40)), "input" if "responses" in api.path else "messages"
    body[field][RUN + 1]["role"] = 7
    with pytest.raises(RequestError, match=rf"{field}\[{RUN + 1}\].role: Expected"):
        PARSERS[api.path](ScriptedService().pipeline(), "0", JsonBody(json.dumps(body).encode()))


def test_an_assistants_items_make_one_turn_across_runs():
    said = {"role": "assistant", "content": "a", "status": "incomplete"}
    items = [user("Go"), *[said] * (3 * RUN), user("More")]
    pipeline, body = ScriptedService().pipeline(), json.dumps({"input": items}).encode()
    for _ in range(2):
        [conversation] = responses.parse_request(pipeline, "0", JsonBody(body)).prompts
        assert [each.content for each in conversation.messages] == ["Go", "a" * 3 * RUN, "More"]


def test_small_shapes_do_not_scan_the_messages(monkeypatch):
    sizes, decode = [], parsing._decode
    monkeypatch.setattr(parsing, "_decode", lambda b, s: sizes.append(len(b)) or decode(b, s))
    body = JsonBody(json.dumps({"input": "x" * 1000, "model": "m"}).encode())
    for shape in (responses.ResponsesBody, chat.ChatBody, messages.MessagesBody):
        parsing.parse(body, shape)
    assert sum(size > 1000 for size in sizes) == 1
