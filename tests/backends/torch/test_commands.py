"""`rorqual serve --backend torch` on a real model, and `rorqual bench --verify`."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from rorqual import LLM
from rorqual.backends.torch import kernels as triton_kernels
from rorqual.backends.torch import plain, probing
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kernels import tiling
from rorqual.cli import main
from rorqual.tools.bench.verify import kernels, models, tuning, verdict
from rorqual.tools.bench.verify.jobs import Finding, Job, TimeLimits, run_apart
from tests.checkpoints import SMOLLM2_135M, write_tiny
from tests.cli.test_serve import chat, serve

pytestmark = pytest.mark.slow

ASKED = [{"role": "user", "content": "Name three whales, and say where each of them lives. " * 5}]
TINY = ["--memory", "16M", "--threads", "1"]


def test_it_serves_agrees_with_the_cpu_and_hits_its_store_after_a_restart(tmp_path):
    options = ["--backend", "torch", "--weights", "stored", "--store", str(tmp_path / "store")]
    answers = []
    for _ in range(2):
        with serve(tmp_path / "log", SMOLLM2_135M, *options) as (process, client):
            answers.append(chat(client, ASKED, seed=1, logprobs=True))
            process.send_signal(signal.SIGTERM)
            process.wait(60)
    with LLM(SMOLLM2_135M, weights="stored", store="none", memory="64M") as llm:
        expected = llm.chat(ASKED, seed=1, logprobs=0, max_tokens=16)
    for [choice] in (answer.choices for answer in answers):
        assert choice.message.content == expected.text
        logprobs = [each.logprob for each in choice.logprobs.content]
        assert logprobs == pytest.approx(expected.logprobs, abs=1e-2)
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]
    assert cached == [0, answers[0].usage.prompt_tokens // 32 * 32]
    assert cached[1] >= 64


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """A machine with nothing downloaded, packed or compiled."""
    for name in ("HF_HOME", "HF_HUB_CACHE", "RORQUAL_CACHE", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def few_checks(monkeypatch):
    """The other kernels and models have their own tests under the interpreter."""
    names = ("RMS norm", "softmax routing")
    monkeypatch.setattr(kernels, "RAGGED", {name: kernels.RAGGED[name] for name in names})
    monkeypatch.setattr(models, "MODELS", {"Qwen3-8B": models.MODELS["Qwen3-8B"]})


@pytest.mark.usefixtures("offline")
def test_verify_needs_no_model_and_prints_speed_beside_pytorchs_own():
    arguments = ["bench", "--verify", "--device", "cpu", "--runs", "1", "--workload", "prefill"]
    done = subprocess.run(
        [sys.executable, "-m", "rorqual", *arguments, *TINY], capture_output=True, text=True
    )
    words = [f"ok     {name} agrees with the CPU back end" for name in models.MODELS]
    words += [
        "HTTP with 8 clients",
        "% of torch.matmul",
        "% of PyTorch's attention",
        "check passed",
    ]
    assert [word for word in words if word not in done.stdout] == [], done.stderr


@pytest.mark.usefixtures("offline", "few_checks")
def test_verify_passes_the_triton_kernels(capsys):
    main(["bench", "--verify", "--device", "interpreter", "--json", *TINY])
    printed = json.loads(capsys.readouterr().out)
    passed = [each["name"] for each in printed["findings"] if each["passed"]]
    assert printed["failures"] == []
    assert sum("has the same bits" in name for name in passed) == 6
    assert {"RMS norm", "Qwen3-8B follows a grammar"} < set(passed)


@pytest.mark.usefixtures("few_checks")
def test_verify_notices_wrong_results_and_carries_on_past_them(capsys, monkeypatch):
    def skewed(x, norm, residual):
        return plain.normalise(x, norm, residual) * (1.3 + 1e-6 * len(x))

    for name in plain.__all__:  # They are quicker, and are held to the promise all the same.
        monkeypatch.setattr(triton_kernels, name, getattr(plain, name))
    monkeypatch.setattr(triton_kernels, "normalise", skewed)
    monkeypatch.setattr(verdict, "_INTERPRETED_LENGTHS", verdict._LENGTHS._replace(prompt=62))
    monkeypatch.setattr(triton_kernels, "route", lambda *_: 1 / 0)
    with pytest.raises(SystemExit):
        main(["bench", "--verify", "--device", "interpreter", *TINY])
    failed = [line[7:] for line in capsys.readouterr().out.splitlines() if line[:6] == "FAILED"]
    assert {f"Qwen3-8B has the same bits {w}" for w in ("in a batch", "as one prompt")} < {*failed}
    assert failed[-3].startswith("Qwen3-8B agrees with the CPU back end: KL")
    assert failed[-2].endswith("allowed, and its bits depend on its batch")
    assert failed[-1] == "softmax routing: ZeroDivisionError: division by zero"


def test_a_check_that_crashes_takes_no_other_with_it():
    findings, passing = [], partial(list, [Finding("sound", True)])
    jobs = [Job("first", passing), Job("crash", os.abort), Job("error", int), Job("last", passing)]
    run_apart(jobs, 1, findings.append, TimeLimits())
    assert [each.line[:37] for each in findings] == [
        "ok     sound",
        "FAILED crash: its process crashed",
        "FAILED error: TypeError: 'int' object",
        "ok     sound",
    ]


def test_what_the_deadline_cuts_off_is_named_and_no_check_passes_unmade():
    findings, endless = [], partial(time.sleep, 3600)
    jobs = [Job("cut", endless), Job("check", endless), Job("speed", endless, only_measures=True)]
    run_apart(jobs, 1, findings.append, TimeLimits(3600, time.monotonic() + 0.5))
    verdicts = [(each.name, each.passed) for each in findings if "time ran out" in each.detail]
    assert verdicts == [("cut", False), ("check", False), ("speed", None)]


def test_a_folder_is_checked_even_if_a_random_model_has_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write_tiny(tmp_path / "Qwen3-8B").parent)
    [subject] = verdict._subjects("Qwen3-8B")
    with subject.open(Device(torch.device("cpu")), shallow=True) as checkpoint:
        assert checkpoint.config["model_type"] == "llama"


@pytest.mark.parametrize("name", models.MODELS)
@pytest.mark.parametrize("shallow", [True, False])
def test_the_random_models_open_at_the_sizes_that_a_gpu_gets(name, shallow, tmp_path):
    config = models.config_of(name, shallow=shallow, tiny=False)
    checkpoint = models.RandomCheckpoint.create(name, config, tmp_path)
    assert checkpoint.within(80 << 30) is checkpoint


def test_tuning_saves_a_quicker_tile_unless_it_changes_bits(tmp_path, interpreter, monkeypatch):
    default, quick, wrong = (tiling.ProductTile(64, columns, 64, 4, 4) for columns in (128, 64, 32))
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        tiling, "product_tiles", lambda _: [default, quick, wrong._replace(depth=16)]
    )
    monkeypatch.setattr(tiling, "_likeliest", lambda *_: default)
    monkeypatch.setattr(tiling, "tuned", {})
    monkeypatch.setattr(tuning, "ROWS", (2,))
    monkeypatch.setattr(tuning, "alternate", lambda _, *works, repeats: [3, 2, 1][: len(works)])
    folder = write_tiny(tmp_path / "model", num_hidden_layers=1)
    main(["bench", str(folder), "--tune", "--device", "interpreter"])
    chosen = dict(tiling.tuned)
    tiling.tuned.clear()
    probing._load_tunings(interpreter)
    assert len(chosen) >= 4
    assert {tiling.for_product(each) for each in chosen} == {quick}
