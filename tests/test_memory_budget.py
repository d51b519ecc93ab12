"""How several models divide memory, and how well their weights are estimated."""

import re
from contextlib import closing

import pytest

from rorqual.backends.cpu.startup import share_memory
from rorqual.backends.footprint import weight_bytes
from rorqual.backends.opening import open_backend
from rorqual.core.options import EngineOptions
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.serving import MemoryBudget
from rorqual.util import host
from rorqual.util.units import parse_size

M, G = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("total", "kv", "own", "weights", "share"),
    [
        (40 * G + 32 * M, None, None, 8 * G, 8 * G),  # Half of what is left, for two models.
        (12 * G, None, None, 8 * G, 2 * G),  # A quarter of the weights.
        (G, None, None, 400 * M, 256 * M),
        (8 * G, None, None, 30 * G, G),  # The rest holds the weights that were used last.
        (40 * G, 6 * G, None, 8 * G, 3 * G),
        (40 * G, 6 * G, 5 * G, 8 * G, 5 * G),
    ],
)
def test_a_model_s_share_of_kv(monkeypatch, total, kv, own, weights, share):
    monkeypatch.setattr(host, "available_memory", lambda: 100 * G)
    budget, options = MemoryBudget(total, kv, sharers=2), EngineOptions(memory=own)
    options, footprint = budget.share(options, weights, has_kv=True)
    assert (options.memory, footprint.size) == (share, weights + 32 * M + share)
    assert budget.share(options, weights, has_kv=False)[1].size == weights + 32 * M


@pytest.mark.parametrize("total", [None, 8 * G, 64 * G])
def test_a_model_of_any_size_gets_a_share_that_the_machine_has(monkeypatch, total):
    monkeypatch.setattr(host, "available_memory", lambda: 24 * G)
    for weights in range(G, 30 * G, 100 * M):
        options, _ = MemoryBudget(total, None, sharers=2).share(EngineOptions(), weights, True)
        assert share_memory(weights, options.memory)[0] == options.memory > 128 * M


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["q8", "stored"])
def test_the_estimate_is_near_what_the_back_end_holds(tiny_moe, weights):
    model, options = load_model(Checkpoint.open(str(tiny_moe))), EngineOptions(weights=weights)
    with closing(open_backend(model, options)) as backend:
        held = parse_size("", re.search(r"weights \((\S+)\)", backend.summary)[1])
    assert weight_bytes(model, options) == pytest.approx(held, rel=0.25)  # Tiny ones are padded.


@pytest.mark.slow
def test_the_estimate_counts_a_vision_tower(tiny_vlm):
    model = load_model(Checkpoint.open(str(tiny_vlm)))
    stored = (tiny_vlm / "model.safetensors").stat().st_size
    assert weight_bytes(model, EngineOptions(weights="stored")) == pytest.approx(stored, rel=0.1)
