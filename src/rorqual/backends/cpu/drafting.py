"""A drafter on the CPU: nodes that join the target's steps, and a program of its own."""

from collections.abc import Sequence

import numpy as np

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.cache import Cache
from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.drafts import block_step, read_blocks
from rorqual.backends.ops import Drafter
from rorqual.backends.step import Anchor, DraftBlock
from rorqual.backends.tracer import DrafterGraphs, states_of
from rorqual.core.options import WeightFormat

_WEIGHTS: WeightFormat = "q8"  # Whatever the target's are.
_ROWS = 128  # Of one pass.


class Drafting:
    def __init__(self, drafter: Drafter, graphs: DrafterGraphs, target: Lowering) -> None:
        context = Lowering(_WEIGHTS, target.kv, target.vocab_size, buffers=target.buffers)
        context.lower(graphs.context)
        self._blocks = Lowering(_WEIGHTS, target.kv, target.vocab_size)
        self._blocks.lower(graphs.block)
        self._blocks.draft(graphs.outputs, drafter.markov)
        self._drafter, self.block = drafter, len(drafter.markov.temperatures)
        self.context, self.states = context.nodes, states_of(graphs.context)
        self.packings = list(dict.fromkeys(context.packings + self._blocks.packings))

    def digest(self, weights: Weights) -> bytes:
        return program.digest(self.context + self._blocks.nodes, weights.digest)

    def start(self, weights: Weights, cache: Cache, machine: _native.Machine) -> None:
        shape = (_ROWS, _ROWS, self._blocks.vocab_size)
        built = program.build(self._blocks.nodes, weights.arrays, cache.slices, *shape)
        self._cache = cache
        self._runner = _native.Runner(built, machine, cache.pages, cache.window_pages)

    def run(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        most = _ROWS // self.block
        steps = [self._launch(anchors[i : i + most]) for i in range(0, len(anchors), most)]
        return [block for step in steps for block in self._read(step)]

    def _launch(self, anchors: Sequence[Anchor]) -> _native.Step:
        step = block_step(self._drafter, self.states, anchors, self._cache.drafts_from)
        return self._runner.launch(step)

    def _read(self, step: _native.Step) -> list[DraftBlock]:
        tokens = [result[0] for result in step.wait()[0]]
        return read_blocks(self._drafter, tokens, np.frombuffer(step.emitted()[0], np.float32))
