"""A drafter on the CPU: nodes that join the target's steps, and a program of its own."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.cache import Cache
from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.drafts import block_size, block_step, draft_in_turn, read_blocks
from rorqual.backends.ops import BlockDrafter, Drafter
from rorqual.backends.step import Anchor, DraftBlock, Step
from rorqual.backends.tracer import DrafterGraphs, states_of
from rorqual.core.events import Token
from rorqual.core.options import WeightFormat

_WEIGHTS: WeightFormat = "q8"  # Whatever the target's are.
_ROWS = 128  # Of one pass.


class Drafting:
    def __init__(self, drafter: Drafter, graphs: DrafterGraphs, target: Lowering) -> None:
        context, self._own = (
            Lowering(_WEIGHTS, target.kv, target.vocab_size, target=target) for _ in range(2)
        )
        context.lower(graphs.context)
        self._own.lower(graphs.block)
        if isinstance(drafter, BlockDrafter):
            self._own.draft(graphs.outputs, drafter.markov)
        else:
            self._own.sample(graphs.outputs.logits)
        self._drafter, self.block = drafter, block_size(drafter)
        self.context, self.states = context.nodes, states_of(graphs.context)
        self.used = list(dict.fromkeys(context.packings + self._own.packings))
        shared = set(target.packings)
        self.packings = [each for each in self.used if each not in shared]

    def digest(self, weights: Weights) -> bytes:
        return program.digest(self.context + self._own.nodes, weights.digest)

    def start(
        self, arrays: Mapping[Packing, NDArray[np.uint8]], cache: Cache, machine: _native.Machine
    ) -> None:
        shape = (_ROWS, _ROWS, self._own.vocab_size)
        built = program.build(self._own.nodes, arrays, cache.slices, *shape)
        self._drafts_from = cache.drafts_from
        self._runner = _native.Runner(built, machine, cache.pages, cache.window_pages)

    def run(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        if not isinstance(drafter := self._drafter, BlockDrafter):
            return draft_in_turn(anchors, self._drafts_from, self._sample)
        most, blocks = _ROWS // self.block, []
        some = (anchors[i : i + most] for i in range(0, len(anchors), most))
        steps = [block_step(drafter, self.states, each, self._drafts_from) for each in some]
        for step in list(map(self._runner.launch, steps)):
            tokens = [result[0] for result in step.wait()[0]]
            blocks += read_blocks(drafter, tokens, np.frombuffer(step.emitted()[0], np.float32))
        return blocks

    def _sample(self, step: Step) -> list[Token]:
        return [Token(*result) for result in self._runner.launch(step).wait()[0]]
