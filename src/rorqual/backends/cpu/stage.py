"""A stage of a pipeline on the CPU: its share of a model's lowered nodes."""

from collections.abc import Mapping
from dataclasses import dataclass

from rorqual.backends.cpu import _native, program, startup
from rorqual.backends.cpu.cache import Cache
from rorqual.backends.cpu.drafting import Drafting
from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.cpu.packing import Bytes, Packing
from rorqual.backends.layout import Layout
from rorqual.backends.pipeline.cuts import Span
from rorqual.backends.pipeline.stage import TRIAL_STREAMS, Stage, Trial
from rorqual.backends.tracer import Value, states_of


@dataclass(frozen=True)
class CpuStage:
    """Every stage maps all the packed weights, and reads only its own into memory."""

    stage: Stage
    whole: Lowering
    logits: Value
    layout: Layout

    def choose_span(
        self,
        segments: list[Span],
        arrays: Mapping[Packing, Bytes],
        machine: _native.Machine,
        drafting: Drafting | None,
    ) -> Span:
        def open_span(span: Span) -> Trial:
            layout = self.layout.only(states_of(span.nodes))
            cache = Cache(layout, dict.fromkeys(layout.block_bytes, 1))
            shape = (TRIAL_STREAMS, TRIAL_STREAMS, self.whole.vocab_size)
            built = program.build(self.lower(span).nodes, arrays, cache.slices, *shape)
            pools = (cache.pages, cache.window_pages, cache.recurrent)
            runner = _native.Runner(built, machine, *pools)
            return lambda step: runner.launch(step).wait()[1]

        sizes = {each.matrix: each.size for each in arrays}
        matrices = [each.matrix for each in drafting.used] if drafting else []
        return self.stage.choose_span(
            segments, self.whole.widths, open_span, sizes.__getitem__, matrices
        )

    def lower(self, span: Span) -> Lowering:
        whole = self.whole
        own = Lowering(whole.weights, whole.kv, whole.vocab_size, target=whole)
        own.lower(span.graph(whole.widths))
        if span.is_last:
            own.sample(self.logits)
        return own

    def share_memory(self, own: Layout, wanted: int | None) -> tuple[int, bool]:
        """Give the bytes of the whole model's KV cache, and whether the weights fit beside it."""
        neighbours = self.stage.sharing("cpu")
        weight_bytes = sum(self.stage.held_bytes[each] for each in neighbours)
        size, fit = startup.share_memory(weight_bytes, wanted and wanted * len(neighbours))
        return self.stage.choose_cache(self.layout, own, size // len(neighbours), wanted), fit
