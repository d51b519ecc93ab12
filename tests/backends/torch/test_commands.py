"""`rorqual serve --backend torch` on a real model, and `rorqual bench --verify`."""

import json
import signal

import pytest

from rorqual import LLM
from rorqual.backends.torch import kernels as triton_kernels
from rorqual.backends.torch import plain
from rorqual.cli import main
from rorqual.tools.bench.verify import kernels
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
def few_kernels(monkeypatch):
    names = ("RMS norm", "softmax routing")
    monkeypatch.setattr(kernels, "RAGGED", {name: kernels.RAGGED[name] for name in names})


def test_verify_prints_speed_beside_pytorchs_own(tiny_moe, capsys):
    main(["bench", str(tiny_moe), "--verify", "--device", "cpu", "--runs", "1", *TINY])
    words = ["% of torch.matmul", "% of PyTorch's attention", "GB/s", "\ndecode ", "check passed"]
    printed = capsys.readouterr().out
    assert [word for word in words if word not in printed] == []


@pytest.mark.usefixtures("few_kernels")
def test_verify_passes_the_triton_kernels(tmp_path, capsys):
    folder = write_tiny(tmp_path, num_hidden_layers=1)
    main(["bench", str(folder), "--verify", "--device", "interpreter", "--json", *TINY])
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["promises_same_bits"]
    assert (len(verdict["kernels"]), verdict["failures"]) == (2, [])
    assert list(verdict["serving"]["same_bits"].values()) == [True] * 4


@pytest.mark.usefixtures("few_kernels")
def test_verify_notices_wrong_results_and_a_dependence_on_the_batch(
    tiny_dense, capsys, monkeypatch
):
    def skewed(x, norm, residual):
        return plain.normalise(x, norm, residual) * (1.3 + 1e-6 * len(x))

    for name in plain.__all__:  # They are quicker, and are held to the promise all the same.
        monkeypatch.setattr(triton_kernels, name, getattr(plain, name))
    monkeypatch.setattr(triton_kernels, "normalise", skewed)
    with pytest.raises(SystemExit):
        main(["bench", str(tiny_dense), "--verify", "--device", "interpreter", *TINY])
    line = capsys.readouterr().err.splitlines()[-1]
    assert "RMS norm disagrees; the model disagrees with the CPU back end; RMS norm depends" in line
    assert "the model's bits differ in a batch; the model's bits differ as one prompt" in line
