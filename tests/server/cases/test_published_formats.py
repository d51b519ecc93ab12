"""Fields that typed clients need, log-probabilities, and why a reply ended."""

import json
from contextlib import closing

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.frontend.families import bytewise_processor
from tests.scripted import ScriptedEngine, ScriptedService, logprob_of, serving
from tests.server.dsml import calls, thought
from tests.server.sdks import Chat, Messages, Responses, events_of, tool, user

READ = tool("read", path={"type": "string"})
CALL = calls(("read", {"path": "Yes"}))
INCLUDE = {"include": ["message.output_text.logprobs"]}


@pytest.fixture
def service(make_processor):
    return ScriptedService(thought("Hm."), "ok", CALL, processor=make_processor("dsml"))


def scored(api, **options):
    """Give the text, and the entries of its log-probabilities."""
    extra = {"top_logprobs": 2} | ({"logprobs": True} if isinstance(api, Chat) else INCLUDE)
    answer = api.ask(user("hi"), extra=extra, **options)
    if isinstance(api, Chat):
        return answer.text, answer.raw.choices[0].logprobs.content
    parts = [item.content[0] for item in answer.raw.output if item.type == "message"]
    assert all(spelled(part.logprobs) == part.text for part in parts)
    return answer.text, [entry for part in parts for entry in part.logprobs]


def spelled(entries):
    return b"".join(bytes(entry.bytes) for entry in entries).decode()


@pytest.mark.parametrize("api", [Chat, Responses], indirect=True)
@pytest.mark.parametrize(
    ("script", "options", "text"),
    [
        ([thought("Yes or no? Yes"), "\n\nYes"], {}, "Yes"),
        ([thought("Hm."), "😸 <\n\né", CALL], {"tools": [READ]}, "😸 <\n\né"),
        ([thought("Yes"), CALL], {"tools": [READ]}, ""),
        ([thought("aab"), "aaa aab!"], {"stop": ["aab"]}, "aaa "),
        ([thought("On and on.")], {"max_tokens": 4}, ""),
    ],
)
def test_log_probabilities_are_those_of_the_text_alone(api, service, script, options, text):
    service.script = script
    said, entries = scored(api, **options)
    assert said == spelled(entries) == text
    ids = service.processor.tokenizer.encode(text)
    assert [entry.logprob for entry in entries] == [logprob_of(id_) for id_ in ids]
    assert [entry.top_logprobs[1].logprob for entry in entries] == [logprob_of(i, 1) for i in ids]


@pytest.mark.parametrize("streamed", [True])
@pytest.mark.parametrize("asked", [INCLUDE, {"top_logprobs": 1}, {}])
def test_each_delta_of_a_response_has_its_log_probabilities(responses, http, asked):
    body = responses.json(user("hi"), tools=[READ], extra=asked)
    events = events_of(http.post(responses.path, json=body).text)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_json(json.dumps(event), strict=True)
    *deltas, done = [event for event in events if "output_text" in event["type"]]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == done["logprobs"]
    assert [entry["token"] for entry in done["logprobs"]] == (["o", "k"] if asked else [])


def test_a_chat_message_has_every_field(http):
    [choice] = http.post(Chat.path, json={"messages": [user("hi")]}).json()["choices"]
    assert choice["message"].items() >= {"refusal": None}.items()
    assert choice["message"]["annotations"] == []


def test_a_response_says_what_took_effect(responses, http):
    fields = {
        "tools": [{"type": "function", "function": {"name": "read"}}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "reasoning": {"effort": "low"},
        "frequency_penalty": 0.5,
        "prompt_cache_key": "k",
    }
    answer = http.post(responses.path, json=responses.json(user("hi"), extra=fields))
    events = events_of(answer.text) if responses.streamed else [{"response": answer.json()}]
    expected = {
        "tools": [
            {"type": "function", "name": "read", "strict": False}
            | {"description": None, "parameters": None}
        ],
        "reasoning": {"effort": "low", "summary": None},
        **{"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0.5},
        **{"top_logprobs": 0, "max_tool_calls": None, "background": False},
        **{"service_tier": "default", "safety_identifier": None, "prompt_cache_key": "k"},
    }
    for response in (event["response"] for event in events if "response" in event):
        Response.model_validate_json(json.dumps(response), strict=True)
        assert {name: response[name] for name in expected} == expected
        assert "completed_at" in response


def test_a_message_has_every_field(messages, http):
    answer = http.post(messages.path, json=messages.json(user("hi"), tools=[READ]))
    ending = {"stop_reason", "stop_sequence", "stop_details", "container"}
    if messages.streamed:
        start, *events, end, _ = events_of(answer.text)
        message, blocks = (
            start["message"],
            [e["content_block"] for e in events if "start" in e["type"]],
        )
        assert end["delta"].keys() == ending
        assert end["usage"]["server_tool_use"] is None
    else:
        blocks = (message := answer.json())["content"]
    assert message.keys() >= ending
    assert message["usage"].keys() >= {"cache_creation", "inference_geo", "service_tier"}
    assert (blocks[1]["citations"], blocks[2]["caller"]) == (None, {"type": "direct"})


def test_a_full_context_is_told_from_max_tokens(streamed):
    engine = ScriptedEngine("on " * 99, processor=bytewise_processor("dsml"), max_context=64)
    with closing(engine), serving(engine) as server, Messages(server.url, streamed) as api:
        full = api.ask(user("hi"), thinking=False)
        assert full.prompt_tokens + full.output_tokens == 64
        assert full.raw.stop_reason == "model_context_window_exceeded"
        for limit in (5, full.output_tokens):
            assert (
                api.ask(user("hi"), thinking=False, max_tokens=limit).raw.stop_reason
                == "max_tokens"
            )
