"""Queues a program's nodes on the device, one by one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rorqual.backends.torch.batch import Batch, BatchShape
from rorqual.backends.torch.buffers import upload_ids
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kv_copier import PendingLoads
from rorqual.backends.torch.operations import Pass
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import Graph, Node, RowSet, Value, row_sets, states_of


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
        rows = np.flatnonzero((first <= batch.order) & (batch.order < first + count))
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
    """A rank's share of a group's experts."""

    def run(self, counts: Sequence[int], work: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Queue a pass with so many rows in each `RowSet`, as this rank's part in a round."""

    def mix(self, view: Pass, *arguments: Any) -> Tensor:
        """Do what `Pass.mix_experts` does, within `run`."""


class Executor:
    def __init__(
        self,
        program: Program,
        device: Device,
        weights: Weights,
        cache: Cache,
        reads: int,
        shard: ShardedExperts | None,
        outbox: Sequence[Tensor] = (),
    ) -> None:
        self._program, self._device, self._weights, self._cache = program, device, weights, cache
        self._shard = shard
        self._outbox = {f"outbox {index}": each for index, each in enumerate(outbox)}
        # The last step's tokens, for which placeholders stand.
        self.carried = torch.zeros(reads, dtype=torch.int32, device=device.where)

    def resolved(self, tokens: Tensor) -> Tensor:
        sampled = self.carried.index_select(0, tokens.bitwise_not().clamp_min_(0).view(-1))
        return torch.where(tokens < 0, sampled.view_as(tokens), tokens)

    def run(
        self,
        shape: BatchShape,
        inputs: Mapping[str, Tensor],
        pending: PendingLoads,
        progress: Progress,
    ) -> list[Tensor]:
        program, counts = self._program, shape.counts
        inputs = {**inputs, **self._outbox, "tokens": self.resolved(inputs["tokens"])}
        shared = (self._device.kernels, self._weights, self._cache, inputs)
        views = [Pass(*shared, counts[rows], rows is RowSet.LATE) for rows in RowSet]
        values, done = progress.values, progress.done
        for node, rows in zip(program.graph[done:], program.rows[done:], strict=True):
            count, out = counts[rows], None
            for event in (event for state in node.states for event in pending.pop(state, ())):
                event.wait()
            arguments = [
                _first(values[each], count) if isinstance(each, Value) else each
                for each in node.arguments
            ]
            if count and self._shard and node.name == "mix_experts":
                out = self._shard.mix(views[rows], *arguments)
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
