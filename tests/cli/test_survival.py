"""Real servers go on when their log is not read, and end when they must."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.distributed.processes import Served, living, rorqual, started
from tests.faulty import Faults
from tests.waiting import eventually

pytestmark = pytest.mark.slow

TEXT = "/v1/completions"
SMALL = ["--threads", 1, "--memory", "64M", "--store", "none"]
ASK = {"prompt": [3, 4, 5], "max_tokens": 4, "seed": 1, "logprobs": 0}


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@contextmanager
def full_pipe():
    """Gives the end to write to."""
    unread, end = os.pipe()
    os.set_blocking(end, False)
    with suppress(BlockingIOError):
        for _ in range(2**20):
            os.write(end, b"x" * 4096)
    os.set_blocking(end, True)
    with os.fdopen(unread), os.fdopen(end, "w"):
        yield end


def test_a_log_that_nobody_reads_loses_lines_and_no_request(tiny_dense, tmp_path):
    command = [sys.executable, "-m", "rorqual", "serve", tiny_dense, *SMALL, "--port", 0]
    pipes = {"stdout": subprocess.PIPE, "text": True}
    with full_pipe() as end, started(command, tmp_path / "log", stderr=end, **pipes) as process:
        server = Served(process, tmp_path / "log")
        with server.http, process.stdout:
            for _ in range(700):  # Each line quotes its path, in 1,800 bytes.
                assert server.http.get("/" + "鯨" * 200, timeout=30).status_code == 404
            assert server.post(TEXT, ASK)["choices"]
            assert 0 < server.metric("rorqual_log_dropped_lines_total") < 700
            process.terminate()
            assert process.wait(60) == 0


def test_a_child_process_does_not_wait_for_the_log_either():
    program = """if True:
        import subprocess, sys
        from rorqual.util import logs
        with logs.relay() as log:
            chatter = "print(('x' * 99 + chr(10)) * 30_000)"
            subprocess.run([sys.executable, "-c", chatter], stdout=log)
        print(logs.dropped_lines())
    """
    with full_pipe() as end:
        dropped = subprocess.check_output([sys.executable, "-c", program], stderr=end, timeout=60)
    assert 15_000 < int(dropped) < 20_000


def test_a_second_signal_stops_a_server_whose_thread_is_stuck(tiny_dense, tmp_path, faults):
    env = faults.env | {"TEST_EXIT_SECONDS": "1"}
    with (
        rorqual(tmp_path / "log", "serve", tiny_dense, *SMALL, env=env) as server,
        ThreadPoolExecutor(1) as threads,
    ):
        call = threads.submit(server.http.post, TEXT, json={"prompt": "stuck"}, timeout=60)
        eventually(faults.is_stuck)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "signal again" in server.log.read_text())
        server.process.send_signal(signal.SIGTERM)
        assert isinstance(call.exception(), httpx.TransportError)
        assert server.process.wait(60) == 1


def test_a_server_whose_back_end_is_lost_says_so_and_ends(tiny_dense, tmp_path, faults):
    def is_unhealthy():
        with suppress(httpx.TransportError):
            return server.http.get("/health").status_code == 503
        return True

    with rorqual(tmp_path / "log", "serve", tiny_dense, *SMALL, env=faults.env) as server:
        assert not is_unhealthy()
        faults.lose(server.process.pid)
        assert server.http.post(TEXT, json=ASK).status_code == 500
        assert is_unhealthy()
        assert server.process.wait(60) == 1
    assert "rorqual: the back end has failed: an illegal memory" in server.log.read_text()


def test_a_rank_whose_back_end_is_lost_ends_and_the_others_serve(tiny_moe, tmp_path, faults):
    options = [tiny_moe, *SMALL[2:], "--expert-parallel", 2]
    with rorqual(tmp_path / "log", "serve", *options, env=faults.env) as server:
        expected = server.post(TEXT, ASK)["choices"]
        ranks = [
            each
            for each in server.process.children()
            if "rorqual.distributed.launch" in each.cmdline()
        ]
        faults.lose(ranks[0].pid)
        server.http.post(TEXT, json=ASK)
        eventually(lambda: server.metric("rorqual_expert_ranks") == 1)
        assert server.post(TEXT, ASK)["choices"] == expected
        assert "rank 0: a step failed" in server.log.read_text()


def test_a_worker_whose_back_end_is_lost_is_replaced(tiny_dense, tmp_path, faults):
    with rorqual(
        tmp_path / "log", "fleet", tiny_dense, *SMALL, "--all", 1, env=faults.env
    ) as fleet:
        expected = fleet.post(TEXT, ASK)["choices"]
        [worker] = fleet.workers()
        lost = psutil.Process(worker["pid"])
        faults.lose(lost.pid)
        assert fleet.post(TEXT, ASK)["choices"] == expected
        assert not living([lost])
        eventually(lambda: "this worker ends: the back end has failed" in fleet.log.read_text())
