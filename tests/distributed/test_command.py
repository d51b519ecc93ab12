"""`rorqual fleet` on one machine, from its start to its end."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from valkey import Valkey

from rorqual.cli import main
from tests.checkpoints import write_tiny
from tests.distributed.processes import events_in, living, rorqual, valkey
from tests.waiting import eventually

SMALL = ["--threads", 1, "--memory", "64M"]
ASK = {"prompt": list(range(3, 200)), "max_tokens": 9, "seed": 1, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context takes seconds to fill."""
    return write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=16384)


@contextmanager
def streaming(server, max_tokens):
    """Gives a function that reads the rest of the reply."""
    body = ASK | {"max_tokens": max_tokens, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        pieces = stream.iter_bytes()
        first = next(pieces)
        yield lambda: [
            value
            for event in events_in(b"".join((first, *pieces)))
            for value in event["choices"][0]["logprobs"]["token_logprobs"]
        ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ([], "needs workers"),
        (["--prefill", 2], "needs workers"),
        (["--all", -1], "all must be 0 or more"),
        (["--decode", 3, "--max-decode", 2], "max-decode is 2"),
        (["--all", 1, "--replay", "both"], "refuses replay both"),
        (["--all", 1, "--encode", 1], "reads only text"),
        (["--all", 1, "--index", "redis.example"], "index must be a URL"),
        (["--all", 1, "--ray-address", "ray://head:10001"], "HOST:PORT or auto"),
        (["--all", 1, "--keep-workers"], "needs --ray-address"),
        (["--all", 1, "--fleet-name", "a b"], "fleet-name takes"),
        (["--all", 1, "--fleet-secret", "/no/such"], "cannot read the fleet secret"),
        (["--all", 1, "--drain", "soon"], "drain must be a time"),
    ],
)
def test_bad_options_are_refused_in_one_line(model, capsys, options, complaint):
    with pytest.raises(SystemExit):
        main(["fleet", str(model), "--port", "0", *map(str, options)])
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line


@pytest.mark.slow
def test_a_worker_that_cannot_load_says_why(model):
    command = [sys.executable, "-m", "rorqual", "fleet", model, "--all", "1", "--port", "0"]
    ended = subprocess.run([*command, "--max-context", "99999"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr == "rorqual: max_context is 99999, but the model has 16384\n"


@pytest.mark.slow
def test_ctrl_c_finishes_streams_saves_the_store_and_leaves_no_process(model, tmp_path):
    options = [model, *SMALL, "--store", tmp_path / "store"]
    with rorqual(tmp_path / "log", "fleet", *options, "--prefill", 1, "--decode", 2) as fleet:
        family = fleet.process.children(recursive=True)
        assert len(family) == 3
        assert not [connection for each in family for connection in each.net_connections("inet")]
        with streaming(fleet, 4000) as finish:
            idle = eventually(lambda: [w for w in fleet.workers("decode") if not w["running"]])
            psutil.Process(idle[-1]["pid"]).suspend()
            fleet.interrupt()
            assert len(finish()) == 4000
        assert fleet.process.wait(120) == 0
        assert not living(family)
    assert "Traceback" not in fleet.log.read_text()
    assert list((tmp_path / "store").glob("records/*/*/*"))


@pytest.mark.slow
def test_a_local_fleet_needs_no_extra_and_outlives_a_worker_but_not_its_gateway(model, tmp_path):
    for extra in ("ray", "zmq", "valkey", "psutil"):
        (tmp_path / f"{extra}.py").write_text("raise ImportError")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))}
    with rorqual(tmp_path / "log", "fleet", model, *SMALL, "--all", 1, env=env) as fleet:
        expected = fleet.post("/v1/completions", ASK)["choices"]
        [before] = fleet.process.children()
        before.kill()
        eventually(lambda: fleet.http.get("/health").status_code == 503)
        eventually(lambda: [w for w in fleet.workers() if w["pid"] != before.pid], 120)
        assert fleet.http.get("/health").status_code == 200
        assert fleet.post("/v1/completions", ASK)["choices"] == expected

        [worker] = fleet.process.children()
        sockets = Path(worker.cmdline()[-1])
        assert sockets.stat().st_mode & 0o077 == 0
        worker.suspend()
        fleet.process.kill()
        eventually(lambda: not living([worker]))
        assert not sockets.exists()


@pytest.mark.slow
def test_a_purge_reaches_the_gateway_the_workers_and_the_index(model, tmp_path):
    def cached():
        return fleet.post("/v1/completions", ASK)["usage"]["prompt_tokens_details"]["cached_tokens"]

    store = ["--store", str(tmp_path / "store")]
    options = [model, *SMALL, *store, "--prefill", 1, "--decode", 1]
    with (
        valkey(tmp_path) as url,
        Valkey.from_url(url) as index,
        rorqual(tmp_path / "log", "fleet", *options, "--index", url) as fleet,
    ):
        stored = fleet.post("/v1/responses", {"input": "private", "max_output_tokens": 2})["id"]
        assert (cached(), cached()) == (0, 196)
        assert index.keys("*:prefix:*")
        main(["cache", "purge", "--tenant", "default", *store])
        assert not index.keys("*:prefix:*")
        follow_up = {"input": "more", "previous_response_id": stored}
        assert fleet.http.post("/v1/responses", json=follow_up).status_code == 400
        eventually(lambda: fleet.metric("rorqual_store_stored_bytes", tier="memory") == 0)
        assert not list((tmp_path / "store").glob("records/*/*/*"))
        assert cached() == 0
    assert "Traceback" not in fleet.log.read_text()
