"""Pipelines on PyTorch. With the Triton kernels, their passes run as captured graphs."""

import threading

import pytest
import torch

from rorqual.backends.pipeline import stage
from rorqual.backends.torch import backend
from rorqual.backends.torch.executor import Executor
from rorqual.backends.torch.steps import Launched
from rorqual.core.request import Sampling
from tests.backends.torch.opening import Unprobed, distances
from tests.backends.torch.queued import Queued
from tests.checkpoints import write_tiny
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.models.test_mtp import write_with_head
from tests.parallel.test_pipeline import open_stages, open_whole

pytestmark = pytest.mark.slow

TORCH = {"backend": "torch", "device": "cpu"}
SAMPLING = Sampling(temperature=0, repetition_penalty=1.2)


@pytest.fixture
def interpreted(interpreter, monkeypatch):
    """The interpreter is slow, and serves one thread at a time."""
    lock = threading.Lock()

    def in_turn(method):
        def locked(*arguments):
            with lock:
                method(*arguments)

        return locked

    for name in ("__init__", "allow"):
        monkeypatch.setattr(Launched, name, in_turn(getattr(Launched, name)))
    monkeypatch.setattr(backend, "open_device", lambda *_: Queued(interpreter))
    monkeypatch.setattr(backend.TorchBackend, "_try", lambda *_, **__: None)
    monkeypatch.setattr(stage, "_time", lambda *_: 1.0)


def test_three_stages_give_the_bits_of_one_process(tmp_path, interpreted):
    model = write_tiny(tmp_path, "lfm2", hidden_size=32, intermediate_size=32)
    asked = request_for(random_tokens(3), 3, SAMPLING)
    with open_whole(model, **TORCH) as whole, open_stages(model, 3, **TORCH) as (pipeline, *_):
        assert (pipeline.numerics_id, pipeline.parts) == (whole.numerics_id, whole.parts)
        cold = alone(Unprobed(whole), asked)
        driver = Driver(Adversary(Unprobed(pipeline), cold), speculation=drafting(verify_up_to(2)))
        assert driver.run(asked)[0].tokens == cold.tokens
        assert driver.drafts("drafter").verified > 0


def test_stages_with_a_drafter_agree_with_one_process_when_memory_is_short(tmp_path, monkeypatch):
    def short_of_memory(executor, shape, *rest):
        if shape.counts[-1] > 16:
            raise torch.OutOfMemoryError
        return run(executor, shape, *rest)

    model, run = write_with_head(tmp_path, "qwen3_5_text")[0], Executor.run
    asked = request_for(random_tokens(70), 6, SAMPLING)
    with open_whole(model, **TORCH) as whole, open_stages(model, 2, **TORCH) as (pipeline, *_):
        assert pipeline.parts == whole.parts
        cold = alone(whole, asked)
        monkeypatch.setattr(Executor, "run", short_of_memory)
        driver = Driver(pipeline, speculation=drafting(verify_up_to(2)))
        assert distances(driver.run(asked)[0].tokens, cold.tokens).max() < 1e-3
        assert driver.drafts("drafter").verified > 0
