"""Groups behind the real commands, over HTTP."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from rorqual import LLM
from tests.checkpoints import write_tiny
from tests.driving import random_tokens
from tests.waiting import eventually

pytestmark = pytest.mark.slow

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TOKENS = 500


class Server:
    def __init__(self, process):
        self.process = psutil.Process(process.pid)
        self.ready = process.stdout.readline()
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.ready)[0]

    def open(self, path, **body):
        data = json.dumps(body).encode() if body else None
        return DIRECT.open(
            urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        )

    def metric(self, name):
        text = self.open("/metrics").read().decode()
        return float(re.search(rf"^rorqual_{re.escape(name)} (\S+)", text, re.MULTILINE)[1])

    def workers(self):
        return {each["role"]: each for each in json.load(self.open("/fleet"))["workers"]}

    def logprobs(self, seed, salt="", after_the_first=lambda: None):
        fields = {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": 0, "stream": True}
        prompt, found = random_tokens(300, seed), []
        with self.open("/v1/completions", prompt=prompt, seed=seed, cache_salt=salt, **fields) as r:
            for line in (line for line in r if line.startswith(b"data: {")):
                few = len(found) < 3
                found += json.loads(line[6:])["choices"][0]["logprobs"]["token_logprobs"]
                if few and len(found) >= 3:
                    after_the_first()
        return found

    def together(self, salt, strike=lambda: None):
        with ThreadPoolExecutor(3) as threads:
            others = [threads.submit(self.logprobs, seed, salt) for seed in (1, 2, 3)]
            return [self.logprobs(0, salt, strike), *(each.result() for each in others)]


@contextmanager
def running(command, model, *options):
    words = [sys.executable, "-m", "rorqual", command, model, "--port", "0", "--memory", "64M"]
    words += ["--store", "none", *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield (server := Server(process))
            family = server.process.children(recursive=True)
        finally:
            process.terminate()
    eventually(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def cold(tiny_moe):
    with running("serve", tiny_moe, "--draft", "off") as server:
        replies = [server.logprobs(seed) for seed in range(4)]
    assert all(len(reply) == TOKENS for reply in replies)
    return replies


def test_serve_outlives_one_rank_and_says_when_none_is_left(tiny_moe, cold):
    options = ["--expert-parallel", "2", "--redundant-experts", "2", "--rebalance-steps", "50"]
    with running("serve", tiny_moe, *options) as server:
        assert "with 2 ranks, each with" in server.ready
        assert server.together("whole") == cold
        assert server.metric("expert_ranks") == 2
        assert 1 <= server.metric("expert_imbalance") < 2
        eventually(lambda: server.metric("expert_rebalances_total") > 0)
        assert server.metric("expert_held_bytes") < server.metric("expert_total_bytes")

        assert server.together("struck", server.process.children()[1].kill) == cold
        eventually(lambda: server.metric("expert_ranks") == 1)
        assert server.metric("expert_restarts_total") == 1
        assert server.open("/health").status == 200

        server.process.children()[0].kill()
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.open("/v1/completions", prompt=[1, 2, 3])
        assert (refusal.value.status, refusal.value.headers["Retry-After"]) == (503, "30")
        assert "the group of ranks is down: no rank is left" in refusal.value.read().decode()
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server.open("/health")


def test_a_signal_to_every_process_lets_a_reply_finish(tiny_moe, cold):
    with running("serve", tiny_moe, "--expert-parallel", "2") as server:
        family = [server.process, *server.process.children()]
        assert server.logprobs(0, "", lambda: [each.terminate() for each in family]) == cold[0]
        eventually(lambda: not any(map(is_alive, family)))


def test_ranks_end_with_a_server_that_is_killed(tiny_moe):
    with running("serve", tiny_moe, "--expert-parallel", "2") as server:
        ranks = server.process.children()
        assert len(ranks) == 2
        server.process.kill()
        eventually(lambda: not any(map(is_alive, ranks)))


def test_from_python(tmp_path):
    model, replies = write_tiny(tmp_path, "qwen3_moe"), []
    for width in (1, 2):
        with LLM(model, expert_parallel=width, memory="64M", store="none") as llm:
            replies.append(llm.generate("A whale", seed=1, max_tokens=20).text)
            assert len(psutil.Process().children()) >= 2 * (width - 1)
    assert replies[0] == replies[1] != ""


def test_a_group_is_one_worker_of_a_fleet(tiny_moe, cold):
    options = ["--prefill", "1", "--decode", "1", "--expert-parallel", "2"]
    with running("fleet", tiny_moe, *options, "--decode-expert-parallel", "3") as server:

        def widths():
            return {role: len(each["rank_pids"]) for role, each in server.workers().items()}

        assert widths() == {"prefill": 2, "decode": 3}
        assert server.together("whole") == cold
        assert server.metric('moves_total{cause="handoff"}') == 4
        # Each prompt's KV went from the rank that computed it to the one that carried it on.
        eventually(lambda: server.workers()["decode"]["received_tokens"] == 4 * 300)
        eventually(lambda: server.workers()["prefill"]["computed_tokens"] == 4 * 300)

        victim = psutil.Process(server.workers()["decode"]["rank_pids"][1])
        assert server.together("struck", victim.kill) == cold
        assert server.metric('moves_total{cause="failover"}') > 0
        eventually(lambda: widths() == {"prefill": 2, "decode": 2}, 120)
        assert server.metric("expert_restarts_total") == 1
        assert server.together("smaller") == cold

        ranks = [psutil.Process(pid) for pid in server.workers()["decode"]["rank_pids"]]
        os.kill(server.workers()["decode"]["pid"], signal.SIGTERM)  # It retires, and is replaced.
        eventually(lambda: not any(map(is_alive, ranks)))
        eventually(lambda: widths() == {"prefill": 2, "decode": 3}, 120)
        assert server.together("anew") == cold


def test_a_fleet_refuses_to_spread_a_dense_model(tiny_dense):
    words = [sys.executable, "-m", "rorqual", "fleet", tiny_dense, "--port", "0", "--all", "1"]
    words += ["--store", "none", "--expert-parallel", "2"]
    ended = subprocess.run(words, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "rorqual: expert-parallel is 2, but this model is dense" in ended.stderr
