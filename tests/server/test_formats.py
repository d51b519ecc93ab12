"""What holds on all three APIs."""

import json
import logging
import threading
from contextlib import closing

import httpx
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from rorqual.core.errors import EngineError, OverloadedError
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.formats import read_conversation
from tests.frontend.families import family_processor
from tests.scripted import ScriptedEngine, ScriptedService, serving
from tests.server.dsml import calls, thought
from tests.server.sdks import (
    APIS,
    Chat,
    Messages,
    Responses,
    assistant,
    events_of,
    result,
    system,
    tool,
    user,
)
from tests.waiting import eventually

pytestmark = pytest.mark.slow

READ, WRITE = tool("read", path={"type": "string"}), tool("write", text={"type": "string"})
HISTORY = [
    system("Be brief."),
    user("Compare é😸 and b."),
    assistant("Looking.", ("c1", "read", '{"path":"a"}'), ("c2", "read", "{}"), reasoning="Both."),
    result("c2", "two"),
    result("c1", "one"),
    user("And?"),
    assistant("They differ."),
    system("900 tokens left"),
    user("Thanks."),
]
SDK_TYPES = {
    Chat: (ChatCompletion, ChatCompletionChunk),
    Responses: (Response, ResponseStreamEvent),
    Messages: (Message, RawMessageStreamEvent),
}


@pytest.fixture
def family():
    return "dsml"


@pytest.fixture
def service(family):
    with closing(ScriptedEngine("ok", processor=family_processor(family))) as engine:
        yield engine


@pytest.mark.parametrize("family", ["dsml", "qwen", "granite", "smollm2"])
def test_one_conversation_gives_the_same_tokens_and_shares_the_cache(server, service):
    answers = []
    for kind in APIS:
        with kind(server.url) as api:
            answers.append(api.ask(*HISTORY, tools=[READ, WRITE], thinking=True))
    first, *others = service.requests
    assert [other.prompt for other in others] == [first.prompt] * 2
    assert [each.cached_tokens for each in answers] == [0, *[len(first.prompt) - 1] * 2]


@pytest.mark.parametrize("family", ["gemma4", "glm-4.5", "glm-4.7", "lfm2", "smollm3", "nemotron"])
def test_a_familys_calls_are_read_and_the_next_turn_hits(api, service, family):
    traits = family_processor(family).chat.traits
    made = [("read", {"path": 'a "b"\n'}), ("write", {"text": "7"})]
    reasoning = traits.thinking.enclose("Hm.") if traits.thinking and family != "nemotron" else ""
    service.script = [reasoning + "Look." + traits.tool_parser.write(made)]
    options = {"tools": [READ, WRITE], "thinking": True}
    first = api.ask(user("hi"), **options)
    assert (first.reasoning, first.text) == ("Hm." if reasoning else "", "Look.")
    assert (first.called, first.finish) == (made, "tool_calls")
    service.script = ["Done."]
    second = api.ask(user("hi"), first, *(result(c.id, "Elm") for c in first.calls), **options)
    assert second.text == "Done."
    assert [*map(service.prompt_text().count, ("Look.", "Elm"))] == [1, 2]
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens - 1


@pytest.mark.parametrize("family", ["qwen3.5"])
def test_a_request_says_where_later_prompts_will_leave_it(api, service):
    api.ask(*HISTORY[:5], tools=[READ, WRITE], thinking=True)
    [request], decode = service.requests, family_processor("qwen3.5").tokenizer.decode
    assert decode(request.prompt[request.shared_prefix :]).startswith("user\nCompare")
    assert decode(request.prompt[request.stable_prefix :]).startswith(
        "<|im_start|>assistant\n<think>\nBoth."
    )


def test_a_conversation_is_read_without_a_server_or_a_path(server):
    found = []
    for kind in APIS:
        with kind(server.url) as api:
            fields = {"tools": [READ], "choice": "read", "parallel": False, "thinking": True}
            body = json.dumps(api.json(*HISTORY, **fields)).encode()
        found += [read_conversation(body), read_conversation(body, f"{api.path}?beta=true")]
    for each in found:
        assert [(m.role, m.content, m.reasoning) for m in each.messages] == [
            (m["role"], m["content"], m.get("reasoning_content")) for m in HISTORY
        ]
        assert (each.tools, each.tool_choice) == (found[0].tools, found[0].tool_choice)
        assert (each.thinking, each.effort) == (True, "high")


@pytest.mark.parametrize("max_tokens", [0, 2, 60, 4096])
def test_answers_pass_the_sdks_strict_validation(api, http, service, max_tokens):
    service.script = [thought("Let me see."), "On it.", calls(*[("read", {"path": "a"})] * 2)]
    body = api.json(user("hi"), tools=[READ], thinking=True, max_tokens=max_tokens)
    response = http.post(api.path, json=body)
    adapter = pydantic.TypeAdapter(SDK_TYPES[type(api)][api.streamed])
    pieces = events_of(response.text) if api.streamed else [response.json()]
    assert all(adapter.validate_json(json.dumps(piece), strict=True) for piece in pieces)
    assert pieces


def test_no_output_only_warms_the_cache(api):
    warming = api.ask(system("Be brief. " * 50), user("hi"), max_tokens=0, thinking=False)
    assert (warming.text, warming.output_tokens, warming.cached_tokens) == ("", 0, 0)
    answer = api.ask(system("Be brief. " * 50), user("hi"), thinking=False)
    assert (answer.text, answer.cached_tokens) == ("ok", warming.prompt_tokens - 1)


def test_a_final_assistant_message_is_continued(api, service):
    service.script = [" whale."]
    extra = {} if isinstance(api, Messages) else {"continue_final_message": True}
    answer = api.ask(user("hi"), assistant("It is a"), thinking=False, extra=extra)
    assert service.prompt_text().endswith("</think>It is a")
    assert answer.text == " whale."


@pytest.mark.parametrize("family", ["granite"])
@pytest.mark.parametrize(
    ("options", "text", "names"),
    [
        ({"choice": "auto"}, "Well", ["read", "write"]),
        ({"parallel": False}, "Well", ["read"]),
        ({"choice": "required"}, "", ["read", "write"]),
    ],
)
def test_tool_choice(api, service, options, text, names):
    read = '{"name": "read", "arguments": {"path": "a"}}'
    write = '{"name": "write", "arguments": {"text": "b"}}'
    service.script = lambda request: [
        *(["Well"] if text else []),
        *["<|tool_call|>"] * (not service.prompt_text().endswith("<|tool_call|>")),
        f"[{read}",
        f", {write}",
        "]",
    ]
    answer = api.ask(user("hi"), tools=[READ, WRITE], **options)
    assert (answer.text, [call.name for call in answer.calls]) == (text, names)


@pytest.mark.parametrize("family", ["smollm2"])
def test_a_named_choice_overrules_the_model_and_none_allows_no_call(api, service):
    service.script = ['<tool_call>\n{"name": "', "read", "write", '", "arguments": {"text": "b"}}']
    service.script += ["\n</tool_call>"]
    options = {"tools": [READ, WRITE], "max_tokens": 100}
    assert api.ask(user("hi"), choice="write", **options).called == [("write", {"text": "b"})]
    service.script.remove("read")
    assert api.ask(user("hi"), choice="none", **options).calls == []


def test_a_choice_of_an_undeclared_tool_is_refused(api):
    with pytest.raises(api.sdk.BadRequestError, match=r"tool_choice.*erase"):
        api.ask(user("hi"), tools=[READ], choice="erase")


@pytest.mark.parametrize(
    ("fields", "script", "text"),
    [
        ({"structured_outputs": {"regex": "[0-9]+"}}, ["About", "4", "2"], "42"),
        ({"guided_choice": ["a.b (c)", "no"]}, ["a", "x", ".b (c)", "!"], "a.b (c)"),
        ({"guided_grammar": 'start: "up" | "down"'}, ["left", "down"], "down"),
        ({"structured_outputs": {"json": '{"const": true}'}}, ["false", "true"], "true"),
        ({"response_format": {"type": "json_object"}}, ["Here", "{}"], "{}"),
    ],
)
@pytest.mark.parametrize("family", ["smollm2"])
def test_constraints_on_both_completion_routes(http, service, fields, script, text):
    service.script = script
    chat = http.post(Chat.path, json={"messages": [user("hi")]} | fields).json()
    assert chat["choices"][0]["message"]["content"] == text
    raw = http.post("/v1/completions", json={"prompt": "hi"} | fields).json()
    assert raw["choices"][0]["text"] == text


def test_a_miss_is_explained_in_a_header_the_metrics_and_the_log(api, http, caplog):
    caplog.set_level(logging.INFO, "rorqual")

    def ask(time):
        history = [system(f"It is 2027-01-01 {time}. " + "Be brief. " * 200), user("hi")]
        return http.post(api.path, json=api.json(*history)).headers.get("x-rorqual-cache-miss")

    assert (ask("08:00:01"), ask("08:00:01")) == (None, None)
    report = dict(pair.split("=") for pair in ask("08:00:02").split("; "))
    where = {Chat: "messages[0]", Responses: "input[0]", Messages: "system"}[type(api)]
    assert (report["cause"], report["where"].removesuffix(".content")) == ("timestamp", where)
    assert int(report["lost"]) > 500
    eventually(lambda: f"miss=timestamp lost={report['lost']}" in caplog.text)
    metrics = http.get("/metrics").text
    assert 'rorqual_cache_misses_total{cause="timestamp"} 1.0' in metrics
    assert f'rorqual_cache_lost_tokens_total{{cause="timestamp"}} {report["lost"]}.0' in metrics


def test_a_picture_is_refused_from_a_user_and_named_in_a_result(api, service):
    loop = assistant("", ("c1", "read", "{}")), result("c1", "x"), assistant("Seen.")
    body = api.body(user("hi"), *loop, user("x"))
    *_, answer, _, question = body.get("messages") or body["input"]
    picture = [
        {"type": {Chat: "image_url", Responses: "input_image", Messages: "image"}[type(api)]}
    ]
    holder = answer["content"][0] if isinstance(api, Messages) else answer
    holder["output" if isinstance(api, Responses) else "content"] = picture
    api.send(body)
    assert "<tool_result>[Unsupported Image]" in service.prompt_text()
    question["content"] = picture
    with pytest.raises(api.sdk.BadRequestError, match=r"\[4\]\.content\[0\]: .*image"):
        api.send(body)


def kind_of_error(response):
    """Checks the shape too."""
    if response.url.path.startswith(Messages.path):
        assert response.headers["request-id"]
        return ErrorResponse.model_validate(response.json(), strict=True).error.type
    assert response.json().keys() == {"error"}
    return response.json()["error"]["code"]


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        (Responses.path, "invalid_api_key not_found invalid_request server_is_overloaded"),
        (
            Messages.path,
            "authentication_error not_found_error invalid_request_error overloaded_error",
        ),
    ],
)
def test_refusals_take_the_apis_own_shape(path, kinds):
    service = ScriptedService()
    service.refuse = lambda request: OverloadedError("the queue is full")
    with (
        serving(service, KeyAuth(Keyring(["secret"]))) as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": "secret"}, trust_env=False) as http,
    ):
        answers = [
            http.post(path, headers={"x-api-key": "wrong"}),
            http.post(f"{path}/batches"),
            http.post(path, content="{"),
            http.post(path, json={"input": "hi", "messages": [user("hi")], "stream": True}),
        ]
    assert [each.status_code for each in answers] == [401, 404, 400, 503]
    assert list(map(kind_of_error, answers)) == kinds.split()


def test_shared_routes_answer_anthropics_sdk_in_its_own_shape(messages, http):
    [model] = messages.client.models.list()
    assert ModelInfo.model_validate(model.to_dict()).max_input_tokens == 8192
    headers = {"anthropic-version": "2023-06-01", "origin": "http://elsewhere.example"}
    assert http.get("/v1/models", headers=headers).json()["error"]["type"] == "permission_error"


@pytest.mark.parametrize("kind", APIS)
def test_a_failure_in_mid_stream_is_the_last_event(kind):
    go = threading.Event()
    service = ScriptedService("Hello", go, EngineError("a kernel failed"))
    with (
        serving(service) as server,
        kind(server.url, True) as api,
        api.resource.with_streaming_response.create(
            **api.body(user("hi")), stream=True
        ) as response,
    ):
        go.set()
        last = events_of(response.text())[-1]
    assert last.get("type") == {Chat: None, Responses: "response.failed", Messages: "error"}[kind]
    assert last.get("response", last)["error"]["message"] == "a kernel failed"
