"""Builds a native program from lowered nodes, and digests what it computes."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from rorqual.backends.blocks import BLOCK_TYPES, read_finite
from rorqual.backends.cpu import _native
from rorqual.backends.cpu.lowering import Buffer
from rorqual.backends.cpu.packing import Packing, set_codebook
from rorqual.backends.layout import State
from rorqual.backends.ops import Activation, Attention, LastRows, RmsNorm, Routing, Tensor
from rorqual.backends.recurrent import Convolution, DeltaNet, Mamba
from rorqual.backends.sparse import (
    BlockIndex,
    CompressedKv,
    CompressorState,
    Ngrams,
    SparseAttention,
)
from rorqual.backends.tracer import Graph, Node, RowSet, row_sets


def build(
    nodes: Graph,
    arrays: Mapping[Packing, NDArray[np.uint8]],
    slices: Mapping[State, _native.Slice],
    rows: int,
    reads: int,
    vocab_size: int,
    decoder_replay: bool = False,
    drafts: bool = False,
) -> _native.Program:
    """Build a model's program, or with `drafts` a drafter's, whose masks always save rows."""
    program = _native.Program(rows, reads, vocab_size)
    sets = row_sets(nodes, decoder_replay)
    memory = _allocate(nodes, [reads if each is RowSet.READ else rows for each in sets])

    def convert(argument: Any) -> object:
        match argument:
            case Buffer():
                return memory[argument]
            case Packing():
                return matrix(argument, arrays[argument])
            case Tensor(dtype="I32"):
                return argument.read().tolist()
            case Tensor():
                return read_finite(argument).astype(np.float32).ravel().tolist()
            case Attention() | SparseAttention() | CompressorState() | LastRows():
                return slices[argument]
            case Convolution() | DeltaNet() | Mamba():
                return slices[argument].offset
            case CompressedKv():
                return _native.Entries(
                    slices[argument], argument.ratio, argument.dim, argument.index_dim
                )
            case BlockIndex():
                return _native.BlockIndex(slices[argument], argument.size, argument.dim)
            case Ngrams():
                classes, rows = argument.classes.read().tolist(), argument.map()
                hashing = (argument.pad, argument.multipliers, argument.moduli, argument.dim)
                if argument.dtype in BLOCK_TYPES:
                    set_codebook(_native.format_of(argument.dtype))
                return _native.Ngrams(classes, *hashing, argument.dtype, *rows, argument.separator)
            case str():
                return _native.Scores[argument]
            case Activation() | RmsNorm() | Routing():
                return getattr(_native, type(argument).__name__)(*map(convert, argument))
        return argument

    logits = [node.arguments[0] for node in nodes if node.name in ("sample", "draft")]
    for node, each in zip(nodes, sets, strict=True):
        program.reads_only, program.late_only = each is RowSet.READ, each is RowSet.LATE
        match node.name, node.arguments:
            case "linear", (out, x, w, scale, None, None) if out in logits:
                program.head(memory[out], memory[x], matrix(w, arrays[w]), scale, drafts)
            case name, arguments:
                getattr(program, name)(*map(convert, arguments))
    return program


def matrix(packing: Packing, packed: NDArray[np.uint8]) -> _native.Matrix:
    shape = (packing.matrix.experts, packing.outputs, packing.matrix.inputs, packing.gated)
    return _native.Matrix(packed, packing.formats, *shape, packing.bias().tolist())


def label(node: Node) -> str:
    """Name a node for a profile."""
    if node.name == "linear":
        w = node.arguments[2]
        kind = "gated linear" if w.gated else "linear"
        return f"{kind} {w.matrix.inputs} to {w.outputs}"
    return node.name.replace("_", " ")


def reaches(nodes: Graph, layers: Sequence[State]) -> list[int]:
    """Count the leading nodes that need no state, then only the first layer's, and so on."""
    ranks = {layer: rank for rank, layer in enumerate(layers, 1)}
    own = (max((ranks.get(s, len(ranks) + 1) for s in node.states), default=0) for node in nodes)
    needed = list(accumulate(own, max))
    return [bisect_right(needed, count) for count in range(len(layers) + 1)]


def digest(nodes: Graph, of_weights: bytes) -> bytes:
    """Digest all that decides the nodes' bits, given the digest of their packed matrices."""
    content = blake3(of_weights)
    numbers: dict[object, int] = {}

    def number(argument: object) -> bytes:
        return b"#%d," % numbers.setdefault(argument, len(numbers))

    def describe(argument: object) -> bytes:
        if isinstance(argument, State):
            return number(argument) + describe(argument.window)
        match argument:
            case Buffer():
                return number(argument)
            case Packing():
                return number(argument) + argument.layout.encode() + argument.bias().tobytes()
            case Tensor():
                return read_finite(argument).astype(np.float32).tobytes()
            case Ngrams():
                hashing = (argument.classes, argument.pad, argument.multipliers, argument.moduli)
                rows = b"".join(file.digest_once() for file in argument.files)
                return describe((*hashing, argument.separator)) + rows
            case tuple():
                return b"(%b)" % b"".join(map(describe, argument))
        return f"{argument!r},".encode()

    for node in nodes:
        content.update(node.name.encode() + describe(node.arguments))
    return content.digest()


def _allocate(nodes: Graph, rows: Sequence[int]) -> dict[Buffer, _native.Rows]:
    """Give memory to each buffer. Those whose lives do not overlap share it, so it stays cached."""
    uses = [dict.fromkeys(a for a in node.arguments if isinstance(a, Buffer)) for node in nodes]
    last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
    spare: dict[tuple[int, int, bool, bool], list[_native.Rows]] = defaultdict(list)
    memory, shapes = {}, {}
    for index, used in enumerate(uses):
        for buffer in used:
            if buffer not in memory:
                capacity = buffer.rows_per_token * rows[index]
                shape = shapes[buffer] = (capacity, buffer.width, buffer.floats, buffer.blocks)
                memory[buffer] = spare[shape].pop() if spare[shape] else _native.Rows(*shape)
        for buffer in used:
            if last_use[buffer] == index:
                spare[shapes[buffer]].append(memory[buffer])
    return memory
