"""A drafter on the CPU: nodes that join the target's steps, and a program of its own."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.cache import Cache
from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.drafts import (
    SmallVocabulary,
    block_size,
    block_step,
    draft_in_turn,
    read_blocks,
)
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
        self._of_blocks = drafter if isinstance(drafter, BlockDrafter) else None  # A slow test.
        self.block = block_size(drafter)
        self._vocabulary = SmallVocabulary(drafter, target.vocab_size)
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
        built = program.build(self._own.nodes, arrays, cache.slices, *shape, drafts=True)
        self._drafts_from = cache.drafts_from
        self._runner = _native.Runner(built, machine, cache.pages, cache.window_pages)

    def run(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        if not (drafter := self._of_blocks):
            return draft_in_turn(anchors, self._drafts_from, self._sample)
        most, blocks = _ROWS // self.block, []
        some = (anchors[i : i + most] for i in range(0, len(anchors), most))
        for step in [
            self._launch(block_step(drafter, self.states, each, self._drafts_from), each)
            for each in some
        ]:
            tokens = [result[0] for result in step.wait()[0]]
            blocks += read_blocks(drafter, tokens, memoryview(step.emitted()[0]).cast("f"))
        return blocks

    def _sample(self, step: Step, anchors: Sequence[Anchor]) -> list[Token]:
        return [Token(*result) for result in self._launch(step, anchors).wait()[0]]

    def _launch(self, step: Step, anchors: Sequence[Anchor]) -> _native.Step:
        """Launch a chunk for each anchor. Masks hold it to the small vocabulary, as a grammar's."""
        for request in step.logits_requests:
            request.masked = True
        launched, masks = self._runner.launch(step), []
        for anchor, chunk in zip(anchors, step.chunks, strict=True):
            mask = np.packbits(self._vocabulary.of(anchor), bitorder="little").tobytes()
            masks += [mask] * len(chunk.tokens)
        launched.allow(masks)
        return launched
