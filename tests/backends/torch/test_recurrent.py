"""Qwen3.5 through the Triton kernels: its recurrent state takes each token once, however served."""

from dataclasses import replace

import pytest
import torch

from rorqual.backends.torch.operations import Pass
from rorqual.core.request import Sampling
from tests.backends.torch.opening import Unprobed, distances, on_torch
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
from tests.parallel.ranks import open_ranks, serve
from tests.store.serving import Host

pytestmark = pytest.mark.slow

# The interpreter's time goes with the count of programs, so there are few of everything.
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
MODELS = {
    "qwen3_5_text": SMALL | {"intermediate_size": 64},
    "qwen3_5_moe_text": SMALL | {"num_experts": 2, "num_experts_per_tok": 1},
}
# The reply crosses the end of a page, where a snapshot is taken.
REQUEST = request_for(random_tokens(30), 5, Sampling(seed=3))


class Served:
    """A model, with its request served cold and alone."""

    def __init__(self, folder, device):
        self.folder, self.backend = folder, Unprobed(on_torch(folder, device))
        driver = Driver(self.backend)
        [self.cold] = driver.run(REQUEST)
        self.snapshot = snapshot_of(driver, self.backend)

    def check_with_drafts(self, device):
        """Serve it on a new back end with right and wrong drafts, and compare the two."""
        backend = Unprobed(on_torch(self.folder, device))
        adversary = Adversary(backend, self.cold)
        adversary.random.seed(4)
        driver = Driver(adversary, speculation=drafting(verify_up_to(2)))
        assert driver.run(REQUEST)[0].tokens == self.cold.tokens
        assert snapshot_of(driver, backend) == self.snapshot
        assert driver.drafts("drafter").verified > driver.drafts("drafter").accepted > 0


def snapshot_of(driver, backend):
    *_, block = (b for step in driver.steps for c in step.chunks for b in c.snapshots.values())
    return [bytes(section) for section in backend.export_pages([block], "recurrent")]


@pytest.fixture(scope="module", params=MODELS)
def served(request, interpreter, tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("hybrid"), request.param, **MODELS[request.param])
    return Served(folder, interpreter)


def test_the_kernels_agree_with_plain_pytorch(served):
    plain = alone(on_torch(served.folder), REQUEST)
    assert distances(served.cold.tokens, plain.tokens).max() < 1e-3


def test_so_do_those_of_block_sparse_attention_and_ngrams(interpreter, tmp_path):
    settings = MODELS["qwen3_5_moe_text"] | {"indexer_budget": 8}
    folder = write_tiny(tmp_path, "qwen4_exp_text", **settings)
    replies = [
        alone(Unprobed(on_torch(folder, interpreter)), REQUEST),
        alone(on_torch(folder), REQUEST),
    ]
    assert distances(*(reply.tokens for reply in replies)).max() < 1e-3


def test_a_crowd_chunks_and_preemption_change_no_bit(served):
    driver = Driver(served.backend, step_tokens=17, pages=3)
    _, reply = driver.run(request_for(random_tokens(30, 1), 6), REQUEST)
    assert max(len(step.chunks) for step in driver.steps) == 2
    assert driver.scheduler.preemptions > 0
    assert reply.tokens == served.cold.tokens


def test_drafts_in_padded_graphs_and_their_capture_leave_no_trace(served, interpreter):
    served.check_with_drafts(device := Queued(interpreter))
    assert device.graphs[1].launches > 0


def test_a_step_that_runs_out_of_memory_goes_on_in_pieces(served, interpreter, monkeypatch):
    """It does so between a layer's two states and after both, in a prompt and among drafts."""
    failed = set()

    def limit(name, too_many):
        def short_of_memory(view, x, *rest):
            if len(x) in too_many:
                failed.add(len(x))
                raise torch.OutOfMemoryError
            return operation(view, x, *rest)

        operation = getattr(Pass, name)
        monkeypatch.setattr(Pass, name, short_of_memory)

    limit("delta_rule", {30, 3, 2})
    limit("attend", {15})
    served.check_with_drafts(interpreter)
    assert failed == {30, 15, 3, 2}


def test_a_restart_goes_on_from_a_stored_snapshot(served, interpreter, tmp_path):
    request = request_for(random_tokens(66), 1, shared_prefix=64)
    with Host(served.backend, None, tmp_path).start() as run:
        [cold] = run.driver.run(request)
    restarted = Unprobed(on_torch(served.folder, Queued(interpreter)))
    with Host(restarted, None, tmp_path).start() as run:
        [loaded] = run.driver.run(request)
    assert (loaded.cached, loaded.tokens) == (64, cold.tokens)
    # One head's matrix and three inputs, without the logs.
    assert [len(section) for section in served.snapshot] == [3 * 96 * 4, 32 * 32 * 4]


@pytest.mark.parametrize("served", ["qwen3_5_moe_text"], indirect=True)
def test_experts_spread_over_two_ranks(served):
    options = {"backend": "torch", "device": "interpreter", "draft": "off"}
    with open_ranks(served.folder, 2, "gloo", **options) as engines:
        assert serve(engines, [replace(REQUEST, max_tokens=3)]) == [served.cold.tokens[:3]]
        stats = engines[1].stats().experts
    assert stats.held_bytes == stats.total_bytes // 2
