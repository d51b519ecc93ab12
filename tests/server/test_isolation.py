"""No caller's work in the front end holds up another's, and it ends with its client."""

import asyncio
import json
import logging
import socket
import threading
from concurrent.futures import CancelledError
from contextlib import ExitStack

import pytest

from rorqual.core.errors import ErasedError
from rorqual.frontend.text_processor import TextProcessor
from rorqual.server import body_reader, fair_pools, streaming
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.common import choices
from rorqual.server.completions import CompletionsAdapter
from rorqual.server.fair_pools import FairBudget, FairThreadPool
from rorqual.server.http import protocol
from rorqual.util.cancellation import checkpoint
from tests.scripted import serving
from tests.server.sdks import APIS, events_of, user
from tests.waiting import eventually

TEXT = "/v1/completions"
SMALL, MEDIUM, LARGE = 10, 100_000, 2_000_000


class Held:
    """Tokenising of prompts that begin with "hold", which goes on until it is let go or stopped."""

    def __init__(self):
        self.go = threading.Event()
        self.begun, self.stopped = [], []

    def wait(self, text):
        self.begun.append(text)
        try:
            while not self.go.wait(0.01):
                checkpoint()
        except CancelledError:
            self.stopped.append(text)
            raise


@pytest.fixture
def held(monkeypatch):
    def encode_text(processor, text, *arguments, **options):
        if text.startswith("hold"):
            held.wait(text)
        return usual(processor, text, *arguments, **options)

    held, usual = Held(), TextProcessor.encode_text
    monkeypatch.setattr(TextProcessor, "encode_text", encode_text)
    yield held
    held.go.set()


@pytest.fixture
def keyed(service, caplog):
    """A server with two tenants."""
    caplog.set_level(logging.INFO, "rorqual")
    with serving(service, KeyAuth(Keyring(["ann", "bob"]))) as running:
        yield running


def body_of(prompt, size=SMALL, **fields):
    return json.dumps({"prompt": prompt, "padding": "x" * size} | fields).encode()


def head_of(length, key="ann", path=TEXT):
    lines = f"POST {path} HTTP/1.1", "host: localhost", f"x-api-key: {key}"
    return "\r\n".join([*lines, f"content-length: {length}", "", ""]).encode()


def connect(server, data):
    connection = socket.create_connection(server.address, timeout=60)
    connection.sendall(data)
    return connection


def send(server, body, key="ann"):
    return connect(server, head_of(len(body), key) + body)


def status_of(connection):
    return int(connection.recv(4096).split()[1])


def answer(server, body, key="ann"):
    with send(server, body, key) as connection:
        return status_of(connection)


def all_of(connection):
    return b"".join(iter(lambda: connection.recv(2**16), b""))


@pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE])
def test_one_tenants_bodies_leave_threads_for_another(keyed, held, size):
    with ExitStack() as stack:
        for _ in range(6 if size == LARGE else 40):
            stack.enter_context(send(keyed, body_of("hold", size)))
        eventually(lambda: held.begun)
        assert answer(keyed, body_of("Hi", size), "bob") == 200


@pytest.mark.parametrize(("larger", "smaller"), [(MEDIUM, SMALL), (LARGE, MEDIUM)])
def test_a_smaller_body_does_not_wait_behind_its_own_tenants(keyed, held, larger, smaller):
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(send(keyed, body_of("hold", larger)))
        eventually(lambda: held.begun)
        assert answer(keyed, body_of("Hi", smaller)) == 200


def test_the_tenant_that_has_used_least_is_next():
    async def run():
        semaphore, order = FairBudget(1), []

        async def use(tenant):
            async with semaphore.hold(tenant, 1):
                order.append(tenant)
                await asyncio.sleep(0.001)

        await asyncio.gather(*map(use, ["ann"] * 5 + ["bob"]))
        return order

    assert asyncio.run(run())[:2] == ["ann", "bob"]


def test_work_that_was_left_holds_its_thread_until_it_ends():
    async def run():
        pool, go, begun = FairThreadPool(2), threading.Event(), threading.Event()
        left = asyncio.create_task(pool.run("ann", lambda: begun.set() or go.wait(60)))
        await asyncio.to_thread(begun.wait)
        left.cancel()
        next_ = asyncio.create_task(pool.run("ann", go.is_set))
        for _ in range(3):
            await pool.run("bob", int)
        go.set()
        return await next_

    assert asyncio.run(run())


def test_work_ends_with_its_client_and_what_waits_never_starts(keyed, held, service, caplog):
    with ExitStack() as running:
        for _ in range(16):
            running.enter_context(send(keyed, body_of("hold", n=256)))
        eventually(lambda: len(held.begun) == 16)
        for _ in range(100):
            send(keyed, body_of("hold", n=256)).close()
        eventually(lambda: caplog.text.count("499 client_disconnected") == 100)
    eventually(lambda: len(held.stopped) == 16)
    assert (len(held.begun), service.requests) == (16, [])


def test_a_client_that_leaves_before_it_is_accepted_ends_the_submission(keyed, service, caplog):
    async def never_accept(request):
        service.open += 1
        try:
            yield await asyncio.Future()
        finally:
            service.open -= 1

    service.generate = never_accept
    with send(keyed, body_of("Hi", n=256)):
        eventually(lambda: service.open)
    eventually(lambda: "499 client_disconnected" in caplog.text)
    assert service.open == 0


def test_work_past_its_processor_time_is_refused(http, monkeypatch):
    monkeypatch.setattr(fair_pools, "CPU_SECONDS", 0)
    response = http.post(TEXT, json={"prompt": "Hi"})
    assert response.status_code == 400
    assert "0 seconds of processor time" in response.json()["error"]["message"]


def test_bodies_are_read_only_as_there_is_room(service, held, monkeypatch):
    monkeypatch.setattr(body_reader, "BUFFER_BYTES", 5 * MEDIUM)
    monkeypatch.setattr(body_reader, "MAX_WAITING", 1)
    body = body_of("hold", MEDIUM)
    head = head_of(len(body)).replace(b"host:", b"expect: 100-continue\r\nhost:")
    with serving(service, KeyAuth(Keyring(["ann", "bob"]))) as server, ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(send(server, body))
        eventually(lambda: len(held.begun) == 2)
        waiting = stack.enter_context(connect(server, head))
        assert answer(server, body_of("Hi", MEDIUM), "bob") == 200
        with connect(server, head) as refused:
            assert status_of(refused) == 429
        held.go.set()
        assert status_of(waiting) == 100
        waiting.sendall(body)
        assert status_of(waiting) == 200


def test_running_requests_keep_only_so_much_of_their_bodies(service, monkeypatch):
    monkeypatch.setattr(body_reader, "BUFFER_BYTES", 5 * MEDIUM)
    monkeypatch.setattr(body_reader, "available_memory", lambda: 0)
    go, most = threading.Event(), []
    service.script = lambda request: most.append(service.open) or [go]
    with serving(service, KeyAuth(Keyring(["ann", "bob"]))) as server, ExitStack() as stack:
        calls = [stack.enter_context(send(server, body_of("Hi", MEDIUM))) for _ in range(6)]
        eventually(lambda: service.open == 2)
        assert answer(server, body_of("Hi", MEDIUM, stream=True, max_tokens=0), "bob") == 200
        eventually(lambda: service.open == 2)
        go.set()
        assert list(map(status_of, calls)) == [200] * 6
    assert max(most) == 3


def test_a_body_without_a_length_rises_through_the_classes(http):
    pieces = [b'{"prompt": "a", "padding": "', *[b"x" * 10_000] * 200, b'"}']
    assert http.post("/tokenize", content=iter(pieces)).json()["count"] == 1


def test_a_body_that_trickles_is_dropped(server, monkeypatch):
    monkeypatch.setattr(body_reader, "STALL_SECONDS", 0.3)
    with connect(server, head_of(10_000)) as connection:
        connection.settimeout(0.02)
        for _ in range(3000):
            try:
                assert status_of(connection) == 408
                return
            except TimeoutError:
                connection.sendall(b" ")
    pytest.fail("it was never dropped")


def test_headers_are_bounded_in_size(server, http):
    with connect(server, b"GET /health HTTP/1.1\r\nx: " + b"x" * 2**16) as connection:
        head, _, body = all_of(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert "limit of 64K" in json.loads(body)["error"]["message"]
    for _ in range(3):
        assert http.get("/health", headers={"x": "x" * 60_000}).status_code == 200


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\n\r\nGET /hea"])
def test_headers_are_bounded_in_time(server, monkeypatch, sent):
    monkeypatch.setattr(protocol, "HEAD_SECONDS", 0.2)
    with connect(server, sent) as connection:
        assert all_of(connection).count(b"HTTP/1.1") == sent.count(b"\r\n\r\n")


def test_a_pipelined_request_is_left_for_a_new_connection(server, service):
    body = body_of("Hi")
    with connect(server, (head_of(len(body)) + body) * 3) as connection:
        received = all_of(connection)
    assert (received.count(b"200 OK"), len(service.requests)) == (1, 1)
    assert b"connection: close" in received


def test_pipelining_does_not_hide_that_a_client_has_left(server, service):
    service.script, body = [threading.Event()], body_of("Hi")
    with connect(server, (head_of(len(body)) + body) * 2):
        eventually(lambda: service.open)
    eventually(lambda: service.cancelled)


@pytest.mark.slow
def test_a_large_answer_is_written_no_faster_than_it_is_read(server, http, monkeypatch):
    def choice(adapter, delta):
        written.append(threading.current_thread())
        return usual(adapter, delta)

    written, usual = [], CompletionsAdapter.choice
    monkeypatch.setattr(CompletionsAdapter, "choice", choice)
    prompt = " international" * 2000
    fields = {"prompt": prompt, "echo": True, "logprobs": 5, "n": 100, "max_tokens": 1}
    with http.stream("POST", TEXT, json=fields) as response:
        assert len(written) < 100
        whole = json.loads(response.read())
    assert [each["text"] for each in whole["choices"]] == [prompt + "Hello"] * 100
    assert server.thread not in written


def test_a_client_that_does_not_read_cannot_gather_logprobs_without_end(http, service, monkeypatch):
    monkeypatch.setattr(choices, "MAX_LOGPROBS", 100)
    service.script = [" word" * 30]
    fields = {"prompt": "Hi", "logprobs": 4, "max_tokens": 30}
    response = http.post(TEXT, json=fields)
    assert response.status_code == 400
    assert "over 100 log-probabilities" in response.json()["error"]["message"]
    assert '"error"' not in http.post(TEXT, json=fields | {"stream": True}).text


def test_detokenising_is_bounded(http):
    response = http.post("/detokenize", json={"tokens": [1] * (2**18 + 1)})
    assert (response.status_code, "262144" in response.text) == (400, True)


def test_half_a_pair_is_repaired_anywhere_in_a_large_body(http):
    text = rb"\ud83d\ude38\\" * 5000 + rb"\ud83d"
    tokens = http.post("/tokenize", content=b'{"prompt": "%b"}' % text).json()["tokens"]
    served = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert served == "😸\\" * 5000 + "\ufffd"


@pytest.mark.parametrize("kind", APIS)
def test_a_refusal_in_mid_generation_is_no_server_error(server, service, http, caplog, kind):
    caplog.set_level(logging.INFO, "rorqual")
    service.script = ["Hello", ErasedError()]
    with kind(server.url) as api:
        body = api.json(user("Hi"))
    whole = http.post(kind.path, json=body)
    assert (whole.status_code, whole.json()["error"]["type"]) == (400, "invalid_request_error")
    stream = http.post(kind.path, json=body | {"stream": True}).text
    last = events_of(stream)[-1]
    error = last.get("response", last)["error"]
    assert "purged" in error["message"]
    assert error.get("type") == "invalid_request_error" or error["code"] == "invalid_prompt"
    eventually(lambda: caplog.text.count(" 400 invalid_request") == 2)
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_a_refusal_after_early_headers_says_why(server, service, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    go = threading.Event()
    service.script = [go, ErasedError()]
    with send(server, body_of("Hi")) as connection:
        assert status_of(connection) == 200
        go.set()
        rest = all_of(connection)
    assert b"purged" in rest
    assert not rest.endswith(b"0\r\n\r\n")


def test_a_bug_puts_no_request_text_in_the_log(http, service, caplog):
    service.script = lambda request: [KeyError(service.prompt_text())]
    assert http.post(TEXT, json={"prompt": "Bittern"}).status_code == 500
    assert "KeyError" in caplog.text
    assert "Bittern" not in caplog.text


@pytest.mark.parametrize(
    ("schema", "limit"),
    [({"enum": [0] * 2000}, "131072 JSON values"), ({"x" * 200_000: 0}, "16777216 characters")],
)
def test_loading_one_tool_again_and_again_is_bounded(http, schema, limit):
    tool = {"name": "f", "input_schema": schema, "defer_loading": True}
    loads = [{"type": "tool_reference", "tool_name": "f"}] * 100
    body = {"messages": [{"role": "user", "content": loads}], "tools": [tool]}
    response = http.post("/v1/messages", json=body)
    assert (response.status_code, limit in response.text) == (400, True)


@pytest.mark.slow
def test_json_of_too_many_values_is_refused_wherever_it_stands(http):
    wide = dict.fromkeys(map(str, range(2**17 + 1)), 0)
    call = {"function": {"name": "f", "arguments": json.dumps(wide)}}
    for fields in (
        {"chat_template_kwargs": wide},
        {"tools": [{"name": "f", "parameters": wide}]},
        {"guided_json": {"properties": wide}},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
    ):
        body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
        response = http.post("/v1/chat/completions", json=body)
        assert (response.status_code, "131072 JSON values" in response.text) == (400, True)
