"""A network that runs beside the engine's steps, on the same threads."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from blake3 import blake3

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.cache import slice_bytes
from rorqual.backends.cpu.calls import Call
from rorqual.backends.cpu.panels import BLOCK
from rorqual.backends.cpu.recording import Recording
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.ops import Attention
from rorqual.backends.step import Chunk, Floats, Step

_SLICE_SECONDS = 0.06  # How long a stream may wait for it.


def attend_in_bytes(recording: Recording) -> None:
    """Give plain attention the precision of 8-bit products, and so their speed."""
    for index, call in enumerate(recording.calls):
        for attention in (each for each in call.arguments if isinstance(each, Attention)):
            heads, dim, scale = attention.heads, attention.head_dim, attention.scale
            plain = Attention(heads, heads, dim, scale, rope=None)
            if dim % BLOCK == 0 and vars(attention) == vars(plain):
                arguments = (*call.arguments[:2], heads, scale)
                recording.calls[index] = Call("attend_in_bytes", arguments, call.out)


class CpuStage:
    def __init__(
        self,
        recording: Recording,
        weights: Weights,
        machine: _native.Machine,
        rows: int,
        causal: bool,
        version: int,
        check_files: Callable[[], None],
    ) -> None:
        calls, attentions = recording.calls, recording.states
        self.numerics_id = blake3(
            f"cpu {version} {causal}".encode() + program.digest(calls, weights.digest)
        ).hexdigest(16)
        if not all(isinstance(each, Attention) for each in attentions):
            raise ValueError("a stage has only plain attention")
        # A layer's keys are of no use once it is done, so all layers take the same slice.
        slices = {each: _native.Slice(each.window or 0, 0) for each in attentions}
        page_bytes = max((slice_bytes(each, recording.kv) for each in attentions), default=64)
        self._pages = list(range(-(-rows // _native.PAGE_TOKENS)))
        pages = _native.Pages(len(self._pages), page_bytes)
        tables = (p.outputs for c in calls if c.name == "embed" for p in c.packings)
        ids = min(tables, default=rows + 1)  # Without a table, an id can only be a grid's width.
        built = program.build(calls, weights.arrays, slices, rows, 1, ids)
        self._runner = _native.Runner(built, machine, pages, pages)
        self._causal, self._check_files = causal, check_files
        self._last_given = max((i for i, c in enumerate(calls) if c.name == "given"), default=-1)
        self._seconds_per_row = [float("inf")] * len(calls)  # Of each operation, when it last ran.
        self._lock = threading.Lock()

    def run(self, tokens: Sequence[int], given: Floats | None = None) -> list[Floats]:
        rows = {} if given is None else dict(enumerate(np.ascontiguousarray(given, np.float32)))
        chunk = Chunk(list(tokens), 0, self._pages, self._pages, mutual=not self._causal)
        outputs: list[bytearray] = []
        with self._lock:
            self._check_files()
            first = 0
            while first < len(self._seconds_per_row):
                end = self._end_of_slice(first, len(tokens))
                chunk.given = rows if first <= self._last_given else {}
                step = self._runner.launch(Step([chunk]), first, end)
                self._seconds_per_row[first:end] = [each / len(tokens) for each in step.profile()]
                outputs += step.emitted()
                first = end
        self._check_files()
        return [np.frombuffer(each, np.float32).reshape(len(tokens), -1) for each in outputs]

    def _end_of_slice(self, first: int, rows: int) -> int:
        seconds = rows * np.cumsum(self._seconds_per_row[first:])
        return first + max(1, int(np.searchsorted(seconds, _SLICE_SECONDS)))
