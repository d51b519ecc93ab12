"""One old item never ends a conversation, and mending one never changes who said what."""

import base64
import copy
import re

import pytest

from tests.server.sdks import Chat, Messages, Responses, assistant, result, system, tool, user

pytestmark = pytest.mark.slow  # They need SmolVLM's tokenizer.

READ = tool("read", path={"type": "string"})
CALLED = assistant("Let me see.", ("a", "read", '{"path": "x"}'))
PDF = b"%PDF-1.7 \xe2\xe3"
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def with_file(api, content, media_type, name="notes"):
    """Give the body's last user turn, in the API's own spelling, a file."""
    data = base64.b64encode(content).decode()
    file = {"filename": name, "file_data": f"data:{media_type};base64,{data}"}
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {
        Chat: {"type": "file", "file": file},
        Responses: {"type": "input_file", **file},
        Messages: {"type": "document", "title": name, "source": source},
    }[type(api)]


def ask(api, *history, parts):
    """Ask, with `parts` in place of the text "FILE"."""
    body = copy.deepcopy(api.body(*history, tools=[READ]))
    for turn in body.get("messages") or body["input"]:
        if "FILE" in str(content := turn.get("content")):
            others = [] if content == "FILE" else [p for p in content if "FILE" not in str(p)]
            turn["content"] = others + parts
    return api.send(body)


@pytest.mark.parametrize(
    ("content", "media_type"),
    [
        ("Café\nau lait".encode(), "text/plain"),
        ("Café\r\nau lait".encode("utf-8-sig"), "text/csv"),
        ("Café\r\nau lait".encode("utf-16"), "text/markdown"),
        ("Café\nau lait".encode("latin-1"), "text/plain;charset=iso-8859-1"),
        ("Café\nau lait".encode(), "application/json"),
        ("Café\nau lait".encode(), "application/octet-stream"),
    ],
)
def test_a_file_of_text_is_read(api, service, content, media_type):
    ask(api, user("FILE"), parts=[with_file(api, content, media_type)])
    assert "notes\nCafé\nau lait" in service.prompt_text()


@pytest.mark.parametrize(
    ("content", "media_type", "cause"),
    [(PDF, "application/pdf", "application/pdf"), (b"Caf\xe9", "text/plain", "encoding")],
)
def test_a_file_that_cannot_be_read_is_refused_while_it_can_be_taken_back(
    api, content, media_type, cause
):
    with pytest.raises(api.sdk.BadRequestError, match=cause):
        ask(api, user("FILE"), parts=[with_file(api, content, media_type)])


@pytest.mark.parametrize(
    "history",
    [
        [user("FILE"), assistant("Yes."), user("And?")],
        [user("Go."), CALLED, result("a", "Read."), user("FILE")],
    ],
    ids=["answered", "beside a result"],
)
def test_otherwise_it_gets_a_placeholder(api, service, history):
    ask(api, *history, parts=[with_file(api, PDF, "application/pdf")])
    assert "[Unsupported Content]" in service.prompt_text()


def test_so_does_an_answered_picture_for_a_text_model(api, service):
    api.ask(user([PICTURE]), assistant("A whale."), user("Sure?"))
    assert "[Unsupported Image]" in service.prompt_text()


def test_so_does_an_answered_item_of_an_unknown_type(responses, service):
    items = [{"type": "compaction"}, {"role": "assistant", "content": "Yes."}, user("And?")]
    responses.client.responses.create(model="any", input=items)
    assert "[Unsupported Content]" in service.prompt_text()


@pytest.mark.parametrize("family", ["mistral-named"])
def test_a_users_words_after_a_result_stay_the_users(api, service):
    api.ask(user("Go."), CALLED, result("a", "Cedar"), user("Stop!"), tools=[READ])
    text = service.prompt_text()
    assert "Let me see.[TOOL_CALLS]" in text
    assert text.endswith("Cedar[/TOOL_RESULTS]</s>[INST]Stop![/INST]")


@pytest.mark.parametrize("family", ["mistral-named"])
@pytest.mark.parametrize(
    "history",
    [
        [system("Help."), assistant("Hello!"), user("Hi.")],
        [user("Hi."), assistant("Hello!"), assistant("Anyone?"), user("Yes.")],
        [user("Hello!"), assistant(""), user("Anyone?")],
    ],
    ids=["greets", "twice", "empty"],
)
def test_a_template_that_counts_turns_serves_any_order(api, service, history):
    assert api.ask(*history).finish == "stop"
    assert all(message["content"] in service.prompt_text() for message in history)


def test_the_same_greeting_under_another_system_text_is_no_miss(api, http):
    seen = []
    api.client._client.event_hooks["response"] = [seen.append]
    for text in ("You sell bicycles in Leeds.", "Translate all into formal Welsh."):
        api.ask(system(text), user("Good morning"))
    assert [name for answer in seen for name in answer.headers if "miss" in name] == []
    assert "cache_misses_total{" not in re.sub(r".* 0\.0\n", "", http.get("/metrics").text)


CALL = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
INCOMPLETE = {
    Chat: [
        user(None),
        user([{"type": "text"}]),
        {"role": "system"},
        {"role": "assistant", "tool_calls": [{"id": "a"}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": None}}]},
        {"role": "assistant", "function_call": {}},
    ],
    Responses: [
        user(None),
        user([{"type": "input_text"}]),
        {"type": "function_call", "call_id": "a"},
        {"type": "function_call_output", "output": [{"type": "input_text"}]},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "a b"}, {}]},
    ],
    Messages: [
        user(None),
        user([{"type": "text"}]),
        user([CALL]),
        user([{"type": "thinking", "thinking": "Hm."}]),
        user([RESULT | {"content": [{"type": "text"}, RESULT]}]),
        user([{"type": "tool_addition", "tool": {"definition": {"name": "a b"}}}]),
        assistant([RESULT]),
        assistant([CALL | {"name": None}]),
    ],
}


def test_a_faulty_item_is_refused_only_while_it_is_the_last(api, service):
    body = api.body(user("Hi."), assistant("Yes."), user("And?"))
    field = "input" if "input" in body else "messages"
    first, *later = body[field]
    for item in INCOMPLETE[type(api)]:
        with pytest.raises(api.sdk.BadRequestError, match=rf"{field}\[1\]"):
            api.send(body | {field: [first, item]})
        assert api.send(body | {field: [first, item, *later]}).finish == "stop"
        assert "Hm." not in service.prompt_text()


def test_a_search_may_find_tools_that_a_request_could_not_declare(responses, service):
    odd = tool("odd", a={"type": "array", "uniqueItems": True}) | {"strict": True}
    found = {"type": "tool_search_output", "call_id": "a", "tools": [tool("a b"), {}, odd]}
    assert responses.send({"model": "any", "input": [user("Hi."), found]}).finish == "stop"
    assert ('"a b"' in service.prompt_text(), '"odd"' in service.prompt_text()) == (False, True)


def test_arguments_too_deep_for_a_template_are_shown_as_text(chat_api, service):
    deep = "[" * 600 + "]" * 600
    chat_api.ask(user("Go."), assistant("", ("a", "read", f'{{"a": {deep}}}')), result("a", "ok"))
    assert deep in service.prompt_text()
