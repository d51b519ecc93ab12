import asyncio
import json
import logging
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from rorqual.core.errors import EngineError
from rorqual.server import streaming
from rorqual.server.http import protocol
from tests.scripted import serving
from tests.server.crowd import check_crowd, crowd_script, hear_crowd
from tests.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK, of Completions.

TEXT = "/v1/completions"


def send(server, headers="", **fields):
    body = json.dumps({"prompt": "Hi"} | fields).encode()
    connection = socket.create_connection(server.address, timeout=60)
    head = (
        f"POST {TEXT} HTTP/1.1\r\nhost: localhost\r\n{headers}content-length: {len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body)
    return connection


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", "Hello"], ids=["waiting", "decoding"])
def test_a_disconnect_cancels(server, service, caplog, stream, said):
    caplog.set_level(logging.INFO, "rorqual")
    service.script = [said, threading.Event()]
    with send(server, stream=stream, n=2):
        eventually(lambda: service.open == 2)
    eventually(lambda: "499 client_disconnected" in caplog.text)
    assert (service.open, len(service.cancelled)) == (0, 2)
    assert len(caplog.records) == 1


def test_headers_go_out_before_the_first_token(server, service):
    service.script = [threading.Event()]
    with send(server, stream=True) as connection:
        head = connection.recv(4096)
    assert head.startswith(b"HTTP/1.1 200")
    assert head.endswith(b"\r\n\r\n")


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "beat"), [(True, b": keep-alive\n\n"), (False, b"\n")])
def test_a_waiting_client_hears_heartbeats(quick_heartbeats, http, service, stream, beat):
    go = threading.Event()
    service.script = [go, "Hello"]
    with http.stream("POST", TEXT, json={"prompt": "Hi", "stream": stream}) as response:
        received = b""
        for data in response.iter_bytes():
            received += data
            if received.startswith(beat * 3):
                go.set()
    assert received.startswith(beat * 3)
    assert b'"text":"Hello"' in received


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_reads_past_heartbeats(quick_heartbeats, client, service, stream):
    go = threading.Event()
    service.script = [go, "Hello"]
    threading.Timer(0.2, go.set).start()
    answer = client.completions.create(model="any", prompt="Hi", stream=stream)
    assert "".join(part.choices[0].text for part in (answer if stream else [answer])) == "Hello"


@pytest.mark.slow
def test_an_engine_error_is_a_500_or_an_error_event(client, service):
    service.script = ["Hello", EngineError("a kernel failed")]
    with pytest.raises(openai.InternalServerError, match="a kernel failed"):
        client.completions.create(model="any", prompt="Hi")
    stream = client.completions.create(model="any", prompt="Hi", stream=True)
    assert next(stream).choices[0].text == "Hello"
    with pytest.raises(openai.APIError, match="a kernel failed"):
        next(stream)


def test_a_failure_after_early_headers_is_not_taken_for_success(quick_heartbeats, http, service):
    go = threading.Event()
    service.script = [go, EngineError("a kernel failed")]
    with http.stream("POST", TEXT, json={"prompt": "Hi"}) as response:
        go.set()
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()


def test_a_bug_is_logged_and_not_shown(http, service, caplog):
    service.script = [KeyError("secret")]
    response = http.post(TEXT, json={"prompt": "Hi"})
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    assert "secret" not in response.text
    assert "KeyError" in caplog.text


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_nothing(server, service, http):
    service.script = [" word" * 2000]
    fields = {"n": 12, "logprobs": 20, "max_tokens": 2000, "stream": True}  # Many megabytes.
    with send(server, **fields) as connection:
        eventually(lambda: len(service.requests) == 12 and not service.open)
        assert http.get("/health").status_code == 200
        received = bytearray()
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += connection.recv(2**20)
    chunks = [json.loads(line[6:]) for line in received.splitlines() if line[:7] == b"data: {"]
    assert sum(chunk["choices"][0]["text"].count(" word") for chunk in chunks) == 12 * 2000
    assert max(len(chunk["choices"][0]["text"]) for chunk in chunks) > 20 * len(" word")


@pytest.mark.slow
def test_a_client_that_never_reads_is_dropped(server, service, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "rorqual")
    monkeypatch.setattr(protocol, "STALL_SECONDS", 0.05)
    service.script = [" word" * 2000, threading.Event()]
    with send(server, n=12, logprobs=20, max_tokens=2001, stream=True):
        eventually(lambda: "499 client_disconnected" in caplog.text)
    assert (service.open, len(service.cancelled)) == (0, 12)


@pytest.mark.slow
def test_concurrent_streams_keep_their_own_text(client, service):
    service.script = lambda request: request.prompt

    def repeat(text):
        stream = client.completions.create(model="any", prompt=text, stream=True, max_tokens=99)
        return "".join(chunk.choices[0].text for chunk in stream)

    texts = [f"stream {number} says é😸 {number * 7919}" for number in range(48)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(repeat, texts)) == texts


@pytest.mark.slow
def test_a_thousand_streams_at_once_lose_no_event(service):
    service.script = crowd_script(service, streams=1000, words=8)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))  # As most systems start a process.
    with serving(service) as server:
        bodies = asyncio.run(hear_crowd(server.address, 1000))
    events, tokens = check_crowd(bodies, words=8)
    assert (len(bodies), min(events, tokens) > 8000) == (1000, True)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_is_declined_and_the_request_served(http, protocol):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": protocol}
    for prompt in ("a", " a" * 100_000):
        answer = http.post("/tokenize?x=1", json={"prompt": prompt}, headers=offer)
        assert answer.json()["count"] == prompt.count("a")


def test_a_body_that_arrives_with_an_offer_to_upgrade(server):
    with send(server, "connection: upgrade\r\nupgrade: h2c\r\n") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def refuses_connections(server):
    try:
        socket.create_connection(server.address).close()
    except ConnectionError:
        return True
    return False


def test_a_stop_lets_running_requests_finish(server, service, client, monkeypatch):
    monkeypatch.setattr(
        "rorqual.server.http.server._GOODBYE_POLLS", 0
    )  # That grace would hide a cut.
    go = threading.Event()
    service.script = ["Hello", go, " again"]
    stream = client.completions.create(model="any", prompt="Hi", stream=True)
    server.stop()
    eventually(lambda: refuses_connections(server))
    go.set()
    assert "".join(chunk.choices[0].text for chunk in stream) == "Hello again"
    server.thread.join()


def test_a_second_stop_drops_them(server, service):
    service.script = [threading.Event()]
    with send(server):
        eventually(lambda: service.open)
        server.stop()
        server.stop()
        server.thread.join()
    assert service.cancelled == service.requests
