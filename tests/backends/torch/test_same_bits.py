"""Tiny models generate through the Triton kernels, with the same bits however they are served."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from rorqual.backends.step import Anchor, Chunk, Step
from rorqual.backends.torch.device import open_device
from rorqual.backends.torch.encoder import TorchEncoderRunner
from rorqual.backends.torch.executor import Executor
from rorqual.core.request import Sampling
from rorqual.models import Checkpoint, load_model
from tests.backends.torch.opening import Unprobed, distances, on_torch
from tests.backends.torch.queued import Queued
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.models.v41.comparing import errors
from tests.models.v41.tiny import BACKBONE, TINY_VISION, write_v41
from tests.parallel.ranks import open_ranks, serve
from tests.store.serving import Host

pytestmark = pytest.mark.slow

SAMPLING = Sampling(seed=3, top_k=40, repetition_penalty=1.2)
# The dense model's reply crosses a page. V4.1's prompt is over twice its window and its pool.
REQUESTS = {
    "tiny_dense": request_for(random_tokens(30), 6, SAMPLING),
    "tiny_moe": request_for(random_tokens(9), 3, SAMPLING),
    "small_gemma4": request_for(random_tokens(15), 2, SAMPLING),
    "small_v41": request_for(random_tokens(15), 3, SAMPLING),
}
DENSE = REQUESTS["tiny_dense"]


@pytest.fixture(scope="module")
def served(request, interpreter):
    """A model's folder and back end, and its request served cold and alone."""

    @cache
    def serve_alone(name):
        backend = Unprobed(on_torch(folder := request.getfixturevalue(name), interpreter))
        return folder, backend, alone(backend, REQUESTS[name])

    return serve_alone


@pytest.mark.parametrize("name", REQUESTS)
def test_the_kernels_agree_with_plain_pytorch(name, served):
    folder, _, cold = served(name)
    plain = alone(on_torch(folder), REQUESTS[name])
    assert cold.ids == plain.ids
    assert distances(cold.tokens, plain.tokens).max() < 1e-3


@pytest.mark.parametrize("name", REQUESTS)
def test_chunks_and_batches_change_no_bit(name, served):
    _, backend, cold = served(name)
    driver = Driver(backend, step_tokens=13)
    others = [request_for(random_tokens(2 + i, i), 4, Sampling(temperature=0)) for i in (1, 2)]
    *_, reply = driver.run(*others, REQUESTS[name])
    assert [len(step.chunks) for step in driver.steps][:3] == [3, 3, 3]
    assert reply.tokens == cold.tokens


@pytest.mark.parametrize("name", ["tiny_dense", "small_gemma4", "small_v41"])
def test_every_step_runs_as_a_captured_graph(name, served, interpreter):
    folder, _, cold = served(name)
    backend = Unprobed(on_torch(folder, device := Queued(interpreter)))
    driver, before = Driver(backend), device.launches
    [reply] = driver.run(REQUESTS[name])
    replayed = name == "small_v41"  # Only some rows of its prompt run the decoder.
    assert device.launches - before == len(driver.steps) - replayed
    assert reply.tokens == cold.tokens


def test_drafts_are_verified_in_padded_graphs(served, interpreter):
    folder, _, cold = served("tiny_dense")
    backend = Unprobed(on_torch(folder, device := Queued(interpreter)))
    driver = Driver(Adversary(backend, cold), speculation=drafting(verify_up_to(2)))
    before = device.launches
    for _ in range(2):
        assert driver.run(DENSE)[0].tokens == cold.tokens
    assert driver.drafts("drafter").accepted > 0
    assert any(len(step.logits_requests) == 3 for step in driver.steps)
    assert device.launches - before == len(driver.steps)


def test_a_drafters_block_runs_as_a_captured_graph(tiny_dense, drafter, interpreter):
    def blocks(device):
        backend = on_torch(tiny_dense, device, draft=drafter)
        backend.launch(Step([Chunk([5, 6, 7], 0, [1])])).wait()
        return [backend.draft([Anchor(token, 3, [1], SAMPLING)])[0] for token in (8, 9)]

    for ours, plain in zip(blocks(device := Queued(interpreter)), blocks(None), strict=True):
        assert ours.tokens == plain.tokens
        assert ours.confidences == pytest.approx(plain.confidences, abs=1e-3)
    assert device.graphs[-1].launches == 2


def test_an_image_encoder_agrees_with_plain_pytorch(interpreter, tmp_path):
    folder = write_v41(tmp_path, vision=TINY_VISION, **BACKBONE)
    network = load_model(Checkpoint.open(str(folder))).tower.transformer
    patches = np.random.default_rng(0).standard_normal((6, 48), np.float32)
    [ours], [plain] = (
        TorchEncoderRunner(network, device, 6, False, "").run([3] * 6, patches)
        for device in (Queued(interpreter), open_device("cpu"))
    )
    assert errors(ours, plain).max() < 1e-3


def test_after_a_hit_and_after_a_restart(served, interpreter, tmp_path):
    folder, backend, cold = served("tiny_dense")
    resumed = replace(DENSE, output=cold.ids[:4])
    with Host(backend, None, tmp_path).start() as run:
        run.driver.run(DENSE)
        [hit] = run.driver.run(replace(DENSE, max_tokens=1))
    with Host(Unprobed(on_torch(folder, Queued(interpreter))), None, tmp_path).start() as run:
        [loaded] = run.driver.run(resumed)
    assert (hit.cached, hit.tokens) == (29, cold.tokens[:1])
    assert (run.driver.computed, loaded.tokens) == (3, cold.tokens[4:])


@pytest.mark.parametrize("name", ["tiny_dense", "small_v41"])
def test_a_step_that_runs_out_of_memory_is_repeated_in_pieces(name, served, monkeypatch, caplog):
    _, backend, cold = served(name)
    run, sizes = Executor.run, []

    def short_of_memory(executor, shape, *rest):
        sizes.append(shape.counts[-1])
        if sizes[-1] > 8:
            raise torch.OutOfMemoryError
        return run(executor, shape, *rest)

    monkeypatch.setattr(Executor, "run", short_of_memory)
    assert alone(backend, replace(REQUESTS[name], max_tokens=1)).tokens == cold.tokens[:1]
    assert sizes[-3:] == [15, 7, 8]
    assert "short of memory" in caplog.text


def test_experts_spread_over_two_ranks(served):
    folder, backend, cold = served("tiny_moe")
    options = {"backend": "torch", "device": "interpreter", "draft": "off"}
    with open_ranks(folder, 2, "gloo", **options) as engines:
        assert serve(engines, [REQUESTS["tiny_moe"]]) == [cold.tokens]
        stats = engines[1].stats().experts
        assert engines[1].info.numerics_id == backend.numerics_id
    assert stats.held_bytes == stats.total_bytes // 2
    assert stats.idle_steps >= len(cold.tokens)
