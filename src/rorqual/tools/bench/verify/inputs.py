"""Random operands for kernels. They are the same on every device, and for every choice of rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.step import Chunk
from rorqual.backends.torch import formats, planning
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.indexing import recurrent_spans
from rorqual.backends.torch.operands import (
    SCALE_BLOCK,
    Heads,
    HeadShape,
    KeyRanges,
    Norm,
    Plan,
    Spans,
    Weight,
)
from rorqual.backends.torch.packing import Packing

# The start of each, and its pending and tentative tokens. With three tokens, the last is the rest
# of a chunk that was cut among its tentative ones.
_RECURRENT_CHUNKS = ((0, 0, 1), (1, 1, 3), (40, 3, 0), (9, 2, 5))


class Inputs:
    def __init__(self, device: Device, count: int, chosen: slice) -> None:
        """Of `count` rows, the kernels see only those `chosen`."""
        self.device, self.count, self._chosen = device, count, chosen
        self.half = torch.float32 if device.narrow == torch.float32 else torch.float16  # Queries.
        self._random = torch.Generator().manual_seed(0)

    def put(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return x.to(self.device.where, dtype, copy=True, memory_format=torch.contiguous_format)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def numbers(self, low: int, end: int, *shape: int) -> Tensor:
        return torch.randint(low, end, shape, generator=self._random, dtype=torch.int32)

    def own(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Keep only the chosen rows."""
        return self.put(x[self._chosen], dtype)

    def rows(self, *shape: int) -> Tensor:
        return self.own(self.noise(self.count, *shape))

    def vector(self, size: int) -> Tensor:
        return self.put(self.noise(size))

    def norm(self, size: int) -> Norm:
        return Norm(self.put(1 + 0.3 * self.noise(size)), 1e-3)

    def angles(self, channels: int) -> Tensor:
        angles = 3 * self.noise(self.count, channels // 2)
        return self.own(torch.cat([angles.cos(), angles.sin()], 1))

    def weight(self, kind: str, maps: int, outputs: int, inputs: int, bias: bool = False) -> Weight:
        """Make a stack of matrices. Types that are joined by "+" share its outputs equally."""
        kinds = kind.split("+")
        self.device.prepare_kernels(kinds)
        packings = (Packing(each, inputs, self.device) for each in kinds)
        parts = tuple(each.random(maps, outputs // len(kinds), self._random) for each in packings)
        return Weight(parts, self.put(self.noise(maps, outputs)) if bias else None)

    def heads(self, pages: int, planes: int, dim: int, kv: str) -> Heads:
        self.device.prepare_kernels(())
        shape = (pages, planes, PAGE_TOKENS)
        if kv == "f16":
            return Heads(self.put(self.noise(*shape, dim), torch.float16), None)
        scales = (1 + self.noise(*shape, -(-dim // SCALE_BLOCK)).abs()) / 128
        codes = self.numbers(-127, 128, *shape, dim)
        return Heads(self.put(codes, torch.int8), self.put(scales, torch.float16))

    def packed(self, form: formats.Form, *shape: int) -> Tensor:
        return self.put(formats.pack(self.noise(*shape), form))

    def ranges(self, chunks: Sequence[range], window: int | None) -> KeyRanges:
        """Make key ranges for these positions. Each chunk has pages of its own, in no order."""
        width = pages_for(chunks) // len(chunks)
        tables = self.noise(len(chunks) * width).argsort().view(-1, width)
        own = (self.put(torch.from_numpy(each), torch.int32) for each in self._keys(chunks, window))
        return KeyRanges(self.put(tables, torch.int32), next(own), next(own), next(own))

    def plan(
        self, chunks: Sequence[range], window: int | None, shape: HeadShape, selected: int = 0
    ) -> Plan:
        """Plan attention over those ranges, or over at most so many `selected` keys of each."""
        owners, begins, ends = self._keys(chunks, window)
        limits = self.device.kernels.plan_limits(shape, len(owners))
        if selected:
            limits, ends = limits._replace(tokens=1), ends.clip(max=selected)
        work, slots = planning.plan(np.bincount(owners), begins, ends, limits)
        arrays = (np.arange(len(owners)), work, slots)
        order, items, places = (self.put(torch.from_numpy(each), torch.int32) for each in arrays)
        return Plan(order, items, places, int(slots[:, 1].sum()))

    def _keys(self, chunks: Sequence[range], window: int | None) -> list[planning.Integers]:
        """Give each chosen row's chunk, and where its keys begin and end."""
        owners = np.arange(len(chunks)).repeat([len(chunk) for chunk in chunks])
        ends = np.concatenate(chunks) + 1
        begins = (ends - window).clip(0) if window else np.zeros_like(ends)
        return [each[self._chosen] for each in (owners, begins, ends)]

    def spans(self, length: int) -> Spans:
        """Make a chunk of `length` tokens for each row. Chunk i has blocks 2i and 2i + 1.

        The second takes a snapshot after two tokens.
        """
        chunks = []
        for index, row in enumerate(range(self.count)[self._chosen]):
            start, pending, tentative = _RECURRENT_CHUNKS[row % len(_RECURRENT_CHUNKS)]
            chunk = Chunk([0] * length, start, pending=pending, tentative=tentative)
            chunk.recurrent_block, chunk.snapshots = 2 * index, {start + 2: 2 * index + 1}
            chunks.append(chunk)
        table, snapshots = map(torch.tensor, recurrent_spans(chunks, len(chunks) + 1))
        owners = torch.arange(len(chunks)).repeat_interleave(length)
        positions = torch.tensor([chunk.start + i for chunk in chunks for i in range(length)])
        arrays = (table, torch.arange(len(owners)), owners, positions, snapshots)
        return Spans(*(self.put(each, torch.int32) for each in arrays))


def pages_for(chunks: Sequence[range]) -> int:
    return len(chunks) * -(-max(chunk.stop for chunk in chunks) // PAGE_TOKENS)
