"""Its ids, its copies to and from the store, and what it does when something is missing."""

import gc
import subprocess
import sys
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch

from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.backends.torch import steps
from rorqual.backends.torch.device import Device, open_device
from rorqual.backends.torch.operations import Pass
from rorqual.backends.torch.weights import Weights
from rorqual.cli import main
from rorqual.core.errors import EngineError, StartupError
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.engine import Engine
from tests.backends.torch.opening import distances, on_cpu, on_torch
from tests.backends.torch.queued import Queued
from tests.checkpoints import write_tiny
from tests.driving import Driver, alone, random_tokens, request_for
from tests.parallel.ranks import (
    OPTIONS,
    network,
    open_ranks,
    requests,
    serve,
    serve_until,
    served_alone,
)

PROMPT = random_tokens(65)
LAST = LogitsRequest(0, Sampling(), keep_logits=True)


def test_the_numerics_id_follows_all_that_changes_bits(tiny_dense, tmp_path):
    class Newer(Device):
        identity = "another release"

    others = [
        on_cpu(tiny_dense),
        on_torch(tiny_dense, kv="q8"),
        on_torch(tiny_dense, Newer(torch.device("cpu"))),
        on_torch(write_tiny(tmp_path / "weights", seed=1)),
        on_torch(write_tiny(tmp_path / "setting", rms_norm_eps=0.01)),
    ]
    ours = on_torch(tiny_dense).numerics_id
    assert len({ours, *(each.numerics_id for each in others)}) == 6
    assert on_torch(write_tiny(tmp_path / "same", sharded=True), memory=1 << 20).numerics_id == ours


def test_plain_pytorch_says_that_it_makes_no_promise(tiny_dense, interpreter, caplog):
    assert "promise" not in on_torch(tiny_dense, interpreter).summary + caplog.text
    assert "plain PyTorch on cpu (without the same-bits promise)" in on_torch(tiny_dense).summary
    assert "cannot promise the same bits" in caplog.text


@pytest.fixture
def loading(tiny_dense):
    """A back end with pages 7 and 3 on their way, its stream, and what must follow from them."""
    backend = on_torch(tiny_dense, device := Queued(open_device("cpu")))
    backend.launch(Step([Chunk(PROMPT[:64], 0, [0, 1])])).wait()
    expected = backend.launch(Step([Chunk(PROMPT[64:], 64, [0, 1, 2])], [LAST])).wait().tokens
    sections, [stream] = [bytearray(each) for each in backend.export_pages([0, 1])], device.streams
    backend.import_pages([7, 3], [memoryview(each) for each in sections])
    for each in sections:  # The store uses its buffers again at once.
        each[:] = bytes(len(each))
    assert len(stream.queue) == 2
    return backend, stream, expected


def test_layers_arrive_under_the_forward_pass(loading, monkeypatch):
    (backend, stream, expected), attend, outstanding = loading, Pass.attend, []
    monkeypatch.setattr(
        Pass, "attend", lambda *a: outstanding.append(len(stream.queue)) or attend(*a)
    )
    step = Step([Chunk(PROMPT[64:], 64, [7, 3, 4])], [LAST])
    assert backend.launch(step).wait().tokens == expected
    assert outstanding == [1, 0]


def test_only_steps_that_use_a_load_wait_for_it(loading):
    backend, stream, expected = loading
    step = Step([Chunk(PROMPT[64:], 64, [0, 1, 2])], [LAST])
    assert backend.launch(step).wait().tokens == expected
    assert len(stream.queue) == 2
    step = Step([Chunk(PROMPT[64:], 64, [8, 9, 2])], [LAST], copies=[(7, 8), (3, 9)])
    assert backend.launch(step).wait().tokens == expected


@pytest.mark.slow
def test_a_full_cache_preempts(tmp_path):
    folder, asked = write_tiny(tmp_path, "gemma3_text"), requests(4, tokens=60)
    backend = on_torch(folder)
    driver = Driver(backend, pages=12)
    for request, reply in zip(asked, driver.run(*asked), strict=True):
        assert distances(reply.tokens, alone(backend, request).tokens).max() < 1e-3
    assert driver.scheduler.preemptions > 0


def test_sampling_that_runs_out_of_memory_is_repeated_in_pieces(tiny_dense, monkeypatch):
    penalised = (Sampling(seed=i, repetition_penalty=2) for i in range(3))
    asked = [request_for(random_tokens(3, i), 5, each) for i, each in enumerate(penalised)]
    backend, sampled, sizes = on_torch(tiny_dense), steps.SampledTokens, set()
    expected = Driver(backend).run(*asked)

    def short_of_memory(device, logits, *rest):
        sizes.add(len(logits))
        if len(logits) > 1:
            raise torch.OutOfMemoryError
        return sampled(device, logits, *rest)

    monkeypatch.setattr(steps, "SampledTokens", short_of_memory)
    assert [r.tokens for r in Driver(backend).run(*asked)] == [r.tokens for r in expected]
    assert sizes == {1, 2, 3}


def test_the_engine_outlives_a_device_without_room_for_one_token(tiny_dense, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("out of memory")

    options, asked = EngineOptions(backend="torch", device="cpu", **OPTIONS), requests(1, tokens=2)
    with closing(Engine.open(network(tiny_dense), options)) as engine:
        expected = serve([engine], asked)
        with monkeypatch.context() as patch:
            patch.setattr(Pass, "embed", full)
            with pytest.raises(EngineError, match="out of memory"):
                serve([engine], asked)
        assert serve([engine], asked) == expected


def test_the_cache_is_sized_from_free_memory(tiny_dense, monkeypatch):
    def pages(free):
        monkeypatch.setattr(Device, "free_bytes", lambda device: free)
        backend = on_torch(tiny_dense, memory=None)
        return backend.limits.pages * backend.block_bytes["kv"] / 2**20

    assert [pages(size << 20) for size in (300, 400)] == pytest.approx([22, 72], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny_moe", "small_v41"])
def test_experts_move_between_busy_ranks(name, request):
    model, asked = request.getfixturevalue(name), requests(6, tokens=12)
    options = {"backend": "torch", "device": "cpu"}
    expected = served_alone(model, asked, **options)
    with open_ranks(model, 2, "gloo", redundant_experts=1, rebalance_steps=2, **options) as engines:
        serve_until(lambda: engines[0].stats().experts.rebalances > 0, engines, asked)
        replies = serve(engines[::-1], asked)
    # Without the same bits, V4.1's rounding to FP4 may tip in some of them.
    apart = [distances(*pair).max() for pair in zip(replies, expected, strict=True)]
    assert (np.min if name == "small_v41" else np.max)(apart) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "nemotron_h"])
def test_ranks_run_experts_that_are_scaled_or_not_gated(family, small_gemma4, tmp_path):
    model = small_gemma4 if family == "gemma4_text" else write_tiny(tmp_path, family)
    asked, options = requests(2, tokens=2), {"backend": "torch", "device": "cpu"}
    with open_ranks(model, 2, "gloo", **options) as engines:
        pairs = zip(serve(engines, asked), served_alone(model, asked, **options), strict=True)
    assert max(distances(*pair).max() for pair in pairs) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_a_group_outlives_a_rank_that_runs_out_of_memory(family, tmp_path, monkeypatch):
    """The hybrid's pieces go on from its attention, after the experts of its earlier layers."""

    def short_of_memory(view, x, *rest):
        if len(x) > room:
            raise torch.OutOfMemoryError
        return attend(view, x, *rest)

    model, asked, attend = write_tiny(tmp_path, family), requests(2, tokens=2), Pass.attend
    options = {"backend": "torch", "device": "cpu", "draft": "off"}
    expected = served_alone(model, asked, **options)
    with open_ranks(model, 2, "gloo", **options) as engines:
        monkeypatch.setattr(Pass, "attend", short_of_memory)
        room = 0
        with pytest.raises(EngineError, match="out of memory"):
            serve(engines, asked[:1])
        room = 30  # Enough for the first rank's prompt.
        pairs = zip(serve(engines, asked), expected, strict=True)
    assert max(distances(*pair).max() for pair in pairs) < 1e-3


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(["serve", *map(str, arguments), "--port", "0", "--store", "none"])
    [line] = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--backend torch --device xpu", "finds no such device; install its driver"),
        ("--backend torch --device meta", "finds no such device"),
        ("--backend torch --device npu", "such as torch_npu for npu"),
        ("--backend torch --device cuda:x", "knows no device 'cuda:x'"),
        ("--backend torch --weights q4", "keeps them as stored; leave the option out"),
        ("--backend torch --isa avx2", "isa is for the cpu back end"),
        ("--backend torch --device cpu --memory 999T", "too little memory: cpu has"),
        ("--backend torch --device cpu --memory 1K", "but one page of it takes"),
        ("--device cuda", "which needs backend torch"),
    ],
)
def test_bad_options_get_one_line(tiny_dense, capsys, options, words):
    assert words in refusal(capsys, tiny_dense, *options.split())


def test_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(StartupError, match="device is cuda:2, but the last one here is cuda:1"):
        open_device("cuda:2")


def test_a_model_that_does_not_fit(tiny_dense, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB.")

    monkeypatch.setattr(Weights, "read", full)
    with pytest.raises(StartupError, match=r"^too little memory: cpu ran out .* smaller model$"):
        on_torch(tiny_dense)
    monkeypatch.setattr(Device, "free_bytes", lambda device: 257 << 20)
    with pytest.raises(StartupError, match=r"but the weights take .* take a smaller model"):
        on_torch(tiny_dense, memory=None)


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["torch", "triton"])
def test_a_missing_extra_is_named_in_one_line(tiny_dense, missing):
    arguments = ["bench", str(tiny_dense), "--backend", "torch", "--device", "interpreter"]
    script = f"import sys; sys.modules[{missing!r}] = None; from rorqual.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert "is missing: install Rorqual's extra `torch`" in line
    assert done.returncode == 1


def test_closing_frees_the_cache_without_the_garbage_collector(tiny_dense, monkeypatch):
    """A server freezes what it has at its start, and unloads models later."""
    device = open_device("cpu")
    monkeypatch.setattr(device, "capturing", lambda: lambda work: lambda: None)
    gc.disable()
    try:
        backend = on_torch(tiny_dense, device)
        pool = weakref.ref(backend._opened.cache.pools["kv"])
        backend.close()
        assert pool() is None
    finally:
        gc.enable()
