"""The native core refuses whatever would take it out of bounds, and carries on."""

import subprocess
import sys

import numpy as np
import pytest

from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import Format, KvFormat, Matrix, Program, Rows, Scores
from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.request import Sampling
from tests.checkpoints import write_tiny
from tests.driving import open_backend

ANY = Sampling()
FIRST = _native.Slice(0, 0)
ONE = [Chunk([1], 0, [0])]


@pytest.fixture(scope="module")
def backend(tiny_moe):
    with open_backend(tiny_moe, memory=250_000) as backend:
        assert backend.limits.pages == 10
        yield backend


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Step(), "no tokens"),
        (Step([Chunk([], 0, [0])]), "empty"),
        (Step([Chunk([320], 0, [0])]), "token id"),
        (Step([Chunk([~1], 0, [0])]), "token id"),
        (Step([Chunk([1], -1, [0])]), "position"),
        (Step([Chunk([1], 2**31 - 1, [0])]), "position"),
        (Step([Chunk([1], 0, [0], attention_start=1)]), "attention start"),
        (Step(ONE, window_copies=[(0, 1)]), "copied"),
        (Step([Chunk([1, 1], 31, [0])]), "too few pages"),
        (Step([Chunk([1], 0, [10])]), "page"),
        (Step([Chunk([1], 32, [-1, 0])]), "page"),
        (Step([Chunk([1] * 513, 0, [0] * 17)]), "too many"),
        (
            Step([Chunk([1] * 129, 0, [0] * 5)], [LogitsRequest(i, ANY) for i in range(129)]),
            "many reads",
        ),
        (Step(ONE, [LogitsRequest(1, ANY)]), "rows"),
        (Step(ONE, [LogitsRequest(-1, ANY)]), "rows"),
        (Step([Chunk([1, 1], 0, [0])], [LogitsRequest(0, ANY), LogitsRequest(0, ANY)]), "rows"),
        (Step(ONE, [LogitsRequest(0, ANY, token=320)]), "token id"),
        (Step(ONE, [LogitsRequest(0, ANY, history=[-1])]), "token id"),
        (Step(ONE, [LogitsRequest(0, ANY, logprobs=-1)]), "negative"),
        (Step(ONE, [LogitsRequest(0, Sampling(logit_bias={320: 1}))]), "biased"),
        (Step(ONE, copies=[(0, 10)]), "copied"),
        (Step(ONE, copies=[(-1, 0)]), "copied"),
    ],
)
def test_a_bad_step_is_refused(backend, step, message):
    good = Step(ONE, [LogitsRequest(0, ANY, keep_logits=True)])
    before = backend.launch(good).wait().tokens
    with pytest.raises(ValueError, match=message):
        backend.launch(step)
    assert backend.launch(good).wait().tokens == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"recurrent_block": 10**6}, "block"),
        ({"recurrent_block": -1}, "block"),
        ({"pending": 9}, "pending"),
        ({"tentative": 3}, "tentative"),
        ({"snapshots": {32: 10**6}}, "snapshot"),
        ({"snapshots": {31: 1}}, "snapshot"),
        ({"snapshots": {64: 1}}, "snapshot"),
    ],
    ids=str,
)
def test_a_chunk_whose_recurrent_state_is_out_of_range_is_refused(hybrid, fields, message):
    with pytest.raises(ValueError, match=message):
        hybrid.launch(Step([Chunk([1, 1], 30, [0], **fields)]))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    with open_backend(write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")) as backend:
        yield backend


def rows(width=32, capacity=8, floats=True):
    return Rows(capacity, width, floats, False)


def matrix(outputs=32, inputs=32, format=Format.F32, experts=1, bias=()):
    size = experts * outputs // 32 * _native.panel_bytes(format, inputs)
    return Matrix(
        np.zeros(size, np.uint8), [format] * (outputs // 32), experts, outputs, inputs, False, bias
    )


def mix(program, experts=4, top_k=2, slots=16, routing=(Scores.SOFTMAX, True, None, 1, 1)):
    weights, room = matrix(experts=experts), [rows(capacity=slots) for _ in range(2)]
    program.mix_experts(
        rows(),
        rows(),
        rows(4),
        weights,
        weights,
        top_k,
        *room,
        1,
        rows(),
        _native.Routing(*routing, None, None),
    )


def latent(program, rank=32, heads=2, gains=32):
    given = (rows(2 * rank), rows(2 * rank), rows(2 * 8), rows(rank + 8), rows(8))
    program.attend_latent(*given, heads, 1, KvFormat.F16, FIRST, norm(gains), False)


def norm(width):
    return _native.RmsNorm([1] * width, 1)


def test_well_shaped_operations_are_accepted():
    program = Program(8, 2, 32)
    mix(program)
    mix(program, routing=(Scores.SIGMOID, True, [0] * 4, 2, 1))
    latent(Program(8, 2, 32))
    program.linear(rows(64), rows(64), matrix(experts=2), 1, None)
    program.attend(rows(), rows(96), rows(), 1, 1, 32, 1, KvFormat.F16, _native.Slice(0, 64))
    machine, enough = _native.Machine("portable", 1), _native.Pages(1, 4160)
    _native.Runner(program, machine, enough, enough)
    with pytest.raises(ValueError, match="pages do not fit"):
        _native.Runner(program, machine, _native.Pages(1, 4096), enough)


@pytest.mark.parametrize(
    "record",
    [
        lambda p: p.embed(rows(), matrix(), 1),
        lambda p: p.embed(rows(64), matrix(64), 1),
        lambda p: p.rms_norm(rows(), rows(), [1] * 31, 1),
        lambda p: p.rms_norm(rows(), rows(floats=False), [1] * 32, 1),
        lambda p: p.linear(rows(), rows(64), matrix(), 1, None),
        lambda p: p.linear(rows(), rows(), matrix(64), 1, None),
        lambda p: p.linear(rows(), rows(), matrix(format=Format.Q8), 1, None),
        lambda p: p.linear(rows(), rows(), matrix(), 1, rows(16)),
        lambda p: p.linear(rows(capacity=7), rows(), matrix(), 1, None),
        lambda p: p.rotary(rows(), [1] * 17, 1),
        lambda p: p.attend(rows(), rows(80), rows(), 1, 1, 32, 1, KvFormat.F16, FIRST),
        lambda p: p.attend(rows(), rows(), rows(), 1, 0, 32, 1, KvFormat.F16, FIRST),
        lambda p: p.attend(None, rows(96), None, 1, 1, 32, 1, KvFormat.F16, FIRST),
        lambda p: p.attend(None, rows(64), None, 0, 1, 32, 1, KvFormat.F16, _native.Slice(-1, 0)),
        lambda p: p.attend(rows(), rows(96), None, 1, 1, 32, 1, KvFormat.F16, FIRST, norm(31)),
        lambda p: p.attend(rows(), rows(96), None, 1, 1, 32, 1, KvFormat.F16, FIRST, sinks=[0, 0]),
        lambda p: latent(p, rank=16, gains=16),
        lambda p: latent(p, heads=3),
        lambda p: latent(p, gains=31),
        lambda p: p.layer_norm(rows(), rows(), [1] * 32, [0] * 31, 1),
        lambda p: p.rms_norm(rows(), rows(), [1] * 32, 1, rows(16)),
        lambda p: p.linear(rows(), rows(), matrix(experts=2), 1, None),
        lambda p: p.linear(rows(64), rows(32), matrix(inputs=16, experts=2), 1, None),
        lambda p: mix(p, routing=(Scores.SIGMOID, True, [0] * 3, 1, 1)),
        lambda p: mix(p, routing=(Scores.SIGMOID, True, None, 3, 1)),
        lambda p: mix(p, routing=(Scores.SIGMOID, True, None, 0, 0)),
        lambda p: mix(p, routing=(Scores.SIGMOID, True, None, 4, 2)),
        lambda p: mix(p, routing=(Scores.SOFTMAX, True, None, 2, 1)),
        lambda p: p.input_embeddings(rows(), rows(64)),
        lambda p: p.draft(rows(64), rows(), 2, matrix(64), matrix(64), [0] * 64, rows(), rows(64)),
        lambda p: p.sample(rows(64)),
        lambda p: mix(p, experts=3),
        lambda p: mix(p, top_k=5, slots=40),
        lambda p: mix(p, slots=15),
        lambda p: matrix(bias=[1]),
        lambda p: rows(width=0),
        lambda p: Matrix(np.zeros(4095, np.uint8), [Format.F32], 1, 32, 32, False, []),
        lambda p: Matrix(np.zeros(4096, np.uint8), [Format.F32], 1, 64, 32, False, []),
        lambda p: matrix(format=Format.Q4_K),
        lambda p: _native.scan("portable", np.zeros(64, np.uint8), 0, 0),
        lambda p: _native.Machine("sse", 1),
        lambda p: _native.Machine("portable", 0),
        lambda p: _native.quantize_panels(
            "portable",
            Format.F32,
            np.zeros(4096, np.uint8),
            32,
            Format.Q8,
            np.zeros(1087, np.uint8),
        ),
    ],
)
def test_a_wrong_shape_is_refused(record):
    with pytest.raises(ValueError, match=r"fit|fill|differ|range|few|cannot|multiple"):
        record(Program(8, 2, 64))


LEAVING_A_THREAD_BEHIND = """
import threading, time
from rorqual.backends.cpu import _native

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)

def compute():
    while True:
        began.set()
        _native.spin("portable", False, 100_000)

began, _native.kept = threading.Event(), SlowToGo()
threading.Thread(target=compute, daemon=True).start()
began.wait()
"""


def test_python_can_exit_while_a_thread_is_in_a_kernel():
    """As after a second Ctrl-C, which cuts short the wait for the engine's thread."""
    ended = subprocess.run([sys.executable, "-c", LEAVING_A_THREAD_BEHIND], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")
