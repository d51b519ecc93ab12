"""The backbone against mlx-lm, which has neither Engram nor a drafter."""

import json
import os
from types import SimpleNamespace

import numpy as np
import pytest

os.environ["MLX_DISABLE_COMPILE"] = "1"  # It would call a C++ compiler.

import mlx.core as mx
from mlx_lm.models import deepseek_v41

from rorqual.backends.ops import Matrix
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.driving import Driver, random_tokens, request_for
from tests.models.v41.comparing import TOLERANCE, backend_of, error, logits_of
from tests.models.v41.tiny import BACKBONE, TINY, write_v41

# Long enough that windows, selections and the pool all leave something out.
PROMPTS = [random_tokens(60, seed) for seed in range(10)]


def reference_logits(folder, decoder_start=0):
    """Decoder windows are clipped at `decoder_start`, so earlier tokens affect no later ones."""
    config = json.loads((folder / "config.json").read_text())
    model = deepseek_v41.Model(deepseek_v41.ModelArgs.from_dict(config))
    weights = {
        k: v.astype(mx.float32)
        for f in folder.glob("*.safetensors")
        for k, v in mx.load(str(f)).items()
    }
    model.load_weights(list(model.sanitize(weights).items()))

    def clipped(attend):
        def call(x, *, window_idx, **rest):
            return attend(
                x, window_idx=mx.where(window_idx < decoder_start, -1, window_idx), **rest
            )

        return call

    for layer in model.layers[config["text_config"]["kv_source_layer_ids"][-1] :]:
        layer.self_attn = clipped(layer.self_attn)
    return np.array(model(mx.array(PROMPTS))[:, :-1])


def scored(backend):
    requests = (request_for(prompt, 0, score_prompt=True) for prompt in PROMPTS)
    return np.array([logits_of(reply.scores) for reply in Driver(backend).run(*requests)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41"), floats=True, **BACKBONE)


@pytest.fixture(scope="module")
def reference(folder):
    return reference_logits(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"seed": 1, "candidate_source_layer_id": -1, "norm_topk_prob": False},
        {"seed": 2, "hc_mult": 3, "head_dim": 96, "num_attention_heads": 10, "index_topk": 20},
    ],
    ids=str,
)
def test_logits_agree_with_mlx(tmp_path, changes):
    folder = write_v41(tmp_path, floats=True, **BACKBONE | changes)
    assert error(scored(backend_of(folder)), reference_logits(folder)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake",
    [
        {"sliding_window": 23},
        {"sliding_window": 25},
        {"routed_scaling_factor": 1.55},
        {"rope_theta": 10500},
        {"compress_rope_theta": 150000},
        {"rope_scaling": None},
        {"index_topk": 11},
        {"candidate_topk_blocks": 7},
        {"candidate_source_layer_id": -1},
        {"hc_sinkhorn_iters": 1},
        {"swiglu_limit": 1.6},
    ],
    ids=str,
)
def test_the_comparison_notices_a_slightly_wrong_model(folder, reference, mistake):
    assert error(scored(backend_of(folder, **mistake)), reference) > 100 * TOLERANCE


@pytest.mark.slow
def test_fp8_weights_agree_with_their_values_as_floats(tmp_path):
    # Without routed experts, whose inputs have 8 bits and would tip every prompt.
    muted = BACKBONE | {"routed_scaling_factor": 1e-15}
    backend = backend_of(write_v41(tmp_path / "fp8", **muted))
    assert "FP8" in backend.summary.split("weights")[0]
    reference = reference_logits(write_v41(tmp_path / "floats", floats=True, **muted))
    assert error(scored(backend), reference) < TOLERANCE


def test_fp4_experts_have_their_values_as_floats(folder, tmp_path):
    name, shape = "layers.2.ffn.experts.3.w1.weight", (32, 64)
    packed = Checkpoint.open(str(write_v41(tmp_path, **BACKBONE))).tensor(name, *shape)
    network = SimpleNamespace(
        forward=lambda ops: [ops.linear(ops.input_embeddings(64), Matrix((packed,)))]
    )
    [columns] = backend_of(folder).load_encoder(network, 64).run([0] * 64, np.eye(64))
    floats = Checkpoint.open(str(folder)).tensor(name, *shape).read().astype(np.float32)
    assert packed.dtype == "MXFP4"
    np.testing.assert_allclose(columns.T, floats, rtol=1e-6)


@pytest.mark.slow
def test_decoder_replay_is_the_reference_with_its_windows_clipped(folder, reference):
    length, decoder_start = 50, 50 - TINY["sliding_window"]
    driver = Driver(backend_of(folder, "decoder"))

    def continued(prompt):
        ends = range(length, len(prompt))
        requests = (
            request_for(prompt[:length], 1 + e - length, output=prompt[length:e]) for e in ends
        )
        return logits_of([reply.tokens[0] for reply in driver.run(*requests)])

    ours = np.array([continued(prompt) for prompt in PROMPTS])
    clipped, off_by_one = (reference_logits(folder, decoder_start + i) for i in (0, 1))
    assert error(ours, clipped[:, length - 1 :]) < TOLERANCE
    for wrong in (off_by_one, reference):
        assert error(ours, wrong[:, length - 1 :]) > 100 * TOLERANCE
