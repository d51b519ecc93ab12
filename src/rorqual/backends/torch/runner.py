"""Queues a program's forward passes: node by node, or for decoding as one CUDA graph."""

import contextlib
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rorqual.backends.sparse import Ngrams
from rorqual.backends.torch.batch import Batch, BatchShape, Indexing
from rorqual.backends.torch.buffers import InputBuffer, upload, upload_ids
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device, Work
from rorqual.backends.torch.engram import NgramTable
from rorqual.backends.torch.kv_copier import PendingLoads
from rorqual.backends.torch.operations import Pass
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import Graph, Node, RowSet, Value, find, row_sets, states_of

log = logging.getLogger(__name__)


class Program:
    """A graph with each node's rows, and the values that can be freed once the node has run."""

    def __init__(
        self, graph: Graph, outputs: Sequence[Value], decoder_replay: bool = False
    ) -> None:
        self.graph, self.outputs, self.states = graph, outputs, states_of(graph)
        self.rows = row_sets(graph, decoder_replay)
        last_use = {value: node for node in graph for value in (*node.values, *node.results)}
        self.spent: dict[Node, list[Value]] = {node: [] for node in graph}
        for value, node in last_use.items():
            if value not in outputs:
                self.spent[node].append(value)


@dataclass
class Progress:
    """How far a pass has come, so that one that runs out of memory can go on from there."""

    done: int = 0  # Nodes.
    values: dict[Value, Any] = field(default_factory=dict)  # Those that are still needed.
    rows: NDArray[np.intp] | None = None  # Its own, while the values are still a larger batch's.

    def of_piece(self, batch: Batch, first: int, count: int) -> "Progress":
        """Give the progress of `count` of its batch's rows, from the `first` on."""
        order, _ = batch.order()
        rows = np.flatnonzero((first <= order) & (order < first + count))
        return Progress(self.done, self.values, rows if self.rows is None else self.rows[rows])

    def gather(self, device: Device) -> None:
        """Copy its own rows out of the values. If memory runs out, nothing has changed."""
        if (rows := self.rows) is not None:
            index = upload_ids(device, rows.tolist())
            self.values = {
                value: None if x is None else x[index[: np.searchsorted(rows, len(x))]]
                for value, x in self.values.items()
            }
            self.rows = None


class ShardedExperts(Protocol):
    """A rank's share of a group's experts. It joins every exchange, even without rows."""

    def begin(self, counts: Sequence[int]) -> None: ...

    def mix(self, view: Pass | None, *arguments: Any) -> Tensor | None: ...


class Runner:
    def __init__(
        self,
        program: Program,
        device: Device,
        weights: Weights,
        cache: Cache,
        graph_rows: int = 0,
        shard: ShardedExperts | None = None,
    ) -> None:
        """Passes of up to `graph_rows` that read every row are captured, if the device can."""
        self._program, self._device, self._weights, self._cache = program, device, weights, cache
        self._shard = shard
        tables = [NgramTable(each) for each in find(Ngrams, program.graph)]
        self.needs_ids = bool(tables)  # On the host, where no token may be a placeholder.
        self._indexing = Indexing(cache, program.graph, tables)
        # The last step's tokens, for which placeholders stand.
        self.carried = torch.zeros(max(graph_rows, 1), dtype=torch.int32, device=device.where)
        self._graph_rows = graph_rows
        self._capture = device.capturing() if graph_rows and not shard else None
        self._graphs: dict[Hashable, tuple[InputBuffer, Work]] = {}
        self._results: list[Tensor] = []  # Every graph leaves its outputs here.
        self._warned = False

    def forward(self, batch: Batch, pending: PendingLoads) -> list[Tensor]:
        """Queue a pass, and give its outputs if any row is read. They last until the next pass."""
        decodes, progress = len(batch.reads) == batch.rows <= self._graph_rows, Progress()
        try:
            images = any(chunk.embeddings for chunk in batch.chunks)
            if self._capture and decodes and not (images or pending):  # A graph cannot wait midway.
                return [each[: batch.rows] for each in self._run_graph(batch)]
            return self.whole(batch, pending, progress)
        except torch.OutOfMemoryError:
            if self._shard:  # The other ranks are in the middle of this pass.
                raise
        if not self._cache.has_recurrent:  # No node has advanced a state, so all can run again.
            progress = Progress()
        # Only here, outside the handler, is the failed pass's memory free again.
        self._make_room()
        return self._in_halves(batch, pending, progress)

    def resolved(self, tokens: Tensor) -> Tensor:
        return torch.where(tokens < 0, self.carried[(~tokens).clamp(min=0)], tokens)

    def whole(self, batch: Batch, pending: PendingLoads, progress: Progress) -> list[Tensor]:
        shape, arrays = self._indexing.lay_out(batch, rounded=False)
        progress.gather(self._device)
        return self._run(shape, upload(self._device, arrays), pending, progress)

    def _in_halves(self, batch: Batch, pending: PendingLoads, progress: Progress) -> list[Tensor]:
        """Finish a pass in pieces, which is exact since no row depends on its batch."""
        if not (halves := batch.halves()):
            return self.whole(batch, pending, progress)
        results = []
        for first, half in zip((0, halves[0].rows), halves, strict=True):
            outputs, own = None, progress.of_piece(batch, first, half.rows)
            with contextlib.suppress(torch.OutOfMemoryError):
                outputs = self.whole(half, pending, own)
            results.append(self._in_halves(half, pending, own) if outputs is None else outputs)
        return [torch.cat(parts) for parts in zip(*filter(None, results), strict=True)]

    def _make_room(self) -> None:
        if not self._warned:
            log.warning("the device is short of memory, so steps run in pieces; lower --memory")
        self._warned = True
        self._device.record_event().synchronize()
        self._graphs.clear()
        self._device.release()  # PyTorch gives nothing back during a capture.
        self._capture = self._capture and self._device.capturing()

    def _run_graph(self, batch: Batch) -> list[Tensor]:
        shape, arrays = self._indexing.lay_out(batch, rounded=True)
        key = (shape, arrays["block tables"].shape)
        if key not in self._graphs:
            self._graphs[key] = self._captured(batch.rehearsal(self._cache))
        buffer, launch = self._graphs[key]
        buffer.fill(arrays)
        launch()
        return self._results

    def _captured(self, batch: Batch) -> tuple[InputBuffer, Work]:
        """Capture a batch's graph, after a warm-up pass that compiles whatever that needs."""
        assert self._capture
        shape, arrays = self._indexing.lay_out(batch, rounded=True)
        buffer = InputBuffer(self._device, arrays)
        outputs = self._run(shape, buffer.fill(arrays), {}, Progress())
        if not self._results:
            self._results = [each.new_empty(self._graph_rows, each.shape[1]) for each in outputs]

        def work() -> None:
            outputs = self._run(shape, buffer.tensors, {}, Progress())
            for room, each in zip(self._results, outputs, strict=True):
                room[: len(each)] = each

        return buffer, self._capture(work)

    def _run(
        self,
        shape: BatchShape,
        inputs: Mapping[str, Tensor],
        pending: PendingLoads,
        progress: Progress,
    ) -> list[Tensor]:
        program, counts = self._program, shape.counts
        inputs = {**inputs, "tokens": self.resolved(inputs["tokens"])}
        shared = (self._device.kernels, self._weights, self._cache, inputs)
        views = [Pass(*shared, counts[rows], shape.longest, rows is RowSet.LATE) for rows in RowSet]
        if self._shard:
            self._shard.begin(counts)
        values, done = progress.values, progress.done
        for node, rows in zip(program.graph[done:], program.rows[done:], strict=True):
            count, out = counts[rows], None
            for event in (event for state in node.states for event in pending.pop(state, ())):
                event.wait()
            arguments = [
                _first(values[each], count) if isinstance(each, Value) else each
                for each in node.arguments
            ]
            if self._shard and node.name == "mix_experts":
                out = self._shard.mix(views[rows] if count else None, *arguments)
            elif count:
                out = getattr(views[rows], node.name)(*arguments)
            for index, result in enumerate(node.results):
                values[result] = out[index] if isinstance(out, tuple) else out
            for value in program.spent[node]:
                del values[value]
            progress.done += 1
        reads = counts[RowSet.READ]
        return [values[each][:reads] for each in program.outputs] if reads else []


def _first(x: Tensor | None, count: int) -> Tensor | None:
    return x if x is None or len(x) == count else x[:count]
