"""A head start computes the tokens that follow a hit, layer by layer, while the hit still loads.

It runs on the engine's thread when no step would, and only over layers that have arrived and passed
their checks, so nothing waits for the store. Like a load, it only fills the cache, and only once
all is sound: the sequence then starts with a longer hit. One that is dropped leaves no trace.
"""

from bisect import bisect_right
from typing import Self, cast

from rorqual.backends.step import Sweeping
from rorqual.engine.connector.pinned import Destination, TransferContext
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Sequence
from rorqual.store.tier_io import Extent

FASTEST_LOAD = 4e9  # Bytes a second, for a tier that has not been timed yet.
_SLOWER_BESIDE_KERNELS = 3  # A load shares their cores.


class HeadStart:
    def __init__(
        self,
        context: TransferContext,
        backend: Sweeping,
        sequence: Sequence,
        stripes: list[range],
        loading: float,
    ) -> None:
        self.backend, self.sequence = backend, sequence
        self.stripes = stripes  # The runs of layers, in the order in which they are loaded.
        self.tokens = range(0)  # Those that it computes, once it has begun.
        self._context, self._loading = context, loading

    @classmethod
    def of(
        cls, context: TransferContext, cost: CostModel, sequence: Sequence, extents: list[Extent]
    ) -> Self | None:
        """Give one for the load of these records, if the engine is idle and would gain by it."""
        store, state, start = context.store, context.state, extents[-1].end * context.page_tokens
        can_begin = sequence.chunk_start(start) == start < sequence.hit_limit
        if state.snapshot_kinds or state.context.tables or not can_begin:
            return None
        stripes = store.stripes(extents, context.backend.limits.swept_layers)
        loading = max(store.seconds_to_load(extents), sum(e.size for e in extents) / FASTEST_LOAD)
        # The prompt's last token then takes a step of its own, which reads the weights again. And a
        # load needs cores too, so only about half of its time can be hidden.
        if len(stripes) == 1 or loading / 2 < cost.fixed:
            return None
        return cls(context, cast(Sweeping, context.backend), sequence, stripes, loading)

    def begin(self, to: Destination, cost: CostModel, seconds: float) -> None:
        """Take tokens that outlast the load, and pages. No stripe takes longer than `seconds`."""
        longest = max(map(len, self.stripes)) / self.stripes[-1].stop
        seconds = min(max(seconds, _SLOWER_BESIDE_KERNELS * self._loading), seconds / longest)
        context, sequence, start = self._context, self.sequence, len(to.tokens)
        room = context.pool.available() * context.page_tokens
        most = min(sequence.hit_limit - start, context.backend.limits.step_tokens, room)
        count = bisect_right(range(1, most + 1), seconds, key=lambda n: cost.chunk(n, start))
        self.tokens = range(start, sequence.chunk_start(start + count))
        if self.tokens:
            to.extend(sequence.tokens[: self.tokens.stop])
            chunk = sequence.chunk(start, self.tokens.stop)
            chunk.pages, chunk.kept = to.pinned.pages, start
            self.backend.begin_sweep(chunk)

    def advance(self, stripes: int) -> None:
        """Compute as far as so many stripes allow."""
        self.backend.sweep(self.stripes[stripes - 1].stop)

    def finish(self) -> None:
        """Compute the rest. Every part of the hit must be in its pages."""
        self.backend.sweep()
        self.sequence.hit_end = min(self.sequence.hit_end, self.tokens.start)
