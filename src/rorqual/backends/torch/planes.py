"""The one form in which all types of weights lie on a device: a few planes of small numbers.

A weight is (level - zero) * (step * scale) - min_step * min. Its level is its code, or the code's
entry in a table. Any plane but that of the codes may be absent, and floats have no other.
"""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from rorqual.backends.torch import formats

P = TypeVar("P")


class Layout(NamedTuple):
    """How a plane's numbers are stored, and which weights each of them serves."""

    bits: int = 8  # If fewer, a byte holds several, from its lowest bits up.
    span: int = 1  # So many consecutive inputs share a number. It is a power of two.
    height: int = 1  # So many outputs share a row of numbers.
    kind: Literal["plain", "E4M3", "E2M1", "E8M0"] = "plain"  # "plain" is as its dtype says.
    zero: float = 0.0  # Of codes: it stands in for a plane of zeros that are all the same.


class Planes(NamedTuple, Generic[P]):
    codes: P
    high: P | None = None  # The codes' upper bits.
    zeros: P | None = None
    steps: P | None = None
    scales: P | None = None
    min_steps: P | None = None
    mins: P | None = None


@dataclass(frozen=True)
class Part:
    """Consecutive outputs of a stack of matrices, of one type. Planes are [maps, rows, numbers]."""

    kind: str  # The type that it had in its checkpoint.
    planes: Planes[Tensor]
    dtype: torch.dtype  # In which it is multiplied.
    layouts: Planes[Layout] = Planes(Layout())  # noqa: RUF009 (it is a tuple)
    table: Tensor | None = None  # 16 signed bytes.

    @property
    def outputs(self) -> int:
        return self.planes.codes.shape[1]

    @property
    def inputs(self) -> int:
        return self.planes.codes.shape[2] * 8 // self.layouts.codes.bits

    @property
    def is_packed(self) -> bool:
        return not self.planes.codes.is_floating_point()

    def floats(self, maps: int | slice, outputs: Tensor | slice = slice(None)) -> Tensor:
        """Give some rows of some maps exactly: as they are stored, or if packed, in float32."""
        if not self.is_packed:
            return self.planes.codes[maps, outputs]
        w, high, zeros, steps, scales, min_steps, mins = (
            None if plane is None or layout is None else self._numbers(plane, layout, maps, outputs)
            for plane, layout in zip(self.planes, self.layouts, strict=True)
        )
        assert w is not None
        assert scales is not None
        if high is not None:
            w = w | high << self.layouts.codes.bits
        w = (w if self.table is None else self.table[w.int()]).float()  # It is a copy from here on.
        if self.layouts.codes.zero:
            w -= self.layouts.codes.zero
        if zeros is not None:
            _grouped(w, zeros).sub_(zeros[..., None])
        scales = _product(steps, scales)
        _grouped(w, scales).mul_(scales[..., None])
        if mins is not None:
            mins = _product(min_steps, mins)
            _grouped(w, mins).sub_(mins[..., None])
        return w

    def _numbers(
        self, plane: Tensor, layout: Layout, maps: int | slice, outputs: Tensor | slice
    ) -> Tensor:
        if layout.height > 1:
            every = torch.arange(self.outputs, device=plane.device)
            outputs = every[outputs] // layout.height
        stored = plane[maps, outputs]
        if layout.kind == "plain":
            return unpacked(stored, layout.bits)
        decoders = {"E4M3": formats.from_e4m3, "E2M1": formats.from_e2m1, "E8M0": formats.from_e8m0}
        return decoders[layout.kind](stored)


def unpacked(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Give each number a byte. Each `run` bytes give their lowest bits, then the next lowest."""
    if bits == 8:
        return data
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> low & 2**bits - 1 for low in range(0, 8, bits)], -2).flatten(-3)


def packed(numbers: Tensor, bits: int) -> Tensor:
    data, *others = numbers.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    for index, each in enumerate(others, 1):
        data = data | each << index * bits
    return data


def _grouped(x: Tensor, shared: Tensor) -> Tensor:
    """View a row as one group for each of the shared numbers."""
    return x.unflatten(-1, (shared.shape[-1], -1))


def _product(steps: Tensor | None, scales: Tensor) -> Tensor:
    return scales.float() if steps is None else formats.scaled(steps.float(), scales.float())
