"""The planes that rows of one type take on a device, and how they get there."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from rorqual.backends.blocks import BLOCK_TYPES, Array, widen
from rorqual.backends.ops import Dtype
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.operands import SCALE_BLOCK
from rorqual.backends.torch.planes import Layout, Part, Planes
from rorqual.backends.torch.splitting import SPLITS, TABLES, Plane, split

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SLAB_WEIGHTS = 1 << 24  # Rearranged at once, which takes a few bytes for each.


@dataclass(frozen=True)
class Packing:
    dtype: Dtype
    inputs: int
    device: Device

    def size(self, outputs: int) -> int:
        """The bytes of one map."""
        return sum(row.nbytes * outputs // layout.height for row, layout in filter(None, self._row))

    def empty(self, maps: int, outputs: int) -> Part:
        where, table = self.device.where, TABLES.get(self.dtype)

        def allocate(row: torch.Tensor, layout: Layout) -> torch.Tensor:
            return row.new_empty(maps, outputs // layout.height, row.shape[1], device=where)

        planes: list[Any] = [each and allocate(*each) for each in self._row]
        layouts: list[Any] = [each and each.layout for each in self._row]
        levels = torch.tensor(table, dtype=torch.int8).to(where) if table else None
        return Part(self.dtype, Planes(*planes), self._operand, Planes(*layouts), levels)

    def random(self, maps: int, outputs: int, noise: torch.Generator) -> Part:
        """Draw a part whose rows have norms of about 1. It is the same on every device."""
        part = self.empty(maps, outputs)
        if not part.is_packed:
            values = torch.randn(maps, outputs, self.inputs, generator=noise) / self.inputs**0.5
            part.planes.codes.copy_(values.to(FLOATS[self.dtype]))
            return part
        scales = []
        for plane, layout in zip(part.planes, part.layouts, strict=True):
            if plane is not None and plane.is_floating_point():
                scales.append(plane.copy_(torch.randn(plane.shape, generator=noise)))
            elif plane is not None and layout is not None:
                codes = (118, 123) if layout.kind == "E8M0" else (0, 256)
                drawn = torch.randint(*codes, plane.shape, generator=noise, dtype=torch.int32)
                is_nan = (drawn & 0x7F == 0x7F) & (layout.kind == "E4M3")
                plane.copy_(drawn.masked_fill(is_nan, 0))
        # A power of two, which no device would round otherwise.
        factor = (-part.floats(0, slice(1)).norm().log2().round()).exp2()
        for plane in scales:
            plane.copy_(plane.float() * factor)
        return part

    def fill(self, part: Part, index: int, first: int, rows: Array) -> None:
        """Put a tensor's rows into one map of a part, from its output `first` on."""
        count = -(-_SLAB_WEIGHTS // self.inputs // SCALE_BLOCK) * SCALE_BLOCK
        for at in range(0, len(rows), count):
            for plane, made in zip(part.planes, self._planes(rows[at : at + count]), strict=True):
                if plane is not None and made:
                    start = (first + at) // made.layout.height
                    plane[index, start : start + len(made.data)] = made.data

    @property
    def _operand(self) -> torch.dtype:
        # Widened blocks have more digits than BF16, and no more range than float16.
        stored = torch.bfloat16 if self.dtype in SPLITS else FLOATS.get(self.dtype, torch.float16)
        return self.device.operand(stored)

    @property
    def _row(self) -> Planes[Plane]:
        """The planes of one row, for their types and widths."""
        if self.dtype in SPLITS:
            return _packed_row(self.dtype, self.inputs)
        return Planes(Plane(torch.empty(1, self.inputs, dtype=self._operand), Layout()))

    def _planes(self, rows: Array) -> Planes[Plane]:
        if self.dtype in SPLITS:
            return split(rows, self.dtype, self.device.where)
        floats = widen(rows, self.dtype) if self.dtype in BLOCK_TYPES else rows
        return Planes(Plane(as_torch(floats), Layout()))


@cache
def _packed_row(dtype: Dtype, inputs: int) -> Planes[Plane]:
    blocks = np.zeros((1, inputs // BLOCK_TYPES[dtype].weights), BLOCK_TYPES[dtype].dtype)
    return split(blocks, dtype, torch.device("cpu"))


def as_torch(array: Array) -> torch.Tensor:
    array = np.require(array, requirements=["C", "A", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
