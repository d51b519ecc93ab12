import socket
import threading

import httpx
import openai
import pytest

from rorqual.core.errors import OverloadedError
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.text_processor import TextProcessor
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.server import body_reader
from tests.checkpoints import SMOLLM2_135M
from tests.scripted import real_processor, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK, of Completions.

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert len(error["message"]) <= 500
    return error


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("route", "fields", "field"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "x" * 9999, "content": ""}]}, "messages[0].role"),
        (CHAT, user(None), "messages[0].content"),
        (CHAT, user(5), "messages[0].content"),
        (CHAT, user({"text": "x"}), "messages[0].content"),
        (CHAT, user([{"type": "text"}]), "messages[0].content[0].text"),
        (CHAT, user([{"type": "image_url", "image_url": {}}]), "messages[0].content[0]"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"top_k": -2}, "top_k"),
        (CHAT, {"seed": 2**70}, "seed"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"n": 10**9}, "n"),
        (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"stop": ["a", 1]}, "stop[1]"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2, "logprobs": False}, "top_logprobs"),
        (CHAT, {"logit_bias": {"cat": True}}, "logit_bias"),
        (CHAT, {"logit_bias": {"49152": 1}, "stream": True}, "logit_bias"),
        (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (CHAT, {"tools": [TOOL, {"function": {}}]}, "tools[1].function.name"),
        (CHAT, {"tool_choice": "always"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        (CHAT, {"structured_outputs": {"regex": "a"}, "guided_choice": ["b"]}, "guided_choice"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [1.5]}, "prompt[0]"),
        (TEXT, {"prompt": [[1], [-1]], "stream": True}, "prompt"),
        (TEXT, {"prompt": [10**30], "echo": True}, "prompt"),
        (TEXT, {"prompt": ["a"] * 20, "n": 20}, "prompt"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 3}, "best_of"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {}, "tokens"),
        ("/tokenize", {"prompt": 1}, "prompt"),
    ],
)
def test_a_bad_field_is_named(http, service, route, fields, field):
    error = error_of(http.post(route, json={"messages": HI, "prompt": "Hi"} | fields))
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert field in error["message"]
    assert service.open == 0


@pytest.mark.parametrize("route", [CHAT, TEXT, "/tokenize", "/detokenize"])
def test_a_malformed_body(http, route):
    for body, complaint in [
        (b"", "not valid JSON"),
        (b'{"x": "a', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
    ]:
        assert complaint in error_of(http.post(route, content=body))["message"]


@pytest.mark.slow
def test_arguments_too_deep_to_parse_are_served_as_text(http, service):
    call = {"function": {"name": "f", "arguments": "[" * 2000}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    assert http.post(CHAT, json=body).status_code == 200
    assert "[" * 2000 in service.prompt_text()


def test_invalid_utf8(http):
    assert "UTF-8" in error_of(http.post(TEXT, content=b'{"prompt": "\xff"}'))["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "served"),
    [
        (rb"a\ud83d", "a\ufffd"),
        (rb"\uDE38 \ud83d\ud83d\ude38", "\ufffd \ufffd😸"),
        (rb"\\ud83d \ud83d\u0041", "\\ud83d \ufffdA"),
        (b"a\xed\xa0\xbd", "a\ufffd"),
    ],
)
def test_half_a_surrogate_pair_is_served(http, service, written, served):
    assert http.post(TEXT, content=b'{"prompt": "%b"}' % written).status_code == 200
    assert real_processor().tokenizer.decode(service.requests[0].prompt) == served


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_gives_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match="3000 tokens > 2048 maximum") as refusal:
        client.completions.create(model="any", prompt=" word" * 3000, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_an_enormous_prompt_is_an_overflow(http):
    for route, body in [(CHAT, user("<word " * 2_000_000)), (TEXT, {"prompt": "a b " * 3_000_000})]:
        assert error_of(http.post(route, json=body))["code"] == "context_length_exceeded"


def test_others_are_served_while_a_long_prompt_is_tokenised(http, monkeypatch):
    entered, go, encode_text = threading.Event(), threading.Event(), TextProcessor.encode_text

    def slowly(*arguments):
        entered.set()
        assert go.wait(60)
        return encode_text(*arguments)

    monkeypatch.setattr(TextProcessor, "encode_text", slowly)
    long = threading.Thread(target=http.post, args=[TEXT], kwargs={"json": {"prompt": " a" * 2000}})
    long.start()
    assert entered.wait(60)
    assert http.post(CHAT, json={"messages": HI}, timeout=30).status_code == 200
    go.set()
    long.join()


def test_a_body_over_the_limit_whether_declared_or_not(http):
    megabytes = [b" " * 2**20] * 17
    for content in (b"".join(megabytes), iter(megabytes)):
        assert "16M" in error_of(http.post(CHAT, content=content), 413)["message"]
    assert http.get("/health").status_code == 200


@pytest.mark.slow
def test_a_body_of_too_many_values(http):
    for prompt in ([[]] * 300_000, [1] * 3_000_000):
        assert "too many" in error_of(http.post(TEXT, json={"prompt": prompt}), 413)["message"]


def test_a_body_that_stops_coming(server, monkeypatch):
    monkeypatch.setattr(body_reader, "STALL_SECONDS", 0.05)
    with socket.create_connection(server.address, timeout=60) as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"
        )
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_when_to_retry(http, service, stream):
    service.refuse = lambda request: OverloadedError("the queue is full")
    response = http.post(CHAT, json={"messages": HI, "stream": stream})
    assert error_of(response, 503)["message"] == "the queue is full"
    assert response.headers["retry-after"] == "1"


def test_unknown_routes_and_methods(http):
    assert "/v1/moderations" in error_of(http.post("/v1/moderations"), 404)["message"]
    wrong_method = http.get(CHAT)
    assert error_of(wrong_method, 405)["code"] == "method_not_allowed"
    assert wrong_method.headers["allow"] == "POST"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "complaint"),
    [("{{ raise_exception('no ' + why) }}", "no way"), ("", "no chat template")],
)
def test_a_template_that_refuses_or_is_missing(service, tmp_path, source, complaint):
    (tmp_path / "template").write_text(source)
    processor = TextProcessor.load(
        Checkpoint.open(SMOLLM2_135M).folder, {}, {}, tmp_path / "template"
    )
    service.pipeline = lambda: Pipeline("model", processor, service)
    with serving(service) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        body = {"messages": HI, "chat_template_kwargs": {"why": "way"}}
        assert complaint in error_of(http.post(CHAT, json=body))["message"]
        assert http.post(TEXT, json={"prompt": "Hi"}).status_code == 200
