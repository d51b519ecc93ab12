"""The form that each of a checkpoint's matrices takes in memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.blocks import BLOCK_TYPES, read_finite
from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import PANEL, Format
from rorqual.backends.ops import Matrix, Tensor
from rorqual.core.errors import StartupError

Bytes = NDArray[np.uint8]

_SLAB_ELEMENTS = 1 << 20  # Of floats, rearranged at once: small enough to stay in the cache.


@dataclass(frozen=True)
class _Run:
    """Parts of a matrix that are stored alike, and whose panels follow each other."""

    parts: tuple[Tensor, ...]
    stored: Format
    format: Format
    sections: int  # Padded to whole panels one by one: gate and up, if it holds both.

    @property
    def outputs(self) -> int:
        return sum(part.shape[-2] for part in self.parts) // self.sections

    @property
    def panel_count(self) -> int:
        """The number of panels in each expert."""
        return self.sections * _padded(self.outputs) // PANEL

    @property
    def panel_bytes(self) -> int:
        return _native.panel_bytes(self.format, self.parts[0].shape[-1])

    def pack(self, isa: str, out: Bytes) -> None:
        """Fill `out`, which has a row for each expert."""
        parts = [read_finite(part) for part in self.parts]
        if self.stored is Format.F32:
            parts = [part.astype(np.float32, copy=False) for part in parts]
        elif self.stored in (Format.F16, Format.BF16):
            parts = [part.view(np.uint16) for part in parts]
        if self.outputs % PANEL or any(part.shape[-2] % PANEL for part in self.parts):
            parts = [_in_panels(np.concatenate(parts, axis=-2), self.outputs)]
        stacks = [part.reshape(len(out), -1, PANEL, part.shape[-1]) for part in parts]
        count = max(1, _SLAB_ELEMENTS // (PANEL * self.parts[0].shape[-1]))
        for expert, left in enumerate(out):
            for stack in stacks:
                for first in range(0, stack.shape[1], count):
                    rows = stack[expert, first : first + count]
                    panels, left = np.split(left, [len(rows) * self.panel_bytes])
                    self._convert(rows, isa, panels)

    def _convert(self, rows: NDArray[Any], isa: str, panels: Bytes) -> None:
        dtype, inputs = self.parts[0].dtype, self.parts[0].shape[-1]
        if dtype in BLOCK_TYPES:
            return _native.pack_blocks(dtype, _as_bytes(rows), inputs, panels)
        floats = _as_bytes(_pad(rows, axis=2).transpose(0, 2, 1))
        if self.format is self.stored:
            return np.copyto(panels, floats)
        return _native.quantize_panels(isa, self.stored, floats, inputs, self.format, panels)


@dataclass(frozen=True)
class Packing:
    matrix: Matrix
    target: Format | None  # What float weights are quantised to. The others stay as they are.
    gated: bool = False

    @property
    def outputs(self) -> int:
        return self.matrix.outputs // 2 if self.gated else self.matrix.outputs

    @property
    def formats(self) -> list[Format]:
        """The format of each of an expert's panels."""
        return [run.format for run in self._runs for _ in range(run.panel_count)]

    @property
    def size(self) -> int:
        return self.matrix.experts * sum(run.panel_count * run.panel_bytes for run in self._runs)

    @property
    def layout(self) -> str:
        runs = [(run.format.name, run.panel_count) for run in self._runs]
        return f"{runs} {self.matrix.experts} {self.outputs} {self.matrix.inputs} {self.gated}"

    @cached_property
    def reads_blocks(self) -> frozenset[bool]:
        """The forms of input that it takes: True for 8-bit blocks, and False for floats."""
        return frozenset(_native.is_integer(run.format) for run in self._runs)

    def describe(self) -> str:
        return f"{[(part.name, part.shape) for part in self.matrix.parts]} {self.layout}"

    def pieces(self) -> list["Packing"]:
        """Split it into parts that pack to the same bytes, as all experts may not fit at once."""
        items = [part.item for part in self.matrix.parts if part.item]
        if len(items) < len(self.matrix.parts):
            return [self]
        experts = (tuple(item(index) for item in items) for index in range(self.matrix.experts))
        return [replace(self, matrix=Matrix(parts)) for parts in experts]

    def pack(self, isa: str, out: Bytes | None = None) -> Bytes:
        out = np.empty(self.size, np.uint8) if out is None else out
        left = packed = out.reshape(self.matrix.experts, -1)
        for run in self._runs:
            panels, left = np.split(left, [run.panel_count * run.panel_bytes], axis=1)
            run.pack(isa, panels)
        return packed.reshape(-1)

    def bias(self) -> NDArray[np.float32]:
        if not self.matrix.biases:
            return np.empty(0, np.float32)
        parts = [read_finite(part).astype(np.float32) for part in self.matrix.biases]
        return _in_panels(np.concatenate(parts, axis=-1)[..., None], self.outputs).reshape(-1)

    @cached_property
    def _runs(self) -> list[_Run]:
        by_type = groupby(self.matrix.parts, lambda part: part.dtype in BLOCK_TYPES and part.dtype)
        groups = [tuple(parts) for _, parts in by_type]
        runs = []
        for parts in groups:
            if parts[0].dtype in BLOCK_TYPES:
                stored = format = _native.format_of(parts[0].dtype)
                set_codebook(format)
            else:
                names = {part.dtype for part in parts}
                stored = Format[names.pop()] if len(names) == 1 else Format.F32
                format = self.target or stored
            runs.append(_Run(parts, stored, format, 1 + (self.gated and len(groups) == 1)))
        for run in runs[:-1]:
            if run.outputs % PANEL and not self.gated:
                raise StartupError(
                    f"tensor {run.parts[-1].name} has {run.outputs} rows, not a multiple of "
                    f"{PANEL}, so it must have the type of the tensors that it is stacked with"
                )
        return runs


def set_codebook(format: Format) -> None:
    """Give the kernels the format's codebook, if it has one, as the `gguf` package holds it."""
    if _native.lacks_codebook(format):
        from gguf import quants  # Most starts do without it.

        kind = getattr(quants, format.name)
        kind.init_grid()
        numbers = np.searchsorted(kind.grid_map, kind.grid.reshape(-1))
        _native.set_codebook(format, numbers.astype(np.uint8))


def _as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _in_panels(rows: NDArray[Any], outputs: int) -> NDArray[Any]:
    """Reshape [..., n * outputs, width] as [panels, PANEL, width]."""
    width = rows.shape[-1]
    return _pad(rows.reshape(-1, outputs, width), axis=1).reshape(-1, PANEL, width)


def _padded(size: int) -> int:
    return size + -size % PANEL


def _pad(array: NDArray[Any], axis: int) -> NDArray[Any]:
    shape = list(array.shape)
    shape[axis] = -shape[axis] % PANEL
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis) if shape[axis] else array
