"""Every quantised type on the CPU's kernels. `widen` is the `gguf` package where it can be."""

import gguf
import numpy as np
import pytest

from rorqual.backends.blocks import BLOCK_TYPES, GGUF_TYPES, read_finite, widen
from rorqual.backends.cpu import _native
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.ops import Matrix
from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.errors import StartupError
from rorqual.core.request import Sampling
from tests.blocks import random_array, tensor_of

ISAS = _native.available_isas()
INPUTS = 768  # More than one stretch of blocks.


def native(packing):
    shape = (packing.outputs, packing.matrix.inputs, packing.gated)
    return _native.Matrix(packing.pack(ISAS[0]), packing.formats, 1, *shape, [])


def run(isa, tokens, table, matrix=None, outputs=INPUTS):
    """The rows of `table` for these tokens, times any matrix."""
    program = _native.Program(INPUTS, INPUTS, outputs)
    program.reads_only = True
    rows = out = _native.Rows(INPUTS, INPUTS, True, True)
    program.embed(rows, table, 1)
    if matrix:
        program.linear(out := _native.Rows(INPUTS, outputs, True, False), rows, matrix, 1, None)
    program.sample(out)
    reads = [LogitsRequest(row, Sampling(), keep_logits=True) for row in range(len(tokens))]
    pages = _native.Pages(1, 64)
    runner = _native.Runner(program, _native.Machine(isa, 1), pages, pages)
    results, _ = runner.launch(Step([Chunk(list(tokens), 0, [])], reads)).wait()
    return np.stack([np.frombuffer(result[3], np.float32) for result in results])


@pytest.fixture(scope="module")
def activations():
    """Rows that 8 bits hold exactly, as numbers and as a table."""
    blocks = random_array("Q8_0", (INPUTS, INPUTS))
    signed = blocks["signed"].view(np.int8)
    signed //= 4
    signed[..., 0], signed[..., 1], blocks["scale"] = 127, 0, 1 / 64
    return widen(blocks, "Q8_0"), native(Packing(Matrix((tensor_of(blocks, "Q8_0"),)), None))


def test_the_types_are_those_of_the_gguf_package():
    known = {type_.value: type_ for type_ in gguf.quants._type_traits if type_.name != "BF16"}
    ours = {each.number: (each.weights, each.dtype.itemsize) for each in GGUF_TYPES.values()}
    assert {n: ours[n] for n in known} == {n: gguf.GGML_QUANT_SIZES[t] for n, t in known.items()}


@pytest.mark.parametrize(
    ("kind", "data", "expected"),
    [
        ("Q1_0", b"\x00\x40\x0d" + bytes(15), [2, -2, 2, 2, -2, -2, -2, -2, -2]),
        ("Q2_0", b"\x00\x40\xe4\x03" + bytes(14), [-2, 0, 2, 4, 4, -2, -2, -2, -2]),
    ],
)
def test_the_types_that_the_package_cannot_decode(kind, data, expected):
    assert widen(np.frombuffer(data, BLOCK_TYPES[kind].dtype), kind)[:9].tolist() == expected


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_weight_is_kept_exactly(kind):
    blocks = random_array(kind, (INPUTS + 5, INPUTS))
    table, tokens = native(Packing(Matrix((tensor_of(blocks, kind),)), None)), range(700, INPUTS)
    expected = widen(blocks[tokens], kind)
    # One rounding more, where a scale has all of float32's digits and meets a zero point.
    slack = 2**-22 * abs(expected).max() * (kind in ("INT4_32", "INT4_128", "INT8_32", "INT8_128"))
    for isa in ISAS:
        assert abs(run(isa, tokens, table) - expected).max() <= slack


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_panels_take_about_the_stored_size(kind):
    blocks = random_array(kind, (32, 4096))
    assert Packing(Matrix((tensor_of(blocks, kind),)), None).size <= 1.04 * blocks.nbytes


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_products_are_right_and_the_same_in_any_batch_on_any_instruction_set(kind, activations):
    x, table = activations
    blocks = random_array(kind, (70, INPUTS))
    matrix = native(Packing(Matrix((tensor_of(blocks, kind),)), None))
    whole = run("portable", range(19), table, matrix, 70)
    np.testing.assert_allclose(whole, x[:19] @ widen(blocks, kind).T, atol=1e-5 * abs(whole).max())
    for isa in ISAS:
        for count in (1, 2, 3, 7, 19):
            assert np.array_equal(run(isa, range(count), table, matrix, 70), whole[:count])


@pytest.mark.parametrize("kinds", [("IQ2_XS", "Q3_K"), ("Q4_1", "FP8_ROWS")])
def test_gate_and_up_may_differ_in_type(kinds, activations):
    x, table = activations
    blocks = {kind: random_array(kind, (40, INPUTS), size=0.05) for kind in kinds}
    parts = tuple(tensor_of(each, kind) for kind, each in blocks.items())
    gate, up = (x[:3] @ widen(each, kind).T for kind, each in blocks.items())
    result = run(ISAS[0], range(3), table, native(Packing(Matrix(parts), None, gated=True)), 40)
    np.testing.assert_allclose(result, gate / (1 + np.exp(-gate)) * up, atol=1e-4)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_scale_that_is_not_finite_is_refused(kind):
    blocks = random_array(kind, (2, 256))
    read_finite(tensor_of(blocks, kind))
    blocks[1, -1:].view(np.uint8)[:] = 255
    with pytest.raises(StartupError, match="NaN or infinity"):
        read_finite(tensor_of(blocks, kind))
