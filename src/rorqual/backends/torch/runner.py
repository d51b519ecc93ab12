"""Queues a program's forward passes: as one CUDA graph, or node by node."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rorqual.backends.torch.batch import Batch, BatchShape
from rorqual.backends.torch.buffers import upload
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.executor import Executor, Program, Progress, ShardedExperts
from rorqual.backends.torch.graphs import Graphs
from rorqual.backends.torch.indexing import Indexing
from rorqual.backends.torch.kv_copier import PendingLoads
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import RowSet

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        program: Program,
        device: Device,
        weights: Weights,
        cache: Cache,
        shapes: Sequence[BatchShape] = (),
        shard: ShardedExperts | None = None,
        outbox: Sequence[Tensor] = (),
    ) -> None:
        """Passes that fit one of the `shapes` run as CUDA graphs, if the device has those.

        `send` nodes write to the `outbox`, whose last rows are spare, for padding.
        """
        self.outbox = outbox
        self._device, self._cache, self._shard, self._shapes = device, cache, shard, [*shapes]
        self._indexing = Indexing(cache, device.kernels, program.graph, program.rows)
        # On the host, where no token may be a placeholder.
        self.needs_ids = bool(self._indexing.ngram_tables)
        reads = max((shape.counts[RowSet.READ] for shape in shapes), default=1)
        self._executor = Executor(program, device, weights, cache, reads, shard, outbox)
        self.carried, self.resolved = self._executor.carried, self._executor.resolved
        self._graphs = self._new_graphs()
        self._warned = False

    def compile(self) -> None:
        """Compile the kernels of every shape, on all cores."""
        if self._graphs:
            with self._device.compiling():
                for shape in self._shapes:
                    self._graphs.rehearse(shape)

    def capture(self) -> None:
        """Capture every shape now, so that no stream waits for that. The largest sizes the pool."""
        if self._graphs:
            for shape in self._shapes[::-1]:
                try:
                    self._graphs.capture(shape)
                except torch.OutOfMemoryError:  # Such steps are queued node by node.
                    self._shapes.remove(shape)

    def forward(self, batch: Batch, pending: PendingLoads) -> list[Tensor]:
        """Queue a pass, and give its outputs if any row is read. They last until the next pass."""
        progress = Progress()
        with contextlib.suppress(torch.OutOfMemoryError):
            # A graph cannot wait midway for a layer's pages.
            if self._graphs and not pending and (shape := self._graphs.shape_for(batch)):
                return self._graphs.launch(batch, shape)
            return self.whole(batch, pending, progress)
        if not self._cache.has_recurrent:  # No node has advanced a state, so all can run again.
            progress = Progress()
        # Only here, outside the handler, is the failed pass's memory free again.
        self._make_room()
        return self._in_halves(batch, pending, progress)

    def whole(self, batch: Batch, pending: PendingLoads, progress: Progress) -> list[Tensor]:
        arrays = self._indexing.lay_out(batch, batch.shape)
        progress.gather(self._device)
        inputs = upload(self._device, arrays)
        work = partial(self._executor.run, batch.shape, inputs, pending, progress)
        return self._shard.run(batch.shape.counts, work) if self._shard else work()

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
        self._graphs = None
        self._device.release()  # PyTorch gives nothing back during a capture.
        with contextlib.suppress(torch.OutOfMemoryError):
            self._graphs = self._new_graphs()

    def _new_graphs(self) -> Graphs | None:
        if self._shard or not self._shapes or not (capture := self._device.capturing()):
            return None
        return Graphs(self._device, capture, self._indexing, self._executor, self._shapes)
