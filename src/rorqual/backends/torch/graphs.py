"""CUDA graphs of a program's passes. A batch is padded to one of a few shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rorqual.backends.torch.batch import NOTHING, Batch, BatchShape
from rorqual.backends.torch.buffers import InputBuffer, upload_into
from rorqual.backends.torch.device import Capture, Device, Work
from rorqual.backends.torch.executor import Executor, Progress
from rorqual.backends.torch.indexing import Arrays, Indexing
from rorqual.backends.tracer import Graph, RowSet

_SMALL = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
_TILE = 128  # Larger passes grow by a product's tile.
_FEW_READS = 16
_SEARCHES = ("select", "select_blocks")  # Their work grows with the width of the block tables.
_SEARCHING_ROWS, _LEAST_PAGES = (1, 4, 8, 16, 32, 64, 128, 256), 64


def shapes_for(graph: Graph, tokens: int, reads: int, pages: int) -> list[BatchShape]:
    """List the shapes for passes up to these sizes, the cheapest first."""

    def shape(rows: int, read: int, width: int) -> BatchShape:
        return BatchShape((min(read, rows), rows, rows), min(read, rows), width)

    if any(node.name in _SEARCHES for node in graph):
        widths = [*(w for i in range(5) if (w := _LEAST_PAGES << 2 * i) < pages), pages]
        return [shape(n, reads, width) for n in _SEARCHING_ROWS if n <= tokens for width in widths]
    return [
        shape(rows, read, pages)
        for rows in (*_SMALL, *range(2 * _TILE, tokens + 1, _TILE))
        for read in ((_FEW_READS, reads) if rows >= _TILE and tokens > reads else (reads,))
        if rows <= tokens
    ]


class Graphs:
    """They all read one pair of block tables, and leave their outputs in one place."""

    def __init__(
        self,
        device: Device,
        capture: Capture,
        indexing: Indexing,
        executor: Executor,
        shapes: Sequence[BatchShape],
    ) -> None:
        self._device, self._capture, self._indexing = device, capture, indexing
        self._executor, self._shapes = executor, shapes
        self._graphs: dict[BatchShape, tuple[InputBuffer, Work]] = {}
        size = max((shape.chunks + 1) * shape.pages for shape in shapes)
        whole = {
            n: torch.zeros(size, dtype=torch.int32, device=device.where) for n in indexing.tables
        }
        self._tables = {
            shape: {
                name: each[: (shape.chunks + 1) * shape.pages].view(-1, shape.pages)
                for name, each in whole.items()
            }
            for shape in shapes
        }
        self._results: list[Tensor] = []

    def shape_for(self, batch: Batch) -> BatchShape | None:
        if batch.has_images:
            return None
        return next((shape for shape in self._shapes if shape.holds(batch.shape)), None)

    def launch(self, batch: Batch, shape: BatchShape) -> list[Tensor]:
        buffer, launch = self._graphs.get(shape) or self.capture(shape)
        self._send(self._indexing.lay_out(batch, shape), shape, buffer)
        launch()
        return [each[: len(batch.reads)] for each in self._results] if batch.reads else []

    def rehearse(self, shape: BatchShape) -> tuple[InputBuffer, list[Tensor]]:
        """Run a pass of nothing but padding, which leaves no trace in the cache."""
        arrays = self._indexing.lay_out(NOTHING, shape)
        others = {name: each for name, each in arrays.items() if name not in self._tables[shape]}
        buffer = InputBuffer(self._device, others)
        self._send(arrays, shape, buffer)
        return buffer, self._run(shape, buffer)

    def capture(self, shape: BatchShape) -> tuple[InputBuffer, Work]:
        buffer, outputs = self.rehearse(shape)  # It loads whatever the pass needs.
        if not self._results:
            reads = max(each.counts[RowSet.READ] for each in self._shapes)
            self._results = [each.new_empty(reads, each.shape[1]) for each in outputs]

        def work() -> None:
            outputs = self._run(shape, buffer)
            for room, each in zip(self._results, outputs, strict=True):
                room[: len(each)] = each

        self._graphs[shape] = buffer, self._capture(work)
        return self._graphs[shape]

    def _run(self, shape: BatchShape, buffer: InputBuffer) -> list[Tensor]:
        return self._executor.run(shape, buffer.tensors | self._tables[shape], {}, Progress())

    def _send(self, arrays: Arrays, shape: BatchShape, buffer: InputBuffer) -> None:
        for name, table in self._tables[shape].items():
            height, width = arrays[name].shape  # No kernel reads what lies beyond.
            upload_into(self._device, arrays.pop(name), table[:height, :width])
        buffer.fill(arrays)
