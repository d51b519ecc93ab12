"""`serve --trace-log` and `bench --trace`, over the real engine's cache."""

import json
import logging
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from rorqual.core.errors import StartupError
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.tools.traces.recorder import TraceLog
from rorqual.tools.traces.timeline import Timeline
from tests.scripted import ScriptedEngine, ScriptedService, serving

pytestmark = pytest.mark.slow

TRACE = [(0, 200, 8, [1, 2, 3]), (0.2, 300, 4, [1, 2, 4, 5]), (0.4, 330, 6, [1, 2, 4, 5, 6])]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def engine():
    with closing(ScriptedEngine(" whale" * 100)) as it:
        yield it


def test_a_replay_hits_what_its_trace_shares_and_its_log_says_the_same(
    report, write_trace, engine, tmp_path
):
    with (
        closing(TraceLog(path := tmp_path / "log.jsonl")) as log,
        serving(engine, KeyAuth(Keyring(["test"])), observers=[log]) as server,
    ):
        line = f"bench {server.url} --trace {write_trace(TRACE)} --api-key test"
        result, again = report(line), report(line, "--shrink", 2)
    assert (result["input_tokens"], result["output_tokens"], result["failed"]) == (830, 18, 0)
    assert sorted(length for length, _ in result["waits"]) == [200, 300, 330]
    assert result["seconds"] > 0.4
    assert result["cached_tokens"] == pytest.approx(6 * 64, abs=2)  # Noise may agree by chance.
    assert again["cached_tokens"] == pytest.approx(6 * 32, abs=2)

    logged = [each for each in Timeline.read(path).arrivals if each.input_tokens > 1][:3]
    logged.sort(key=lambda each: each.input_tokens)  # On a busy machine, one may pass another.
    assert [each[1:3] for each in logged] == [each[1:3] for each in TRACE]
    names = {}
    blocks = [[names.setdefault(block, len(names)) for block in each.blocks] for each in logged]
    assert blocks == [[0, 1, 2], [0, 1, 3, 4], [0, 1, 3, 4, 5]]
    assert report(f"simulate {path} --requests 4")["cached_tokens"] == 6 * 64


def record(path, *calls):
    """Each call is a key and a body."""
    with (
        closing(TraceLog(path)) as log,
        serving(ScriptedService(*[7] * 70), KeyAuth(Keyring("ab")), observers=[log]) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        return [
            http.post("/v1/completions", json=body, headers={"x-api-key": key}).status_code
            for key, body in calls
        ]


def test_the_log_links_only_what_the_cache_would(tmp_path):
    first = {"prompt": [5] * 100, "max_tokens": 70}
    then = {"prompt": [5] * 100 + [7] * 70}
    salted, empty = first | {"cache_salt": "s"}, {"prompt": []}
    calls = [("a", first), ("a", then), ("b", first), ("a", salted), ("a", empty)]
    record(path := tmp_path / "log", *calls)
    record(path, ("a", first))
    one, two, *others = lines = list(map(json.loads, path.read_text().splitlines()))
    assert two["hash_ids"] == one["hash_ids"] + one["reply_ids"]
    assert len({line["hash_ids"][0] for line in [one, *others]}) == 4
    fields = {"timestamp", "input_length", "output_length", "hash_ids", "block_size", "reply_ids"}
    assert all(line.keys() == fields for line in lines)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_log_that_cannot_be_written_stops_no_request(tmp_path, caplog):
    assert record(Path("/dev/full"), *[("a", {"prompt": "Hi"})] * 2) == [200, 200]
    [complaint] = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert "No space left" in complaint.message
    with pytest.raises(StartupError, match=r"cannot write the trace log .* No such file"):
        TraceLog(tmp_path / "absent/log")


class Plain(BaseHTTPRequestHandler):
    """Another maker's server: it knows no `ignore_eos`, and reports no usage."""

    def do_GET(self):
        self.answer(200, '{"data": [{"id": "theirs"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "ignore_eos" in body or body["model"] != "theirs" or len(body["prompt"]) > 300:
            self.answer(400, '{"error": {"message": "no\\u001b[2J"}}')
        else:
            self.answer(200, 'data: {"choices": [{"text": "a"}]}\n\n' * 2 + "data: [DONE]\n\n")

    def answer(self, status, text):
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(text.encode())


@contextmanager
def plain_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Plain) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_trace_replays_against_another_makers_server(report, refusal, write_trace):
    with plain_server() as url:
        result = report(line := f"bench {url} --trace {write_trace(TRACE)} --speed 100")
        assert "answered 400" in refusal(line, "--served-model", "other")
    assert (result["requests"], result["output_tokens"], result["hit_rate"]) == (2, 4, None)
    assert result["failures"] == {f"{url} answered 400: no [2J": 1}


def test_a_replay_that_cannot_start(refusal, write_trace, engine):
    trace = write_trace(TRACE)
    with serving(engine, KeyAuth(Keyring(["test"]))) as server:
        assert "401: an API key is required" in refusal(f"bench {server.url} --trace {trace}")
        assert "go together" in refusal(f"bench {server.url}")
    assert "go together" in refusal(f"bench some/model --trace {trace}")
