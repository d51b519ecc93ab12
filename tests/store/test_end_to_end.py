"""The store and its custody, through real `rorqual` processes on loopback."""

import json
import re
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest

from rorqual import LLM
from rorqual.cli import main
from rorqual.store.keys import Kind, tenant_id
from rorqual.store.purging import purge
from tests.driving import random_tokens
from tests.store.serving import header_of
from tests.waiting import eventually

pytestmark = pytest.mark.slow

RORQUAL = [sys.executable, "-m", "rorqual"]
PROMPT = random_tokens(200)
STORED = 192  # Its whole blocks.
HOUR, DAY = 3600, 24 * 3600


@dataclass
class Server:
    process: subprocess.Popen
    http: httpx.Client

    def post(self, path, body, key=None):
        return self.http.post(path, json=body, headers={"x-api-key": key} if key else {})

    def ask(self, prompt=PROMPT, key=None, **fields):
        """The cached tokens, and the reply's log-probabilities at full precision."""
        body = {"prompt": prompt, "max_tokens": 4, "seed": 1, "logprobs": 2, "ignore_eos": True}
        reply = self.post("/v1/completions", body | fields, key).raise_for_status().json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]

    def metric(self, name, **labels):
        series = ",".join(f'{label}="{value}"' for label, value in sorted(labels.items()))
        text = self.http.get("/metrics").text
        return float(re.search(rf"^rorqual_store_{name}{{{series}}} (\S+)", text, re.MULTILINE)[1])


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "cache/store"  # The default: it needs no setting.


@pytest.fixture
def serve(tiny_dense, store, tmp_path):
    """Unless a test has killed the server, it ends by SIGTERM."""

    @contextmanager
    def start(*options):
        command = [*RORQUAL, "serve", tiny_dense, "--port", "0", "--threads", "1", *options]
        with (
            (log := tmp_path / "log").open("a") as stderr,
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=stderr, text=True, umask=0
            ) as process,
        ):
            try:
                ready = re.search(r" at (http://127.0.0.1:\d+) ", process.stdout.readline())
                assert ready, log.read_text()
                with httpx.Client(base_url=ready[1], trust_env=False, timeout=60) as http:
                    yield Server(process, http)
                if process.returncode is None:
                    process.terminate()
                    assert process.wait(60) == 0
            finally:
                process.kill()
        assert "Traceback" not in log.read_text()

    return start


def rorqual(*words):
    return json.loads(
        subprocess.check_output([*RORQUAL, *words, "--json"], stdin=subprocess.DEVNULL)
    )


def records(store, tenant=None):
    return list(store.glob(f"records/{tenant_id(tenant).hex() if tenant else '*'}/*/*"))


def test_sigterm_flushes_prompt_and_reply_and_metrics_name_the_tier(serve, store, tmp_path):
    with serve() as server:
        cached, cold = server.ask(max_tokens=60)
    assert cached == 0
    assert sum(len(header_of(path).keys) for path in records(store)) == (200 + 60) // 32
    size = sum(path.stat().st_size for path in records(store))

    with serve() as server:
        assert server.ask(max_tokens=60) == (STORED, cold)
        assert server.ask(max_tokens=60) == (199, cold)
        assert server.metric("hit_tokens_total", tier="directory") == STORED
        assert server.metric("hit_tokens_total", tier="memory") == 199
        assert server.metric("read_bytes_total", tier="directory") == size
        assert server.metric("read_seconds_total", tier="directory") > 0
        assert server.metric("written_bytes_total", tier="directory") == 0
        assert server.metric("stored_bytes", tier="directory") == size

    private = [path for name in ("store", "index") for path in store.parent.glob(f"{name}/**/*")]
    for path in (store, *private):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path

    [path] = records(store)
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    with serve() as server:
        assert server.ask(max_tokens=60) == (0, cold)
        assert server.metric("faults_total", tier="directory", kind="damaged") == 1
    assert "fails the checksum" in (tmp_path / "log").read_text()


def test_a_record_survives_kill_9_two_seconds_after_the_reply(serve):
    with serve() as server:
        _, cold = server.ask()
        time.sleep(2)
        server.process.kill()
        server.process.wait()
    with serve() as server:
        assert server.ask() == (STORED, cold)


def test_two_servers_share_a_bucket_but_no_index(serve, bucket, tmp_path, monkeypatch):
    with serve("--store", bucket) as first:
        monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "elsewhere"))
        with serve("--store", tmp_path / "near", "--store", bucket) as second:
            _, cold = first.ask()
            eventually(lambda: first.metric("written_bytes_total", tier="s3"))
            assert second.ask() == (STORED, cold)
            assert second.metric("hit_tokens_total", tier="s3") == STORED
    assert records(tmp_path / "near")


def test_tenants_and_salts_share_nothing_before_or_after_a_restart(serve):
    options = ["--api-key", "ann", "--api-key", "bob", "--api-key", "eve"]
    with serve(*options) as server:
        _, cold = server.ask(key="ann")
        assert server.ask(key="bob", user="ann", tenant="ann") == (0, cold)
        assert server.ask(key="ann", cache_salt="one") == (0, cold)
    with serve(*options) as server:
        assert server.ask(key="eve") == server.ask(key="ann", cache_salt="two") == (0, cold)
        assert server.ask(key="bob", cache_salt="one") == (0, cold)
        assert server.ask(key="ann") == server.ask(key="ann", cache_salt="one") == (STORED, cold)


def test_keys_are_added_revoked_and_purged_beside_a_running_server(serve, store, tmp_path):
    file = ["--keys", tmp_path / "keys.json"]
    ann = rorqual("keys", "add", "ann", *file)["key"]
    with serve(*file) as server:
        paths = ["/", "/metrics", "/v1/models", "/health/", "/tokenize", "/v1/messages", "/absent"]
        for method in ("GET", "POST"):
            assert {server.http.request(method, path).status_code for path in paths} == {401}
        assert server.http.get("/health").status_code == 200

        bob = rorqual("keys", "add", "bob", "--retention", "2h", *file)["key"]
        _, cold = server.ask(key=ann)
        server.ask(key=bob, prompt_cache_retention="24h")
        eventually(lambda: len(records(store)) == 2)
        assert [header_of(path).retention for path in records(store, "bob")] == [2 * HOUR]

        rorqual("keys", "revoke", "bob", *file)
        assert server.post("/v1/completions", {"prompt": PROMPT}, bob).status_code == 401
        assert rorqual("cache", "purge", "--tenant", "bob")["stores"][0]["records"] == 1
        assert records(store) == records(store, "ann") != []

        rorqual("cache", "purge")
        assert not records(store)
        assert server.ask(key=ann) == (0, cold)
    assert rorqual("cache", "verify")["stores"][0]["records"] == 1
    assert ann not in (tmp_path / "log").read_text()


def test_requests_may_shorten_retention_but_not_lengthen_it(serve, store):
    def kept_for(blocks):
        headers = map(header_of, records(store))
        return [header.retention for header in headers if len(header.keys) == blocks]

    with serve("--retention", "2d") as server:
        for blocks, asked in ((6, None), (7, "24h"), (8, "30d"), (9, "in_memory")):
            server.ask(random_tokens(32 * blocks, blocks), prompt_cache_retention=asked)
        marked = {"type": "ephemeral", "ttl": "1h"}
        content = [{"type": "text", "text": "x" * 310, "cache_control": marked}]
        body = {"model": "any", "max_tokens": 1, "messages": [{"role": "user", "content": content}]}
        server.post("/v1/messages", body).raise_for_status()
    assert list(map(kept_for, range(6, 11))) == [[2 * DAY], [DAY], [2 * DAY], [], [2 * DAY]]


def test_a_store_key_hides_records_from_all_who_lack_it(serve, store, tmp_path):
    (key := tmp_path / "key").write_text("a" * 32 + "\n")
    with serve("--store-key", key) as server:
        _, cold = server.ask()
    [sealed] = records(store)
    with serve() as server:
        assert server.ask() == (0, cold)
    [plain] = set(records(store)) - {sealed}
    assert plain.read_bytes()[-5000:-4900] not in sealed.read_bytes()
    with serve("--store-key", key) as server:
        plain.unlink()
        assert server.ask() == (STORED, cold)


def test_without_keys_no_web_page_gets_in_and_no_text_is_logged(serve, tmp_path):
    body = {"prompt": "a private matter", "max_tokens": 1}
    with serve("--allow-host", "proxy.example") as server:
        for headers, status in (
            ({"host": "other.example"}, 403),
            ({"origin": "https://other.example"}, 403),
            ({"host": "proxy.example", "origin": "https://proxy.example"}, 200),
        ):
            reply = server.http.post("/v1/completions", json=body, headers=headers)
            assert reply.status_code == status
            assert "access-control-allow-origin" not in reply.headers
        assert server.post("/v1/completions", body | {"n": -1}).status_code == 400
    assert "private" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("consent", [[], ["--allow-anonymous"], ["--api-key", "ann"]], ids=str)
def test_listening_beyond_loopback_needs_keys_or_consent(consent, monkeypatch, capsys):
    def never_bind(*args, **options):
        raise OSError("it would have listened")

    monkeypatch.setattr("socket.create_server", never_bind)
    with pytest.raises(SystemExit):
        main(["serve", "model", "--host", "0.0.0.0", *consent])
    expected = "it would have listened" if consent else "--api-key or --keys; or --allow-anonymous"
    assert expected in capsys.readouterr().err


def respond(server, key=None, **fields):
    body = {"input": "a private matter " * 9, "max_output_tokens": 2, "seed": 1}
    return server.post("/v1/responses", body | fields, key)


def test_a_purge_leaves_nothing_of_a_tenant_in_a_running_server(serve, store, tmp_path):
    file = ["--keys", tmp_path / "keys.json"]
    keys = {name: rorqual("keys", "add", name, *file)["key"] for name in ("ann", "bob")}
    with serve(*file) as server:
        ids = {name: respond(server, key).json()["id"] for name, key in keys.items()}
        [(_, cold), _] = [server.ask(key=key) for key in keys.values()]
        assert rorqual("cache", "purge", "--tenant", "ann")["stores"][0]["confirmed"] == 1
        for name, status in (("ann", 400), ("bob", 200)):
            assert respond(server, keys[name], previous_response_id=ids[name]).status_code == status
        assert not records(store, "ann")
        assert [server.ask(key=key) for key in keys.values()] == [(0, cold), (199, cold)]
    with serve(*file) as server:
        assert server.ask(key=keys["ann"]) == (STORED, cold)


def test_a_paused_server_is_named_and_a_killed_one_is_passed_over(
    serve, store, capsys, monkeypatch
):
    with serve() as server:
        stored, (_, cold) = respond(server).json()["id"], server.ask()
        server.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(purge, "SILENCE_SECONDS", purge.LEASE_SECONDS)
        with pytest.raises(SystemExit):
            main(["cache", "purge", "--tenant", "default"])
        assert f"not confirmed by process {server.process.pid} on " in capsys.readouterr().err
        server.process.send_signal(signal.SIGCONT)
        assert respond(server, previous_response_id=stored).is_error
        eventually(lambda: respond(server, previous_response_id=stored).status_code == 400)
        assert not records(store)
        assert server.ask() == (0, cold)
        server.process.kill()
        server.process.wait()
    main(["cache", "purge", "--tenant", "default"])
    assert not records(store)


def test_a_purge_reaches_an_llm_and_the_ranks_of_its_group(tiny_moe, store):
    with LLM(tiny_moe, threads=1, memory="16M", expert_parallel=2) as llm:
        assert [llm.generate(PROMPT, max_tokens=1).cached_tokens for _ in range(2)] == [0, 199]
        assert rorqual("cache", "purge")["stores"][0]["confirmed"] == 3
        assert not records(store)
        assert llm.generate(PROMPT, max_tokens=1).cached_tokens == 0


def test_only_the_cache_of_a_stored_response_is_shortened(serve, store):
    with serve() as server:
        shortened = {"store": True, "prompt_cache_retention": "in_memory"}
        stored = respond(server, **shortened).json()["id"]
    kept = {(header.kind, header.retention) for header in map(header_of, records(store))}
    assert kept == {(Kind.NOTE, 3 * DAY)}
    with serve() as server:
        at_least = {"prompt_cache_options": {"ttl": "30m"}}
        assert respond(server, previous_response_id=stored, **at_least).is_success
    assert {header_of(path).retention for path in records(store)} == {3 * DAY}
