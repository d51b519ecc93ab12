"""A drafter on the CPU: calls that join the target's steps, and a program of its own."""

from collections.abc import Sequence

import numpy as np

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.cache import Cache
from rorqual.backends.cpu.recording import Recording
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.drafts import block_step, read_blocks
from rorqual.backends.ops import Drafter
from rorqual.backends.step import Anchor, DraftBlock

_ROWS = 128  # Of one pass.


class Drafting:
    def __init__(self, drafter: Drafter, target: Recording) -> None:
        [table] = next(call.packings for call in target.calls if call.name == "embed")
        drafter.check(table.matrix, len(target.layers))
        self.block = len(drafter.markov.temperatures)
        self._drafter = drafter
        self.context = Recording("q8", target.kv, target.vocab_size)
        drafter.remember(self.context, target.layers)
        self._blocks = Recording("q8", target.kv, target.vocab_size)
        outputs = drafter.forward(self._blocks)
        self._blocks.draft(outputs.logits, outputs.final, drafter.markov)
        self._states = self.context.states
        self.packings = list(dict.fromkeys(self.context.packings + self._blocks.packings))

    def digest(self, weights: Weights) -> bytes:
        return program.digest(self.context.calls + self._blocks.calls, weights.digest)

    def start(self, weights: Weights, cache: Cache, machine: _native.Machine) -> None:
        shape = (_ROWS, _ROWS, self._blocks.vocab_size)
        built = program.build(self._blocks.calls, weights.arrays, cache.slices, *shape)
        self._cache = cache
        self._runner = _native.Runner(built, machine, cache.pages, cache.window_pages)

    def run(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        most = _ROWS // self.block
        steps = [self._launch(anchors[i : i + most]) for i in range(0, len(anchors), most)]
        return [block for step in steps for block in self._read(step)]

    def _launch(self, anchors: Sequence[Anchor]) -> _native.Step:
        step = block_step(self._drafter, self._states, anchors, self._cache.drafts_from)
        return self._runner.launch(step)

    def _read(self, step: _native.Step) -> list[DraftBlock]:
        tokens = [result[0] for result in step.wait()[0]]
        return read_blocks(self._drafter, tokens, np.frombuffer(step.emitted()[0], np.float32))
