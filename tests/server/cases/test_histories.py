"""One old item never ends a conversation, and mending one never changes who said what."""

import base64

import pytest

from tests.server.sdks import Chat, Messages, Responses, assistant, result, system, tool, user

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
    body = api.body(*history, tools=[READ])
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


def test_the_same_greeting_under_another_system_text_is_no_miss(api):
    for text in ("You sell bicycles in Leeds.", "Translate all into formal Welsh."):
        raw = api.resource.with_raw_response.create(**api.body(system(text), user("Good morning")))
        assert not [name for name in raw.headers if "miss" in name]
