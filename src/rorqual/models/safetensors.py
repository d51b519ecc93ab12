"""Reads safetensors files. Unlike the format's own library, it keeps nothing mapped."""

import math
import mmap
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import Dtype, Tensor
from rorqual.errors import StartupError

DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
MAX_HEADER = 100_000_000  # The format's own limit.

Size = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


class Shard:
    """One file: the length of a JSON header, that header, then the tensors' bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            size = path.stat().st_size
            with path.open("rb") as file:
                prefix = file.read(8)
                length = int.from_bytes(prefix, "little")
                if prefix == b"version ":
                    raise StartupError(f"{path} is a Git LFS pointer; run `git lfs pull` there")
                if length > min(MAX_HEADER, size - 8):
                    raise StartupError(f"{path} is truncated or damaged: it has no whole header")
                header = msgspec.json.decode(file.read(length), type=dict[str, Any])
            header.pop("__metadata__", None)
            self._entries = msgspec.convert(header, dict[str, Entry])
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise StartupError(f"{path} has a damaged header: {error}") from None
        self._start = 8 + length
        self._check_layout(size)

    @property
    def names(self) -> Iterable[str]:
        return self._entries.keys()

    def tensor(self, name: str) -> Tensor:
        if (entry := self._entries.get(name)) is None:
            raise StartupError(f"{self._path} lacks tensor {name}, which the index places there")
        if entry.dtype not in DTYPES:
            raise StartupError(
                f"{self._path}: tensor {name} is {entry.dtype!r:.20}, but only "
                f"{', '.join(DTYPES)} are supported; use an unquantised checkpoint"
            )
        begin, end = entry.data_offsets
        if end - begin != math.prod(entry.shape) * DTYPES[entry.dtype].itemsize:
            raise StartupError(f"{self._path} is damaged: {name} has the wrong size for its shape")
        read = partial(self._read, entry)
        return Tensor(name, entry.shape, cast(Dtype, entry.dtype), self._path, read)

    def _check_layout(self, size: int) -> None:
        """The tensors must fill the file end to end."""
        filled = 0
        for begin, end in sorted(entry.data_offsets for entry in self._entries.values()):
            if begin != filled or end < begin:
                raise StartupError(f"{self._path} is damaged: its tensors overlap or leave gaps")
            filled = end
        if (expected := self._start + filled) != size:
            fault = "truncated" if size < expected else "damaged"
            raise StartupError(f"{self._path} is {fault}: it has {size} bytes, not {expected}")

    def _read(self, entry: Entry) -> NDArray[Any]:
        begin, end = entry.data_offsets
        try:
            # Anonymous pages go back to the system with the array; malloc would keep some.
            buffer = mmap.mmap(-1, end - begin, flags=mmap.MAP_PRIVATE)
            with self._path.open("rb") as file:
                file.seek(self._start + begin)
                if file.readinto(buffer) != len(buffer):
                    raise StartupError(f"{self._path} was truncated while it was being read")
        except OSError as error:
            raise StartupError(f"cannot read {self._path}: {error.strerror}") from None
        return np.frombuffer(buffer, DTYPES[entry.dtype]).reshape(entry.shape)
