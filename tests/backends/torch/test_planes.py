"""Quantised weights on a device: their values, their size, and their products."""

import numpy as np
import pytest
import torch

from rorqual.backends.blocks import BLOCK_TYPES, widen
from rorqual.backends.ops import Matrix
from rorqual.backends.torch import packing, plain
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.operands import Epilogue
from rorqual.backends.torch.splitting import SPLITS
from rorqual.backends.torch.weights import Weights
from tests.blocks import random_array, tensor_of

HOST = Device(torch.device("cpu"))


def loaded(device, **arrays):
    matrix = Matrix(tuple(tensor_of(blocks, kind) for kind, blocks in arrays.items()))
    weights = Weights(device)
    weights.load(matrix)
    return weights[matrix], weights.size(matrix)


def assert_exact(ours, blocks, kind):
    """NVFP4's three factors may be multiplied in either order."""
    np.testing.assert_array_max_ulp(ours.numpy(), widen(blocks, kind), kind == "NVFP4")


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_table_gives_its_exact_rows_and_keeps_its_size(kind, monkeypatch):
    monkeypatch.setattr(packing, "_SLAB_WEIGHTS", 1)
    blocks, rows = random_array(kind, (96, 512)), torch.tensor([95, 0, 33, 31, 64]).int()
    table, size = loaded(HOST, **{kind: blocks})
    assert_exact(table.look_up(rows), blocks[rows], kind)
    assert size == sum(plane.nbytes for plane in table.parts[0].planes if plane is not None)
    if not kind.startswith(("IQ1", "IQ2", "IQ3", "TQ")):
        assert size <= blocks.nbytes * (1.12 if kind == "Q1_0" else 1.04)


@pytest.mark.parametrize("kind", SPLITS)
def test_the_kernel_decodes_every_weight_exactly(kind, interpreter):
    """Each row of x picks one input, in its own place of a tile."""
    inputs = 512 if BLOCK_TYPES[kind].weights == 256 else 2 * BLOCK_TYPES[kind].weights
    blocks, picked = random_array(kind, (64, inputs)), torch.arange(64) * 73 % inputs
    w, _ = loaded(interpreter, **{kind: blocks})
    ours = interpreter.kernels.product(torch.eye(inputs)[picked], w, Epilogue())
    assert torch.equal(ours.T, w.parts[0].floats(0)[:, picked])


def test_parts_of_several_types_are_multiplied_in_slabs(monkeypatch):
    monkeypatch.setattr(plain.products, "_SLAB_WEIGHTS", 20 * 256)
    arrays = {kind: random_array(kind, (2, 64, 256)) for kind in ("Q4_K", "FP8", "IQ2_XS")}
    w, _ = loaded(HOST, **arrays)
    expected = np.concatenate([widen(blocks, kind) for kind, blocks in arrays.items()], 1)
    ours = plain.product(torch.eye(256).repeat(1, 2), w, Epilogue())
    assert np.array_equal(ours.T, expected.reshape(-1, 256))
