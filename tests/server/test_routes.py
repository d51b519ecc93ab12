import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.scripted import END
from tests.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]


def test_one_model_whatever_its_name(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("scripted/model", 2048)
    assert client.models.retrieve("scripted/model") == client.models.retrieve("other") == model


def test_a_404_on_another_servers_route_names_ours(http):
    for path, ours in {
        "/api/chat": "POST /v1/chat/completions",
        "/completion": "POST /v1/completions",
        "/chat/completions": "/v1/chat/completions",
        "/v1/v1/messages": "/v1/messages",
        "/nothing": "",
    }.items():
        answer = http.post(path)
        hint = answer.json()["error"]["message"].partition("; this server has ")[2]
        assert (answer.status_code, hint) == (404, ours)


def test_tokenize_and_back(http):
    text = "a é😸<|im_end|>"
    answer = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert answer["count"] == len(answer["tokens"]) == len(answer["token_strs"])
    assert (answer["tokens"][-1], answer["max_model_len"]) == (END, 2048)
    assert http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}
    assert http.post("/detokenize", json={"tokens": []}).json() == {"prompt": ""}


@pytest.mark.slow
def test_tokenize_counts_beyond_the_context(http):
    assert http.post("/tokenize", json={"prompt": " word" * 5000}).json()["count"] == 5000


@pytest.mark.slow
def test_tokenize_gives_the_prompt_of_a_chat(http, service):
    http.post("/v1/chat/completions", json={"messages": HI})
    tokens = http.post("/tokenize", json={"messages": HI}).json()["tokens"]
    assert tokens == service.requests[0].prompt
    closed = http.post("/tokenize", json={"messages": HI, "add_generation_prompt": False}).json()
    assert closed["tokens"] == tokens[:-4]


@pytest.mark.slow
def test_metrics(http, service):
    service.cached = lambda request: 2
    for stream in (False, True):
        http.post("/v1/completions", json={"prompt": [5, 6, 7], "stream": stream})
    http.post("/v1/completions", json={})
    http.get("/no/such/route")
    samples = {
        (sample.name.removeprefix("rorqual_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
    }
    expected = {
        ("requests_total", "/v1/completions", "200"): 2,
        ("requests_total", "/v1/completions", "400"): 1,
        ("requests_total", "other", "404"): 1,
        ("tokens_total", "hit"): 4,
        ("tokens_total", "miss"): 2,
        ("tokens_total", "output"): 12,
        ("time_to_first_token_seconds_count",): 2,
        ("time_per_output_token_seconds_count",): 2,
        ("requests_running",): 0,
        ("kv_capacity_bytes",): 4096,
        ("steps_total",): 7,
    }
    assert {key: samples.get(key) for key in expected} == expected


@pytest.mark.slow
def test_one_log_line_for_each_request_and_no_text_of_the_callers(http, caplog):
    caplog.set_level(logging.INFO, "rorqual")
    assert http.get("/health").json() == {"status": "ok"}
    responses = [
        http.post("/v1/completions", json={"prompt": "secret", "model": "secret"}),
        http.post("/v1/chat/completions", json={"messages": [{"role": "secret"}]}),
        http.get("/x%0Aforged line%1B?key=secret", headers={"x-request-id": "secret"}),
    ]
    eventually(lambda: len(caplog.messages) >= 3)
    assert [re.sub(r"=[\d.]+s", "=T", line).split(" ", 1) for line in caplog.messages] == [
        [response.headers["x-request-id"], line]
        for response, line in zip(
            responses,
            [
                "POST /v1/completions 200 prompt=1 cached=0 output=6 first_token=T time=T",
                "POST /v1/chat/completions 400 invalid_request time=T",
                "GET /x%0Aforged%20line%1B 404 not_found time=T",
            ],
            strict=True,
        )
    ]
