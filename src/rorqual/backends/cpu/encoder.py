"""Runs an encoder, such as a vision tower, beside the engine's steps, on the same threads."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from blake3 import blake3

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.cache import slice_bytes
from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.layout import encoder_chunks
from rorqual.backends.ops import Attention
from rorqual.backends.step import Floats, Step
from rorqual.backends.tracer import states_of

_SLICE_SECONDS = 0.06  # How long a decode step may wait for the encoder.


class CpuEncoderRunner:
    def __init__(
        self,
        lowering: Lowering,
        weights: Weights,
        machine: _native.Machine,
        rows: int,
        causal: bool,
        version: int,
        check_files: Callable[[], None],
    ) -> None:
        nodes, attentions = lowering.nodes, states_of(lowering.nodes)
        self.numerics_id = blake3(
            f"cpu {version} {causal}".encode() + program.digest(nodes, weights.digest)
        ).hexdigest(16)
        if not all(isinstance(each, Attention) for each in attentions):
            raise ValueError("an encoder has only plain attention")
        # A layer's keys are of no use once it is done, so all layers take the same slice.
        slices = {each: _native.Slice(each.window or 0, 0) for each in attentions}
        page_bytes = max((slice_bytes(each, lowering.kv) for each in attentions), default=64)
        pages = _native.Pages(-(-rows // _native.PAGE_TOKENS), page_bytes)
        tables = (node.arguments[1].matrix.outputs for node in nodes if node.name == "embed")
        ids = min(tables, default=rows + 1)  # Without a table, an id can only be a grid's width.
        built = program.build(nodes, weights.arrays, slices, rows, 1, ids)
        self._runner = _native.Runner(built, machine, pages, pages)
        self._causal, self._check_files = causal, check_files
        self._lock = threading.Lock()

    def run(
        self, tokens: Sequence[int], embeddings: Floats | None = None, lengths: Sequence[int] = ()
    ) -> list[Floats]:
        floats = None if embeddings is None else np.ascontiguousarray(embeddings, np.float32)
        step = Step(encoder_chunks(tokens, floats, lengths, self._causal))
        with self._lock:
            self._check_files()
            outputs = self._runner.run_in_slices(step, _SLICE_SECONDS)
        self._check_files()
        return [np.frombuffer(each, np.float32).reshape(len(tokens), -1) for each in outputs]
