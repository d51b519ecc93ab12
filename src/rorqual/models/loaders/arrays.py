"""Reading a tensor's bytes, whatever file they are in."""

import math
import mmap
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.blocks import GGUF_TYPES
from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.util.host import evict, map_briefly, populate, prefer_huge_pages

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_BYTE_TYPES = ("F8_E4M3", "F8_E8M0", "U8", "I8")  # In safetensors, the parts of a quantised matrix.
_INTEGER_TYPES: dict[str, np.dtype[Any]] = {"I32": np.dtype("i4"), "I64": np.dtype("i8")}
PLAIN_TYPES = FLOAT_TYPES | dict.fromkeys(_BYTE_TYPES, np.dtype("u1")) | _INTEGER_TYPES


def stored(
    name: str, shape: tuple[int, ...], kind: str, path: Path, offset: int, *, final: bool = False
) -> Tensor:
    """Describe the tensor whose bytes start at `offset`."""

    def item(index: int) -> Tensor:
        start = offset + index * stored_bytes(kind, shape[1:])
        return stored(name, shape[1:], kind, path, start, final=final)

    read = _Reader(path, offset, *_layout(kind, shape))
    mapped = partial(_map_array, path, offset, *_layout(kind, shape))
    items = item if shape[2:] else None
    return Tensor(name, shape, kind, path, read, final, items, mapped, offset=offset)


def stored_bytes(kind: str, shape: tuple[int, ...]) -> int:
    dtype, shape = _layout(kind, shape)
    return math.prod(shape) * dtype.itemsize


def _layout(kind: str, shape: tuple[int, ...]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Give the layout of the array that holds such a tensor."""
    if blocks := GGUF_TYPES.get(kind):
        return blocks.dtype, (*shape[:-1], shape[-1] // blocks.weights)
    return PLAIN_TYPES[kind], shape


@dataclass(frozen=True)
class _Reader:
    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __call__(self) -> NDArray[Any]:
        return _read_array(self.path, self.offset, self.dtype, self.shape)

    def in_place(self) -> NDArray[Any]:
        count, skipped = math.prod(self.shape), self.offset % mmap.ALLOCATIONGRANULARITY
        size, first = skipped + count * self.dtype.itemsize, self.offset - skipped
        if self.offset % self.dtype.alignment:
            return self()
        try:
            memory = map_briefly(self.path, first, size)
        except (OSError, ValueError):
            return self()  # Which says why, if it fails too.
        populate(memory)
        return np.frombuffer(memory, self.dtype, count, skipped).reshape(self.shape)

    def evict(self) -> None:
        evict(self.path, self.offset, math.prod(self.shape) * self.dtype.itemsize)


def _map_array(
    path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_RANDOM)  # Or each row would bring its neighbours in too.
        return np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot map {path}: {error}") from None


def _read_array(
    path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    try:
        # Anonymous pages go back to the system with the array; malloc would keep some.
        buffer = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        prefer_huge_pages(buffer)  # Small ones take five times as long to fill.
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer):
                raise StartupError(f"{path} was truncated while it was being read")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return np.frombuffer(buffer, dtype).reshape(shape)
