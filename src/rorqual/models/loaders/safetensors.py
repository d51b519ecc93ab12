"""Reads safetensors files. Unlike the format's own library, it keeps nothing mapped."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders.arrays import BYTE_TYPES, FLOAT_TYPES, stored, stored_bytes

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
        if entry.dtype not in (*FLOAT_TYPES, *BYTE_TYPES):
            raise StartupError(
                f"{self._path}: tensor {name} is {entry.dtype!r:.20}, but only "
                f"{', '.join(FLOAT_TYPES)}, FP8 (E4M3) and MXFP4 are supported"
            )
        begin, end = entry.data_offsets
        if end - begin != stored_bytes(entry.dtype, entry.shape):
            raise StartupError(f"{self._path} is damaged: {name} has the wrong size for its shape")
        return stored(name, entry.shape, entry.dtype, self._path, self._start + begin)

    def _check_layout(self, size: int) -> None:
        """Check that the tensors fill the file end to end."""
        filled = 0
        for begin, end in sorted(entry.data_offsets for entry in self._entries.values()):
            if begin != filled or end < begin:
                raise StartupError(f"{self._path} is damaged: its tensors overlap or leave gaps")
            filled = end
        if (expected := self._start + filled) != size:
            fault = "truncated" if size < expected else "damaged"
            raise StartupError(f"{self._path} is {fault}: it has {size} bytes, not {expected}")
