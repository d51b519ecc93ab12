"""Running a model's Python once, to get a program that the native core replays for every step."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import Format, KvFormat
from rorqual.backends.cpu.packing import Packing, read_finite
from rorqual.backends.cpu.panels import BLOCK
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.ops import Attention, Experts, Matrix, Model, Rope, Tensor
from rorqual.options import WeightFormat

# For most matrices, and for the vocabulary's, whose errors go straight into the logits.
_TARGETS = {
    "stored": (None, None),
    "q8": (Format.Q8, Format.Q8),
    "q4": (Format.Q4_TABLE, Format.Q6),
}


@dataclass(eq=False)
class Value:
    """A result yet to be computed. Its readers say in which forms they need it.

    The producer writes those forms itself, which fuses quantisation into norms and gated MLPs.
    """

    width: int
    rows_per_token: int = 1
    floats: bool = False
    blocks: bool = False

    def as_floats(self) -> "Value":
        self.floats = True
        return self

    def as_input_of(self, packing: Packing) -> "Value":
        self.floats |= False in packing.reads_blocks
        self.blocks |= True in packing.reads_blocks
        return self


Argument = Value | Packing | Tensor | tuple[float, ...] | float | KvFormat | None


class Recording:
    """Implements `Ops` by noting calls to the functions of csrc/ops/ops.h."""

    def __init__(self, model: Model, weights: WeightFormat, kv: KvFormat) -> None:
        self._targets, self._kv = _TARGETS[weights], kv
        self._vocab_size = model.vocab_size
        self._angles: dict[Rope, Value] = {}
        self._calls: list[tuple[str, tuple[Argument, ...]]] = []
        self._note("sample", model.forward(self).as_floats())

    def embed(self, table: Matrix, scale: float = 1.0) -> Value:
        return self._note("embed", Value(table.inputs), self._packing(table), scale)

    def rms_norm(self, x: Value, gain: Tensor, epsilon: float) -> Value:
        return self._note("rms_norm", Value(x.width), x.as_floats(), gain, epsilon)

    def linear(
        self, x: Value, w: Matrix, *, scale: float = 1.0, residual: Value | None = None
    ) -> Value:
        return self._product(x, self._packing(w), scale, residual)

    def swiglu(self, x: Value, gate_up: Matrix) -> Value:
        return self._product(x, self._packing(gate_up, gated=True))

    def attend(self, qkv: Value, attention: Attention) -> Value:
        rope, shape = attention.rope, (attention.heads, attention.kv_heads, attention.head_dim)
        if rope not in self._angles:
            angles = Value(attention.head_dim, floats=True)
            self._angles[rope] = self._note("rotary", angles, rope.frequencies, rope.amplitude)
        out = Value(attention.heads * attention.head_dim)
        out.floats = attention.head_dim % BLOCK != 0  # Such heads are gathered before quantising.
        return self._note(
            "attend", out, qkv.as_floats(), self._angles[rope], *shape, attention.scale, self._kv
        )

    def mix_experts(
        self, x: Value, experts: Experts, *, scale: float = 1.0, residual: Value
    ) -> Value:
        # The router is tiny and its errors change the choice of experts, so it stays as stored.
        logits = self._product(x, Packing(experts.router, None)).as_floats()
        gate_up = self._packing(experts.gate_up, gated=True)
        down = self._packing(experts.down)
        hidden = Value(gate_up.outputs, experts.top_k).as_input_of(down)
        outputs = Value(down.outputs, experts.top_k, floats=True)
        routed = (logits, gate_up, down, experts.top_k, hidden, outputs)
        out, x = Value(down.outputs), x.as_input_of(gate_up)
        return self._note("mix_experts", out, x, *routed, scale, residual.as_floats())

    @property
    def packings(self) -> list[Packing]:
        """Every matrix once, in order of first use."""
        found = (a for _, arguments in self._calls for a in arguments if isinstance(a, Packing))
        return list(dict.fromkeys(found))

    @property
    def operations(self) -> list[str]:
        """What each of the program's operations is, in words for a profile."""

        def label(name: str, arguments: tuple[Argument, ...]) -> str:
            if name == "linear" and isinstance(w := arguments[2], Packing):
                return f"{'gated ' * w.gated}linear {w.matrix.inputs} to {w.outputs}"
            return name.replace("_", " ")

        return [label(*call) for call in self._calls]

    def build(self, weights: Weights, rows: int, reads: int) -> tuple[_native.Program, bytes]:
        """The native program, and a digest of all that it computes with."""
        program = _native.Program(rows, reads, self._vocab_size)
        digest = blake3(weights.digest)
        # Once the last keys are cached, only the tokens whose logits are read need computing.
        narrow_from = 1 + max(i for i, (name, _) in enumerate(self._calls) if name == "attend")
        buffers = self._assign_buffers(narrow_from, rows, reads)
        numbers: dict[Value | Packing, int] = {}

        def convert(argument: Argument) -> object:
            if isinstance(argument, Value | Packing):
                digest.update(b"#%d" % numbers.setdefault(argument, len(numbers)))
            match argument:
                case Value():
                    return buffers[argument]
                case Packing(matrix):
                    bias = argument.bias()
                    shape = (matrix.experts, argument.outputs, matrix.inputs, argument.gated)
                    digest.update(argument.layout.encode() + bias.tobytes())
                    data = weights.arrays[argument]
                    return _native.Matrix(data, argument.formats, *shape, bias.tolist())
                case Tensor():
                    values = read_finite(argument).astype(np.float32)
                    digest.update(values.tobytes())
                    return values.tolist()
            digest.update(f"{argument!r},".encode())
            return argument

        for index, (name, arguments) in enumerate(self._calls):
            if index == narrow_from:
                program.narrow_to_reads()
            digest.update(name.encode())
            getattr(program, name)(*map(convert, arguments))
        return program, digest.digest()

    def _assign_buffers(self, narrow_from: int, rows: int, reads: int) -> dict[Value, _native.Rows]:
        """Values whose lives do not overlap share a buffer, which keeps them in the cache."""
        uses = [[a for a in arguments if isinstance(a, Value)] for _, arguments in self._calls]
        last_use = {value: index for index, values in enumerate(uses) for value in values}
        spare: dict[tuple[int, int, bool, bool], list[_native.Rows]] = defaultdict(list)
        buffers, shapes = {}, {}
        for index, values in enumerate(uses):
            for value in values:
                if value not in buffers:
                    capacity = value.rows_per_token * (rows if index < narrow_from else reads)
                    shape = shapes[value] = (capacity, value.width, value.floats, value.blocks)
                    buffers[value] = spare[shape].pop() if spare[shape] else _native.Rows(*shape)
            for value in dict.fromkeys(values):
                if last_use[value] == index:
                    spare[shapes[value]].append(buffers[value])
        return buffers

    def _packing(self, matrix: Matrix, *, gated: bool = False) -> Packing:
        return Packing(matrix, self._targets[matrix.outputs == self._vocab_size], gated)

    def _product(
        self, x: Value, w: Packing, scale: float = 1.0, residual: Value | None = None
    ) -> Value:
        base = residual.as_floats() if residual else None
        return self._note("linear", Value(w.outputs), x.as_input_of(w), w, scale, base)

    def _note(self, name: str, out: Value, *arguments: Argument) -> Value:
        self._calls.append((name, (out, *arguments)))
        return out
