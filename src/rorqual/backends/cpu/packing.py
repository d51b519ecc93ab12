"""Rearranging a checkpoint's matrices into the panels of csrc/kernels/formats.h."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import PANEL, Format
from rorqual.backends.ops import Matrix

_SLAB_ELEMENTS = 1 << 20  # Transposed at once: small enough to stay in the cache.


@dataclass(frozen=True)
class Packing:
    """A matrix, and the form that it takes in memory."""

    matrix: Matrix
    quantized: bool
    gated: bool = False

    @property
    def stored_format(self) -> Format:
        dtypes = {part.dtype for part in self.matrix.parts}
        return Format[dtypes.pop()] if len(dtypes) == 1 else Format.F32

    @property
    def format(self) -> Format:
        return Format.Q8 if self.quantized else self.stored_format

    @property
    def outputs(self) -> int:
        return self.matrix.outputs // (1 + self.gated)

    @property
    def size(self) -> int:
        panels = self.matrix.experts * (1 + self.gated) * _padded(self.outputs) // PANEL
        return panels * _native.panel_bytes(self.format, self.matrix.inputs)

    def describe(self) -> str:
        parts = [(part.name, part.shape) for part in self.matrix.parts]
        return f"{parts} {self.format.name} {self.gated}"

    def pack(self, isa: str) -> NDArray[np.uint8]:
        inputs = self.matrix.inputs
        element = np.float32 if self.stored_format is Format.F32 else np.uint16
        parts = [part.read() for part in self.matrix.parts]
        parts = [p.astype(element) if element is np.float32 else p.view(element) for p in parts]
        panels = self._panels(np.concatenate(parts, axis=-2) if len(parts) > 1 else parts[0])
        packed = np.empty((len(panels), self.size // len(panels)), np.uint8)
        count = max(1, _SLAB_ELEMENTS // panels[0].size)
        for first in range(0, len(panels), count):
            slab = _pad(panels[first : first + count], axis=2).transpose(0, 2, 1)
            stored = np.ascontiguousarray(slab).reshape(-1).view(np.uint8)
            out = packed[first : first + count].reshape(-1)
            if self.quantized:
                _native.quantize_panels(isa, self.stored_format, stored, inputs, out)
            else:
                out[:] = stored
        return packed.reshape(-1)

    def bias(self) -> NDArray[np.float32]:
        if not self.matrix.biases:
            return np.empty(0, np.float32)
        parts = [part.read().astype(np.float32) for part in self.matrix.biases]
        return self._panels(np.concatenate(parts)[:, None]).reshape(-1)

    def _panels(self, rows: NDArray[Any]) -> NDArray[Any]:
        """[..., outputs, inputs] as [panels, PANEL, inputs]. Gate and up are padded apart."""
        inputs = rows.shape[-1]
        return _pad(rows.reshape(-1, self.outputs, inputs), axis=1).reshape(-1, PANEL, inputs)


def _padded(size: int) -> int:
    return size + -size % PANEL


def _pad(array: NDArray[Any], axis: int) -> NDArray[Any]:
    missing = _padded(array.shape[axis]) - array.shape[axis]
    widths = [(0, missing * (i == axis)) for i in range(array.ndim)]
    return np.pad(array, widths) if missing else array
