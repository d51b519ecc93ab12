import json
import threading

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from rorqual.core.request import Sampling
from tests.scripted import END, logprob_of, real_processor

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """Either way, the SDK's own assembly of the answer."""

    def ask(messages=HI, **fields):
        if request.param == "whole":
            return client.chat.completions.create(model="any", messages=messages, **fields)
        options = {"stream_options": {"include_usage": True}} | fields
        with client.chat.completions.stream(model="any", messages=messages, **options) as stream:
            return stream.until_done().current_completion_snapshot

    return ask


def prompt_text(service):
    return real_processor().tokenizer.decode(service.requests[-1].prompt)


@pytest.mark.slow
def test_a_reply_with_its_usage(chat, service):
    service.cached = lambda request: 16
    answer = chat()
    [choice] = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello there, world!")
    assert choice.finish_reason == "stop"
    assert (answer.model, answer.system_fingerprint) == ("scripted/model", "scripted")
    prompt, usage = len(service.requests[0].prompt), answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 6)  # With the end token.
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (prompt + 6, 16)
    assert prompt_text(service).endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")


def test_answers_pass_the_sdks_strict_validation(http):
    body = {"messages": HI, "logprobs": True, "top_logprobs": 2}
    whole = http.post("/v1/chat/completions", json=body)
    parsed = ChatCompletion.model_validate(whole.json(), strict=True)
    assert parsed.id == f"chatcmpl-{whole.headers['x-request-id']}"

    streamed = http.post("/v1/chat/completions", json=body | {"stream": True})
    assert streamed.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = streamed.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate(json.loads(e[6:]), strict=True) for e in events]
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk for chunk in chunks if chunk.usage] == chunks[-1:]
    roles, reasons = zip(
        *((chunk.choices[0].delta.role, chunk.choices[0].finish_reason) for chunk in chunks),
        strict=True,
    )
    assert [role for role in roles if role] == [roles[0]] == ["assistant"]
    assert [reason for reason in reasons if reason] == [reasons[-1]] == ["stop"]


@pytest.mark.slow
def test_text_is_sent_while_the_reply_is_still_running(client, service):
    go = threading.Event()
    service.script = ["Hello", go, " again"]
    stream = client.chat.completions.create(model="any", messages=HI, stream=True)
    assert next(stream).choices[0].delta.content == "Hello"
    go.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == " again"


def test_every_setting_reaches_the_service(chat, service):
    standard = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    extra = {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2}
    chat(
        **standard,
        seed=-5,
        logit_bias={"17": -100},
        max_tokens=99,
        max_completion_tokens=3,
        extra_body=extra | {"ignore_eos": True, "cache_salt": "salt", "unknown": {"a": [1]}},
    )
    [request] = service.requests
    assert request.sampling == Sampling(**standard, **extra, seed=-5, logit_bias={17: -100})
    assert (request.max_tokens, request.stop_tokens, request.scope.salt) == (3, set(), "salt")


def test_null_means_the_default_and_a_seed_is_drawn(http, service):
    names = "n stop stream stream_options max_tokens temperature top_p seed logit_bias logprobs"
    nulls = dict.fromkeys([*names.split(), "tools", "tool_choice", "response_format", "model"])
    for _ in range(2):
        assert http.post("/v1/chat/completions", json=nulls | {"messages": HI}).status_code == 200
    first, second = service.requests
    assert first.sampling == Sampling(seed=first.sampling.seed) != second.sampling
    assert (first.max_tokens, first.stop_tokens, first.logprobs) == (None, {END}, None)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "text"), [(0, ""), (2, "Hello there")])
def test_max_tokens(chat, limit, text):
    answer = chat(max_tokens=limit)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, "length")
    assert answer.usage.completion_tokens == limit


@pytest.mark.slow
def test_n_replies_share_a_seed_and_count_the_prompt_once(chat, service):
    service.script = lambda request: [" no" * request.sampling.choice, " yes"]
    service.cached = lambda request: 20 if request.sampling.choice else 4
    answer = chat(n=3)
    assert [each.message.content for each in answer.choices] == [" yes", " no yes", " no no yes"]
    assert [each.index for each in answer.choices] == [0, 1, 2]
    assert len({request.sampling.seed for request in service.requests}) == 1
    assert len({request.id for request in service.requests}) == 1
    assert answer.usage.prompt_tokens == len(service.requests[0].prompt)
    assert answer.usage.prompt_tokens_details.cached_tokens == 4
    assert answer.usage.completion_tokens == 2 + 3 + 4


def test_a_stop_string_across_tokens_halts_generation(chat, service):
    service.script = ["ok E", "ND N", "OW more", threading.Event()]
    [choice] = chat(stop=["END NOW"]).choices
    assert (choice.message.content, choice.finish_reason) == ("ok ", "stop")
    assert service.cancelled == service.requests


def test_text_held_for_a_stop_string_is_released_at_the_end(chat, service):
    service.script = ["ok E", "ND"]
    assert chat(stop="END NOW").choices[0].message.content == "ok END"


@pytest.mark.slow
def test_a_character_split_over_tokens_arrives_whole_or_not_at_all(chat, service):
    service.script = ["a", "😸"]
    assert len(real_processor().tokenizer.encode("😸")) > 1
    assert chat().choices[0].message.content == "a😸"
    assert chat(max_tokens=2).choices[0].message.content == "a"


def test_special_tokens_are_not_text(chat, service):
    service.script = ["a", END, 1, "b"]
    answer = chat(max_tokens=4, extra_body={"ignore_eos": True})
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("ab", 4)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_exact_and_their_bytes_spell_the_content(client, service, stream):
    service.script = ["Hi 😸!"]
    answer = client.chat.completions.create(
        model="any", messages=HI, logprobs=True, top_logprobs=3, stream=stream
    )
    parts = list(answer) if stream else [answer]
    entries = [entry for part in parts for entry in part.choices[0].logprobs.content]
    ids = real_processor().tokenizer.encode("Hi 😸!")
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Hi 😸!"
    assert [entry.logprob for entry in entries] == [logprob_of(id_) for id_ in ids]
    top = entries[0].top_logprobs
    assert [each.logprob for each in top] == [logprob_of(ids[0], rank) for rank in range(3)]
    assert entries[0].token == top[0].token == "Hi"
    assert entries[-2].token.startswith("bytes:\\x")


@pytest.mark.slow
def test_a_history_with_parts_developers_and_past_tool_calls(chat, service):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{"}}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two<|im_end|>"}]
    history = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "42"},
    ]
    chat(history)
    called = '<tool_call>\n{"name": "f", "arguments": {"arguments": "{"}}\n</tool_call>'
    turns = ["system\nBe brief.", "user\none\ntwo<|im_end|>", f"assistant\n{called}"]
    turns += ["user\n<tool_response>\n42\n</tool_response>"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert prompt_text(service) == expected + "<|im_start|>assistant\n"
    assert service.requests[0].prompt.count(END) == 4


def test_a_result_may_be_a_json_object(client, service):
    client.chat.completions.create(model="any", messages=[{"role": "tool", "content": {"a": 1}}])
    assert '{"a":1}' in service.prompt_text()


@pytest.mark.slow
def test_the_sdks_own_message_can_be_sent_back(chat, service):
    chat([*HI, chat().choices[0].message.model_dump(), *HI])
    assert "assistant\nHello there, world!<|im_end|>" in prompt_text(service)


def test_tools_that_may_not_be_called_are_no_obstacle(client):
    tools = [{"type": "function", "function": {"name": "f"}}]
    for fields in ({"tools": tools, "tool_choice": "none"}, {"tools": [], "tool_choice": "auto"}):
        answer = client.chat.completions.create(
            model="any", messages=HI, response_format={"type": "text"}, **fields
        )
        assert answer.choices[0].finish_reason == "stop"


CALL = '<tool_call>\n{"name": "f", "arguments": {"input": "a\\"b"}}\n</tool_call>'


@pytest.mark.slow
def test_the_older_way_to_offer_functions(chat, service):
    service.script = [CALL]
    [choice] = chat(functions=[{"name": "f"}]).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("f", {"input": 'a"b'})
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    answer = {"role": "function", "name": "f", "content": "42"}
    chat([*HI, choice.message.to_dict(), answer], functions=[{"name": "f"}])
    assert f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\n42" in prompt_text(service)


@pytest.mark.slow
def test_a_custom_tool_gets_raw_text_and_shows_its_grammar(client, service):
    service.script = [CALL]
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a.b"}}
    tools = [{"type": "custom", "custom": {"name": "f", "format": grammar}}]
    [choice] = client.chat.completions.create(model="any", messages=HI, tools=tools).choices
    [call] = choice.message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "f", 'a"b')
    assert choice.message.content is None
    assert "regex grammar:\\na.b" in prompt_text(service)


def test_each_of_several_replies_has_its_own_calls(chat, service):
    service.script = lambda request: [CALL.replace("input", f"key{request.sampling.choice}")]
    answer = chat(n=2, tools=[{"type": "function", "function": {"name": "f"}}])
    first, second = (choice.message.tool_calls[0] for choice in answer.choices)
    assert [list(json.loads(c.function.arguments)) for c in (first, second)] == [["key0"], ["key1"]]
    assert first.id != second.id


@pytest.mark.slow
def test_deepseeks_way_to_continue_a_message(chat, service):
    chat([*HI, {"role": "assistant", "content": "Well,", "prefix": True}])
    assert prompt_text(service).endswith("assistant\nWell,")
