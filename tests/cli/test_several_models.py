"""Several tiny models behind a real `rorqual serve` or `rorqual fleet` process."""

import random
import re
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from rorqual import LLM
from rorqual.cli import main
from tests.waiting import eventually

pytestmark = pytest.mark.slow

SETTINGS = {"max_tokens": 9, "temperature": 0, "logprobs": 0, "ignore_eos": True}
ROOM_FOR_ONE = ("--memory-budget", "50M", "--memory", "2M")
# The command, which on a signal prints how many engines and blocks of Python's memory it holds.
COMMAND = """
import gc, signal, sys
from rorqual.cli import main
def census(*_):
    gc.collect()
    engines = sum(type(each).__name__ == "Engine" for each in gc.get_objects())
    print(engines, sys.getallocatedblocks(), flush=True)
signal.signal(signal.SIGUSR1, census)
main()
"""


@contextmanager
def server(log, *words):
    command = [sys.executable, "-c", COMMAND, *map(str, words), "--port", "0", "--threads", "2"]
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
    ):
        try:
            ready = re.fullmatch(r"Serving \S+ at (\S+) with .+\n", process.stdout.readline())
            assert ready, log.read_text()
            with httpx.Client(base_url=ready[1], trust_env=False, timeout=60) as http:
                yield process, http
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert "Traceback" not in log.read_text()


def complete(http, model, prompt, tokens=9, timeout=60):
    body = {"model": model, "prompt": prompt, **SETTINGS, "max_tokens": tokens}
    return http.post("/v1/completions", json=body, timeout=timeout)


def metric(http, name):
    return sum(
        map(float, re.findall(rf"^rorqual_{name}\S* (\S+)", http.get("/metrics").text, re.M))
    )


def threads_of(process):
    names = []
    for file in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with suppress(OSError):
            names.append(file.read_text().strip())
    return names


@pytest.fixture(scope="module")
def turn(tiny_dense, tiny_moe):
    def take(http, name, history, reference=None):
        """Checks a turn against the model served alone and cold. Gives the old tokens computed."""
        old = len(history)
        history += random.Random(old).choices(range(3, 250), k=45)
        answer = complete(http, name, history).json()
        cold = llms[reference or name].generate(history, cache_salt=uuid.uuid4().hex, **SETTINGS)
        assert answer["choices"][0]["logprobs"]["token_logprobs"] == cold.logprobs
        history += cold.token_ids
        return old - answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    options = {"store": "none", "memory": "16M", "threads": 1}
    with LLM(tiny_dense, **options) as a, LLM(tiny_moe, **options) as b:
        llms = {"a": a, "b": b}
        yield take


def test_conversations_that_alternate_keep_their_cache_and_their_bits(
    tmp_path, tiny_dense, tiny_moe, turn
):
    store, histories = ("--store", tmp_path / "store"), {"a": [], "b": []}
    models = f"a={tiny_dense}", f"b={tiny_moe}"
    with server(tmp_path / "log", "serve", *models, *ROOM_FOR_ONE, *store) as (_, http):
        for name in "ababab":
            assert turn(http, name, histories[name]) <= 32
        assert (metric(http, "model_loads_total"), metric(http, "model_loaded")) == (6, 1)
        assert metric(http, 'store_hit_tokens_total{tier="directory"}') == 2 * (32 + 96)

        main(["cache", "purge", "--yes", *map(str, store)])
        for name in "ba":  # The one in memory, and the other.
            old = len(histories[name])
            assert turn(http, name, histories[name]) == old


def test_models_share_threads_and_memory_and_a_broken_one_fails_alone(
    tmp_path, tiny_dense, tiny_moe, turn
):
    broken = shutil.copytree(tiny_dense, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    models = f"a={tiny_dense}", f"b={tiny_moe}", f"c={broken}", f"d={tmp_path}/absent"
    options = "--memory", "64M", "--max-context", "1000000"  # More than any of them has.
    with server(tmp_path / "log", "serve", *models, *options) as (process, http):
        assert "d cannot be opened" in (tmp_path / "log").read_text()
        for name in "cd":
            assert complete(http, name, [5]).json()["error"]["code"] == "model_load_failed"
        histories = [[5] * count for count in range(8)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda *each: turn(http, *each), "abababab", histories))
        assert metric(http, "model_loaded") == 2
        assert metric(http, "kv_capacity_bytes") <= 32 << 20
        assert threads_of(process).count("rorqual-kernels") == 2


def test_a_checkpoint_that_changes_while_unloaded_is_read_again(
    tmp_path, tiny_dense, tiny_moe, turn
):
    folder = shutil.copytree(tiny_dense, tmp_path / "model")
    models = f"a={folder}", f"b={tiny_moe}"
    with server(tmp_path / "log", "serve", *models, *ROOM_FOR_ONE) as (_, http):
        turn(http, "a", [])
        turn(http, "b", [])
        shutil.copytree(tiny_moe, folder, dirs_exist_ok=True)
        turn(http, "a", [], reference="b")


def test_loads_unloads_and_cancellations_leak_nothing(tmp_path, tiny_dense, tiny_moe):
    def blocks_with_one_engine():
        """One census may count garbage: Python skips a collection while another is under way."""
        process.send_signal(signal.SIGUSR1)
        engines, blocks = map(int, process.stdout.readline().split())
        return engines == 1 and blocks

    def held_after(rounds):
        for _ in range(rounds):
            for name in "ab":
                prompt = rng.choices(range(3, 250), k=200)
                with suppress(httpx.ReadTimeout):  # As it waits, loads, or runs.
                    complete(http, name, prompt, 300, timeout=rng.uniform(0.001, 0.04))
                assert complete(http, name, prompt).status_code == 200
        eventually(lambda: not metric(http, "requests_(?:running|waiting)"))
        own = Path(f"/proc/{process.pid}")
        size = int(re.search(r"RssAnon:\s*(\d+)", (own / "status").read_text())[1]) << 10
        blocks = eventually(blocks_with_one_engine)
        assert (own / "maps").read_text().count("/weights/") == 1
        return size, blocks, len(threads_of(process))

    rng, models = random.Random(0), (f"a={tiny_dense}", f"b={tiny_moe}")
    store = "--store", tmp_path / "store", "--store-size", "6M"  # A larger one gets buffers, once.
    with server(tmp_path / "log", "serve", *models, *ROOM_FOR_ONE, *store) as (process, http):
        before, after = held_after(20), held_after(15)  # The pools of threads grow at first.
        assert metric(http, "model_loads_total") == 70
        assert metric(http, 'requests_total{[^}]*"499"') > 10
    assert after[0] - before[0] < 4 << 20
    assert after[1] - before[1] < 1500
    assert after[2] - before[2] <= 4


def test_a_fleet_has_workers_for_each_model(tmp_path, tiny_dense, tiny_moe, turn):
    (config := tmp_path / "r.toml").write_text(
        f'[models.a]\nmodel = "{tiny_dense}"\nall = 1\n'
        f'[models.b]\nmodel = "{tiny_moe}"\nprefill = 1\ndecode = 1\n'
        f'[models.c]\nmodel = "{tiny_dense}"\nall = 1\nencode = 1\n'
    )
    with server(tmp_path / "log", "fleet", "--config", config, "--memory", "16M") as (_, http):
        for name in "ab":
            turn(http, name, [7] * 99)
        assert "encode workers are for images" in complete(http, "c", [5]).text
        workers = http.get("/fleet").json()["workers"]
        assert [(w["model"], w["role"]) for w in workers] == [
            ("a", "all"),
            ("b", "decode"),
            ("b", "prefill"),
        ]
        assert metric(http, 'moves_total{cause="handoff",model="b"}') == 1
        assert http.get("/health").status_code == 200
    assert not any(Path(f"/proc/{worker['pid']}").exists() for worker in workers)
