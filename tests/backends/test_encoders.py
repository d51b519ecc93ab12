"""Networks that run beside the steps, and the kinds of attention that they make easy to see."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from rorqual.backends.ops import Attention
from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.request import Sampling
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.driving import open_backend, random_tokens

HEADS, DIM = 3, 40


@dataclass
class Network:
    forward: object


@pytest.fixture(scope="module")
def backend(tiny_dense):
    with open_backend(tiny_dense, threads=3) as backend:
        yield backend


def attention_encoder(backend, window, causal):
    attention = Attention(HEADS, 1, DIM, scale=0.4, rope=None, window=window)
    network = Network(lambda ops: [ops.attend(ops.input_embeddings((HEADS + 2) * DIM), attention)])
    return backend.load_encoder(network, 800, causal=causal)


def plain_attention(qkv, visible):
    queries, keys, values = np.split(qkv.astype(np.float64), [HEADS * DIM, (HEADS + 1) * DIM], 1)
    scores = 0.4 * np.einsum("thd,sd->hts", queries.reshape(-1, HEADS, DIM), keys)
    weights = np.exp(scores) * visible
    mixed = weights / weights.sum(-1, keepdims=True) @ values
    return mixed.transpose(1, 0, 2).reshape(len(qkv), -1)


@pytest.mark.parametrize("length", [1, 17, 777])
@pytest.mark.parametrize("window", [None, 1, 5, 32, 250, 257, 600, "bidirectional"])
def test_attention_sees_exactly_its_keys(backend, window, length):
    # Halves, so that the cache rounds nothing.
    qkv = np.random.default_rng(0).normal(size=(length, (HEADS + 2) * DIM)).astype(np.float16)
    back = np.subtract.outer(np.arange(length), np.arange(length))
    if window == "bidirectional":
        encoder, visible = attention_encoder(backend, None, causal=False), True
    else:
        encoder = attention_encoder(backend, window, causal=True)
        visible = (back >= 0) & (back < (window or length))
    [ours] = encoder.run([0] * length, qkv)
    np.testing.assert_allclose(ours, plain_attention(qkv, visible), atol=2e-5)


def test_an_encoder_of_the_model_gives_the_bits_of_its_steps(tiny_dense, monkeypatch):
    model, tokens = load_model(Checkpoint.open(str(tiny_dense))), random_tokens(70)
    with open_backend(tiny_dense, threads=3, weights="stored") as backend:
        whole = backend.load_encoder(
            Network(lambda ops: [model.forward(ops).logits]), 70, causal=True
        )
        read = LogitsRequest(69, Sampling(), keep_logits=True)
        [token] = backend.launch(Step([Chunk(tokens, 0, [0, 1, 2])], [read])).wait().tokens
        for seconds in (0, 60):  # The first run is cut after every task; the second is not.
            monkeypatch.setattr("rorqual.backends.cpu.encoder._SLICE_SECONDS", seconds)
            assert whole.run(tokens)[0][-1].tobytes() == token.logits


@pytest.mark.slow
def test_steps_come_between_the_slices_of_one_long_operation(backend, monkeypatch):
    monkeypatch.setattr("rorqual.backends.cpu.encoder._SLICE_SECONDS", 0)
    attention = Attention(8, 8, DIM, scale=0.4, rope=None)
    network = Network(lambda ops: [ops.attend(ops.input_embeddings(24 * DIM), attention)])
    encoder, qkv = backend.load_encoder(network, 4000), np.ones((4000, 24 * DIM), np.float32)
    steps = 0
    with ThreadPoolExecutor(1) as thread:
        encoding = thread.submit(encoder.run, [0] * len(qkv), qkv)
        while not encoding.done():
            backend.launch(Step([Chunk([5], 0, [0])])).wait()
            steps += encoder._lock.locked()
    np.testing.assert_allclose(encoding.result()[0], 1, rtol=1e-5)
    assert steps > 10  # It has three phases, of some 2,000 tasks.


def test_an_encoder_refuses_rows_that_do_not_fit(backend):
    encoder = attention_encoder(backend, None, causal=False)
    for given in (None, np.zeros((2, 7)), np.zeros((1, (HEADS + 2) * DIM))):
        with pytest.raises(ValueError, match="missing or does not fit"):
            encoder.run([0, 0], given)


def byte_encoder(backend, heads, dim, **settings):
    attention = Attention(heads, heads, dim, scale=dim**-0.5, rope=None, **settings)
    network = Network(lambda ops: [ops.attend(ops.input_embeddings(3 * heads * dim), attention)])
    return backend.load_encoder(network, 800, weights="q8")


def error_of(encoder, length, heads, dim, sharpness=1.0):
    """The largest over rows, as a share of the row's length."""
    qkv = np.random.default_rng(0).normal(size=(length, 3, heads, dim)).astype(np.float16)
    qkv[:, 0] *= sharpness
    queries, keys, values = qkv.astype(np.float64).transpose(1, 2, 0, 3)
    weights = np.exp(queries @ keys.mT * dim**-0.5)
    wanted = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(length, -1)
    [ours] = encoder.run([0] * length, qkv.reshape(length, -1))
    return max(np.linalg.norm(ours - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


@pytest.mark.parametrize("length", [1, 23, 32, 33, 777])
@pytest.mark.parametrize(("heads", "dim"), [(3, 64), (1, 160)])
@pytest.mark.parametrize("sharpness", [0.1, 1, 2])
def test_with_8_bit_weights_attention_has_8_bits(backend, heads, dim, length, sharpness):
    error = error_of(byte_encoder(backend, heads, dim), length, heads, dim, sharpness)
    assert 1e-5 < error < 0.05


def test_heads_that_are_not_whole_blocks_keep_their_floats(backend):
    assert error_of(byte_encoder(backend, 2, 40), 70, 2, 40) < 1e-5
    assert 1e-5 < error_of(byte_encoder(backend, 2, 64, window=100), 70, 2, 64) < 0.05
