"""From recorded calls to a native program, and to a digest of what that computes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from rorqual.backends.cpu import _native
from rorqual.backends.cpu.packing import Packing, read_finite
from rorqual.backends.cpu.recording import Argument, Call, Value
from rorqual.backends.ops import Activation, Attention, RmsNorm, Routing, Tensor


def build(
    calls: Sequence[Call],
    arrays: Mapping[Packing, NDArray[np.uint8]],
    slices: Mapping[Attention, _native.Slice],
    rows: int,
    reads: int,
    vocab_size: int,
) -> _native.Program:
    program = _native.Program(rows, reads, vocab_size)
    for_all = _serves_all_rows(calls)
    buffers = _assign_buffers(calls, [rows if every else reads for every in for_all])

    def convert(argument: Argument) -> object:
        match argument:
            case Value():
                return buffers[argument]
            case Packing(matrix):
                shape = (matrix.experts, argument.outputs, matrix.inputs, argument.gated)
                bias = argument.bias().tolist()
                return _native.Matrix(arrays[argument], argument.formats, *shape, bias)
            case Tensor():
                return read_finite(argument).astype(np.float32).tolist()
            case Attention():
                return slices[argument]
            case Activation() | RmsNorm() | Routing():
                return getattr(_native, type(argument).__name__)(*map(convert, argument))
        return argument

    for call, every in zip(calls, for_all, strict=True):
        program.reads_only = not every
        getattr(program, call.name)(*map(convert, call.arguments))
    return program


def digest(calls: Sequence[Call], of_weights: bytes) -> bytes:
    content = blake3(of_weights)
    numbers: dict[Value | Packing, int] = {}

    def describe(argument: Argument) -> bytes:
        match argument:
            case Value():
                return b"#%d" % numbers.setdefault(argument, len(numbers))
            case Packing():
                number = b"#%d" % numbers.setdefault(argument, len(numbers))
                return number + argument.layout.encode() + argument.bias().tobytes()
            case Tensor():
                return read_finite(argument).astype(np.float32).tobytes()
            case Attention(window=window):
                return b"window %d," % window if window else b""
            case Activation() | RmsNorm() | Routing():
                return b"(%b)" % b"".join(map(describe, argument))
        return f"{argument!r},".encode()

    for call in calls:
        content.update(call.name.encode() + b"".join(map(describe, call.arguments)))
    return content.digest()


def _serves_all_rows(calls: Sequence[Call]) -> list[bool]:
    """What reaches neither the cache nor the caller is computed only for the rows that are read."""
    needed: set[Value] = set()
    answers = []
    for call in reversed(calls):
        answers.append(call.name in ("attend", "attend_latent", "emit") or call.out in needed)
        needed.update(call.values if answers[-1] else ())
    return answers[::-1]


def _assign_buffers(calls: Sequence[Call], rows: Sequence[int]) -> dict[Value, _native.Rows]:
    """Values whose lives do not overlap share a buffer, which keeps them in the cache."""
    last_use = {value: index for index, call in enumerate(calls) for value in call.values}
    spare: dict[tuple[int, int, bool, bool], list[_native.Rows]] = defaultdict(list)
    buffers, shapes = {}, {}
    for index, call in enumerate(calls):
        for value in call.values:
            if value not in buffers:
                capacity = value.rows_per_token * rows[index]
                shape = shapes[value] = (capacity, value.width, value.floats, value.blocks)
                buffers[value] = spare[shape].pop() if spare[shape] else _native.Rows(*shape)
        for value in dict.fromkeys(call.values):
            if last_use[value] == index:
                spare[shapes[value]].append(buffers[value])
    return buffers
