"""What a recording is made of: values, and calls of native operations on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rorqual.backends.cpu._native import Format, KvFormat, Share
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.layout import State
from rorqual.backends.ops import Activation, Matrix, RmsNorm, Rope, Routing, Tensor
from rorqual.backends.sparse import Ngrams
from rorqual.core.options import WeightFormat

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


Settings = Activation | RmsNorm | Routing  # Each has a native class of its name.
Plain = tuple[float, ...] | float | str | KvFormat | None
Argument = Value | Packing | Tensor | Ngrams | State | Settings | Share | Plain


class Call(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    out: Value | None  # None for what is called for its effect.

    @property
    def values(self) -> list[Value]:
        return [each for each in self.arguments if isinstance(each, Value)]

    @property
    def packings(self) -> list[Packing]:
        return [each for each in self.arguments if isinstance(each, Packing)]

    @property
    def label(self) -> str:
        """For a profile."""
        if self.name == "linear" and isinstance(w := self.arguments[2], Packing):
            return f"{'gated ' * w.gated}linear {w.matrix.inputs} to {w.outputs}"
        return self.name.replace("_", " ")


class Recorder:
    def __init__(self, weights: WeightFormat, kv: KvFormat, vocab_size: int) -> None:
        self._targets, self.kv = _TARGETS[weights], kv
        self.vocab_size = vocab_size
        self._angles: dict[tuple[Rope, int], Value] = {}
        self.calls: list[Call] = []
        self.layers: Sequence[Value] = ()  # A model's, for its drafter.

    @property
    def packings(self) -> list[Packing]:
        """Every matrix once, in order of first use."""
        return list(dict.fromkeys(each for call in self.calls for each in call.packings))

    @property
    def states(self) -> list[State]:
        found = (a for call in self.calls for a in call.arguments if isinstance(a, State))
        return list(dict.fromkeys(found))

    def _turns(self, rope: Rope, every: int = 1) -> Value:
        if (rope, every) not in self._angles:
            name, axes = ("planar_rotary", 2) if rope.planar else ("rotary", 1)
            angles = Value(2 * axes * len(rope.frequencies), floats=True)
            self._note(name, angles, rope.frequencies, rope.amplitude, *[every] * (every > 1))
            self._angles[rope, every] = angles
        return self._angles[rope, every]

    def _packing(self, matrix: Matrix, *, gated: bool = False) -> Packing:
        return Packing(matrix, self._targets[matrix.outputs == self.vocab_size], gated)

    def _product(
        self,
        x: Value,
        w: Packing,
        scale: float = 1.0,
        residual: Value | None = None,
        *activation: Argument,
    ) -> Value:
        base = residual.as_floats() if residual else None
        out = Value(w.matrix.experts * w.outputs)
        return self._note("linear", out, x.as_input_of(w), w, scale, base, *activation)

    def _note(self, name: str, out: Value, *arguments: Argument) -> Value:
        self.calls.append(Call(name, (out, *arguments), out))
        return out
