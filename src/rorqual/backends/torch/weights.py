"""A checkpoint's tensors on the device. All but the rarest quantised types stay packed."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from itertools import groupby

import numpy as np
import torch
from blake3 import blake3

from rorqual.backends.blocks import Array, read_finite
from rorqual.backends.integrity import MappedFile
from rorqual.backends.layout import State
from rorqual.backends.ops import Matrix, Tensor
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.operands import Weight
from rorqual.backends.torch.packing import FLOATS, Packing, as_torch
from rorqual.backends.tracer import Value, find, walk
from rorqual.core.errors import StartupError
from rorqual.util import host

_READERS = 8  # Each holds a matrix, or one expert's, on the host.


class Weights:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._loaded: dict[Hashable, torch.Tensor] = {}
        self._matrices: dict[Matrix, Weight] = {}
        self._digests: dict[Tensor, bytes] = {}
        # Of each map of the tensors that are read again later: vectors, and experts that move.
        self._map_digests: dict[tuple[Tensor, int], bytes] = {}

    def __getitem__(self, matrix: Matrix) -> Weight:
        return self._matrices[matrix]

    def vector(self, tensor: Tensor) -> torch.Tensor:
        return self.constant(tensor, lambda: self.floats(tensor).reshape(-1))

    def floats(self, tensor: Tensor) -> Array:
        """Read a small tensor, and refuse it if it is no longer the one that was digested."""
        maps = list(self._pieces(tensor, _maps_of(tensor)))
        return np.array(maps, np.float32).reshape(tensor.shape)

    def constant(self, key: Hashable, make: Callable[[], Array]) -> torch.Tensor:
        """Give a constant on the device. It is made at first use, in the trial step at start."""
        if key not in self._loaded:
            self._loaded[key] = as_torch(make()).to(self._device.where)
        return self._loaded[key]

    def size(self, matrix: Matrix) -> int:
        sizes = (packing.size(_outputs(run)) for packing, run in self._runs(matrix))
        return matrix.experts * sum(sizes)

    def load(self, used: object, without: Collection[Matrix] = ()) -> None:
        """Load every matrix within some graphs."""
        matrices = find(Matrix, used)
        self._device.prepare_kernels(part.dtype for m in matrices for part in m.parts)
        new = [m for m in matrices if m not in self._matrices and m not in without]
        with ThreadPoolExecutor(min(host.usable_cores(), _READERS)) as readers:
            loaded = readers.map(lambda matrix: self.read(matrix, range(matrix.experts)), new)
            self._matrices.update(zip(new, loaded, strict=True))

    def read(self, matrix: Matrix, maps: Sequence[int]) -> Weight:
        """Read some maps of a stack. The host holds one at a time, where the checkpoint allows."""
        parts, bias = [], None
        for packing, run in self._runs(matrix):
            parts.append(part := packing.empty(len(maps), _outputs(run)))
            for before, tensor in enumerate(run):
                for index, rows in enumerate(self._pieces(tensor, maps)):
                    packing.fill(part, index, _outputs(run[:before]), rows)
        if matrix.biases:
            joined = np.concatenate([self.floats(each) for each in matrix.biases], axis=-1)
            bias = as_torch(joined.reshape(matrix.experts, -1)[list(maps)])
            bias = bias.to(self._device.where)
        return Weight(tuple(parts), bias)

    def digest(self, used: object) -> str:
        """Digest some graphs, with their settings and weights."""
        content = blake3()
        numbers: dict[object, int] = {}
        for each in walk(used):
            if isinstance(each, Value | State):
                content.update(b"#%d" % numbers.setdefault(each, len(numbers)))
            elif isinstance(each, Matrix | Tensor):
                for part in (*each.parts, *each.biases) if isinstance(each, Matrix) else [each]:
                    content.update(f"{part.dtype}{part.shape}".encode() + self._digest_of(part))
            elif isinstance(each, MappedFile):
                content.update(each.digest_once())
            elif not (isinstance(each, tuple | list) or is_dataclass(each) or callable(each)):
                content.update(f"{each!r},".encode())
        return content.hexdigest(16)

    def _runs(self, matrix: Matrix) -> list[tuple[Packing, list[Tensor]]]:
        """Group consecutive parts of one type. Floats of several types all become float32."""
        unlike = len({part.dtype for part in matrix.parts}.intersection(FLOATS)) > 1
        runs = groupby(matrix.parts, lambda p: "F32" if unlike and p.dtype in FLOATS else p.dtype)
        return [(Packing(dtype, matrix.inputs, self._device), list(run)) for dtype, run in runs]

    def _pieces(self, part: Tensor, maps: Sequence[int]) -> Iterator[Array]:
        """Read some maps of a tensor. Reading them all also records its digest."""
        stack, content = len(part.shape) == 3, blake3()
        whole = None if stack and part.item else read_finite(part)
        for index in maps:
            if whole is None:
                assert part.item
                array = read_finite(part.item(index))
            else:
                array = whole[index] if stack else whole
            if part not in self._digests:
                content.update(_bytes_of(array))
            elif (digest := self._map_digests.get((part, index))) and digest != _digest(array):
                raise StartupError(f"the weights in {part.file} changed while they were in use")
            yield array
        if list(maps) == list(_maps_of(part)):
            self._digests.setdefault(part, content.digest())

    def _digest_of(self, tensor: Tensor) -> bytes:
        if tensor not in self._digests:
            for index, array in enumerate(self._pieces(tensor, _maps_of(tensor))):
                self._map_digests[tensor, index] = _digest(array)
        return self._digests[tensor]


def _maps_of(tensor: Tensor) -> range:
    return range(tensor.shape[0] if len(tensor.shape) == 3 else 1)


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _digest(array: Array) -> bytes:
    return blake3(_bytes_of(array)).digest()


def _outputs(parts: Sequence[Tensor]) -> int:
    return sum(part.shape[-2] for part in parts)
