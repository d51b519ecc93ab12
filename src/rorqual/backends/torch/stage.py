"""A stage of a pipeline on PyTorch: its share of a model's nodes, and of a device's memory."""

import os
from contextlib import nullcontext

import torch

from rorqual.backends.cpu.startup import widths_of
from rorqual.backends.layout import Layout
from rorqual.backends.ops import Matrix, Outputs
from rorqual.backends.pipeline.cuts import Span, segments_of
from rorqual.backends.pipeline.stage import TRIAL_PAGES, TRIAL_STREAMS, Stage, Trial
from rorqual.backends.step import Step
from rorqual.backends.torch import memory
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.drafting import Drafting
from rorqual.backends.torch.executor import Program
from rorqual.backends.torch.graphs import shapes_for
from rorqual.backends.torch.penalties import Penalties
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.steps import Launched
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import Graph, Value, find, states_of
from rorqual.core.options import KvFormat


class TorchStage:
    def __init__(
        self, stage: Stage, device: Device, layout: Layout, kv: KvFormat, vocab_size: int
    ) -> None:
        self._stage, self._device, self._layout = stage, device, layout
        self._kv, self._vocab_size = kv, vocab_size

    def choose_nodes(
        self, graph: Graph, outputs: Outputs[Value], drafting: Drafting | None
    ) -> Graph:
        """Agree with the other stages on this one's layers, and give their graph."""
        context, used = (drafting.context, drafting.used) if drafting else ([], ())
        self._widths, self._logits = widths_of(graph, self._vocab_size), outputs.logits
        segments = segments_of(graph, outputs, context, bool(self._layout.replayed))
        size, drafter = Weights(self._device).size, find(Matrix, used)
        self._span = self._stage.choose_span(segments, self._widths, self._open, size, drafter)
        return self._span.graph(self._widths)

    def outbox(self, rows: int, span: Span | None = None) -> list[torch.Tensor]:
        """Make room for the values that a pass of so many rows sends."""
        widths = [self._widths[each] for each in (span or self._span).outputs]
        return [self._device.zeros(rows + 1, 4 * width).view(torch.float32) for width in widths]

    def cache_bytes(self, own: Layout, wanted: int | None) -> int:
        """Give the size of the whole model's KV cache. Stages may share a device."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        sharers = len(self._stage.sharing(f"{self._device.where} of {visible}"))
        size = memory.cache_bytes(self._device, 1) // sharers
        return self._stage.choose_cache(self._layout, own, size, wanted)

    def _open(self, span: Span) -> Trial:
        """Load a few layers alone. As in serving, a graph spares them the time of launches."""
        device, graph = self._device, span.graph(self._widths)
        (weights := Weights(device)).load(graph)
        layout = self._layout.only(states_of(graph))
        cache = Cache.of(layout, dict.fromkeys(layout.block_bytes, 1), device, self._kv)
        program = Program(graph, [self._logits] if span.is_last else [])
        shapes = shapes_for(graph, TRIAL_STREAMS, TRIAL_STREAMS, TRIAL_PAGES)[-1:]
        outbox = self.outbox(TRIAL_STREAMS, span)
        runner = Runner(program, device, weights, cache, shapes, outbox=outbox)
        penalties = Penalties(device, 0, self._vocab_size)

        def trial(step: Step) -> float:
            launched = Launched(step, device, runner, cache, penalties, {}, None, nullcontext)
            return launched.wait().seconds

        return trial
