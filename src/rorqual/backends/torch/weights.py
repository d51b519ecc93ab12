"""A checkpoint's tensors on the device. FP8 and MXFP4 stay packed; GGUF's blocks are widened."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from blake3 import blake3

from rorqual.backends.blocks import BLOCK_TYPES, Array, read_finite, widen
from rorqual.backends.integrity import MappedFile
from rorqual.backends.layout import State
from rorqual.backends.ops import Matrix, Tensor
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.operands import SCALE_BLOCK, Weight
from rorqual.backends.tracer import Value, find, walk
from rorqual.core.errors import StartupError

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Form(NamedTuple):
    format: Literal["floats", "FP8", "MXFP4"]
    operand: torch.dtype
    stored: torch.dtype
    width: int  # Of a row of values.
    scale_type: torch.dtype | None = None
    scale_rows: int = 1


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
            self._loaded[key] = _as_torch(make()).to(self._device.where)
        return self._loaded[key]

    def size(self, matrix: Matrix) -> int:
        form = self._form(matrix)
        row = form.width * form.stored.itemsize
        scales = matrix.inputs // SCALE_BLOCK * form.scale_type.itemsize if form.scale_type else 0
        return matrix.experts * (matrix.outputs * row + matrix.outputs // form.scale_rows * scales)

    def load(self, used: object, without: Collection[Matrix] = ()) -> None:
        """Load every matrix within some graphs."""
        for matrix in find(Matrix, used):
            if matrix not in self._matrices and matrix not in without:
                self._matrices[matrix] = self.read(matrix, range(matrix.experts))

    def read(self, matrix: Matrix, maps: Sequence[int]) -> Weight:
        """Read some maps of a stack. The host holds one at a time, where the checkpoint allows."""
        form, where, count = self._form(matrix), self._device.where, len(maps)
        values = torch.empty(count, matrix.outputs, form.width, dtype=form.stored, device=where)
        scales = bias = None
        if form.scale_type:
            shape = (count, matrix.outputs // form.scale_rows, matrix.inputs // SCALE_BLOCK)
            scales = torch.empty(shape, dtype=form.scale_type, device=where)
        first, every = 0, form.scale_rows
        for part in matrix.parts:
            end = first + part.shape[-2]
            for index, array in enumerate(self._pieces(part, maps)):
                if scales is not None:
                    scale, codes = (array[name] for name in array.dtype.names or ())
                    scales[index, first // every : end // every] = _as_torch(scale[::every])
                    array = codes.reshape(len(codes), -1)
                elif part.dtype in BLOCK_TYPES:
                    array = widen(array, part.dtype)
                values[index, first:end] = _as_torch(array)
            first = end
        if matrix.biases:
            joined = np.concatenate([self.floats(each) for each in matrix.biases], axis=-1)
            bias = _as_torch(joined.reshape(matrix.experts, -1)[list(maps)]).to(where)
        return Weight(form.format, values, form.operand, scales, form.scale_rows, bias)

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

    def _form(self, matrix: Matrix) -> _Form:
        types, narrow = {part.dtype for part in matrix.parts}, self._device.operand(torch.bfloat16)
        if types == {"FP8"}:
            tiled = all(part.shape[-2] % SCALE_BLOCK == 0 for part in matrix.parts)
            rows = SCALE_BLOCK if tiled else 1
            return _Form("FP8", narrow, torch.uint8, matrix.inputs, torch.float32, rows)
        if types == {"MXFP4"}:
            return _Form("MXFP4", narrow, torch.uint8, matrix.inputs // 2, torch.uint8)
        # Widened blocks have more digits than BF16, and no more range than float16.
        wide = {_FLOATS.get(each, torch.float16) for each in types}
        alike = len(wide) == 1 and not types & {"FP8", "MXFP4"}
        operand = self._device.operand(wide.pop() if alike else torch.float32)
        return _Form("floats", operand, operand, matrix.inputs)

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


def _as_torch(array: Array) -> torch.Tensor:
    array = np.require(array, requirements=["C", "A", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
