"""From recorded calls to a native program, and to a digest of what that computes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from rorqual.backends.blocks import read_finite
from rorqual.backends.cpu import _native
from rorqual.backends.cpu.calls import Argument, Call, Value
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.layout import State
from rorqual.backends.ops import Activation, Attention, RmsNorm, Routing, Tensor
from rorqual.backends.replay import Rows, rows_served
from rorqual.backends.sparse import Entries, Ngrams, Pairs, SparseAttention

_LASTING = ("attend", "attend_latent", "attend_sparse", "cache_entries", "emit", "prefetch")


def build(
    calls: Sequence[Call],
    arrays: Mapping[Packing, NDArray[np.uint8]],
    slices: Mapping[State, _native.Slice],
    rows: int,
    reads: int,
    vocab_size: int,
    replays: bool = False,
) -> _native.Program:
    program = _native.Program(rows, reads, vocab_size)
    served = rows_served(calls, _LASTING, replays)
    buffers = _assign_buffers(calls, [reads if each is Rows.READ else rows for each in served])

    def convert(argument: Argument) -> object:
        match argument:
            case Value():
                return buffers[argument]
            case Packing():
                return matrix(argument, arrays[argument])
            case Tensor():
                return read_finite(argument).astype(np.float32).tolist()
            case Attention() | SparseAttention() | Pairs():
                return slices[argument]
            case Entries():
                return _native.Entries(
                    slices[argument], argument.ratio, argument.dim, argument.index_dim
                )
            case Ngrams():
                hashing = (argument.pad, argument.multipliers, argument.moduli)
                return _native.Ngrams(argument.classes.read().tolist(), *hashing, *argument.map())
            case str():
                return _native.Scores[argument]
            case Activation() | RmsNorm() | Routing():
                return getattr(_native, type(argument).__name__)(*map(convert, argument))
        return argument

    for call, each in zip(calls, served, strict=True):
        program.reads_only, program.late_only = each is Rows.READ, each is Rows.LATE
        getattr(program, call.name)(*map(convert, call.arguments))
    return program


def matrix(packing: Packing, packed: NDArray[np.uint8]) -> _native.Matrix:
    shape = (packing.matrix.experts, packing.outputs, packing.matrix.inputs, packing.gated)
    return _native.Matrix(packed, packing.formats, *shape, packing.bias().tolist())


def digest(calls: Sequence[Call], of_weights: bytes) -> bytes:
    content = blake3(of_weights)
    numbers: dict[Value | Packing | Entries, int] = {}

    def describe(argument: Argument) -> bytes:
        match argument:
            case Value():
                return b"#%d" % numbers.setdefault(argument, len(numbers))
            case Packing():
                number = b"#%d" % numbers.setdefault(argument, len(numbers))
                return number + argument.layout.encode() + argument.bias().tobytes()
            case Tensor():
                return read_finite(argument).astype(np.float32).tobytes()
            case Attention() | SparseAttention() | Pairs():
                return b"window %d," % argument.window if argument.window else b""
            case Entries():
                return b"#%d" % numbers.setdefault(argument, len(numbers))
            case Ngrams():
                hashing = repr((argument.pad, argument.multipliers, argument.moduli)).encode()
                tables = (file.digest_once() for file in argument.files)
                return b"".join([describe(argument.classes), hashing, *tables])
            case Activation() | RmsNorm() | Routing():
                return b"(%b)" % b"".join(map(describe, argument))
        return f"{argument!r},".encode()

    for call in calls:
        content.update(call.name.encode() + b"".join(map(describe, call.arguments)))
    return content.digest()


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
