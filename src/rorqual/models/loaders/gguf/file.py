"""Reads one GGUF file. Every count is checked against the file's size before it is believed."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from rorqual.backends.blocks import GGUF_TYPES
from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders.arrays import FLOAT_TYPES, stored, stored_bytes

MAGIC = b"GGUF"
_TENSOR_TYPES = {0: "F32", 1: "F16", 30: "BF16", 43: "F8_E4M3"} | {
    t.number: k for k, t in GGUF_TYPES.items()
}
_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q").unpack_from
_MOST_HEADER_BYTES = 256 << 20  # The largest vocabularies take about 15 MB.
_MOST_ITEMS = 1 << 22


class Head(NamedTuple):
    """The first bytes of a file that is not here yet, and the size of all of it."""

    data: bytearray
    size: int


class MoreNeededError(Exception):
    """The header goes on beyond the head."""


class _DamagedError(Exception):
    pass


class _Cursor:
    def __init__(self, data: mmap.mmap | bytearray, size: int) -> None:
        self.data, self.size, self.at = data, size, 0
        self._end = min(len(data), _MOST_HEADER_BYTES)

    def take(self, size: int) -> bytes | bytearray:
        self.at += size
        if self.at <= self._end:
            return self.data[self.at - size : self.at]
        if self.at > self.size:
            raise _DamagedError("its header runs past the end of the file")
        if self.at > _MOST_HEADER_BYTES:
            raise _DamagedError("its header is far too long")
        raise MoreNeededError

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, of: str) -> range:
        if (count := self.number("Q")) > min(_MOST_ITEMS, self.size - self.at):
            raise _DamagedError(f"it claims {count} {of}")
        return range(count)

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or depth > 4:
            raise _DamagedError(f"a value has the unknown type {kind}")
        kind, items = self.number("I"), self.count("items in an array")
        if kind in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[kind]}")
            return np.frombuffer(self.take(len(items) * dtype.itemsize), dtype).tolist()
        if kind == _STRING:
            return self._strings(items)
        return [self.value(kind, depth + 1) for _ in items]

    def _strings(self, items: range) -> list[str]:
        """Read as `string` does, in a third of its time. A vocabulary has half a million."""
        data, at, last, strings = self.data, self.at, self._end - 8, []
        for _ in items:
            if at > last or (end := at + 8 + _LENGTH(data, at)[0]) > self._end:
                break
            strings.append(data[at + 8 : end].decode("utf-8", "replace"))
            at = end
        self.at = at
        return strings + [self.string() for _ in items[len(strings) :]]


@dataclass(frozen=True)
class _Entry:
    name: str
    shape: tuple[int, ...]
    kind: str
    offset: int

    @property
    def end(self) -> int:
        return self.offset + stored_bytes(self.kind, self.shape)


class GgufFile:
    def __init__(self, path: Path, head: Head | None = None) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        try:
            with _cursor_over(path, head) as cursor:
                _check_magic(path, bytes(cursor.take(min(8, cursor.size))))
                entries = self._read_header(cursor)
                self.header_digest = blake3(cursor.data[: cursor.at]).digest()
                self._start = self._check_layout(entries, cursor.at, cursor.size)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        except _DamagedError as error:
            raise StartupError(f"{path} is truncated or damaged: {error}") from None
        self.tensors = {entry.name: self._tensor(entry) for entry in entries}

    def _read_header(self, cursor: _Cursor) -> list[_Entry]:
        tensors, settings = cursor.count("tensors"), cursor.count("settings")
        for _ in settings:
            if (name := cursor.string()) in self.metadata:
                raise _DamagedError(f"it sets {name!r:.80} twice")
            self.metadata[name] = cursor.value(cursor.number("I"))
        return [self._read_entry(cursor) for _ in tensors]

    def _read_entry(self, cursor: _Cursor) -> _Entry:
        name, axes = cursor.string(), cursor.number("I")
        if not 1 <= axes <= 4:
            raise _DamagedError(f"tensor {name!r:.80} has {axes} axes")
        shape = tuple(reversed([cursor.number("Q") for _ in range(axes)]))
        number = cursor.number("I")
        kind = _TENSOR_TYPES.get(number) or _name_of_type(number)
        if kind not in FLOAT_TYPES and (kind not in _TENSOR_TYPES.values() or axes == 1):
            raise StartupError(
                f"{self.path}: tensor {name!r:.80} has type {kind}, which is not supported; "
                f"matrices may be {', '.join([*FLOAT_TYPES, *GGUF_TYPES])}"
            )
        if 0 in shape or (kind in GGUF_TYPES and shape[-1] % GGUF_TYPES[kind].weights):
            raise _DamagedError(f"tensor {name!r:.80} of type {kind} has shape {list(shape)}")
        return _Entry(name, shape, kind, cursor.number("Q"))

    def _check_layout(self, entries: list[_Entry], header: int, size: int) -> int:
        """Check the tensors' places, and give where their data starts."""
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise _DamagedError(f"its alignment is {alignment!r:.40}")
        start = header + -header % alignment
        if len({entry.name for entry in entries}) < len(entries):
            raise _DamagedError("two tensors have the same name")
        ordered = sorted(entries, key=lambda entry: entry.offset)
        for entry in ordered:
            if start + entry.end > size:
                raise _DamagedError(
                    f"tensor {entry.name!r:.80} ends at byte {start + entry.end}, of {size}"
                )
        # A gap means that a tensor is not of the type or shape that it claims.
        if ordered and ordered[0].offset:
            raise _DamagedError(f"there is a gap before tensor {ordered[0].name!r:.80}")
        for entry, following in pairwise(ordered):
            if following.offset != entry.end + -entry.end % alignment:
                raise _DamagedError(f"tensor {entry.name!r:.80} does not fit its place")
        return start

    def _tensor(self, entry: _Entry) -> Tensor:
        start = self._start + entry.offset
        return stored(entry.name, entry.shape, entry.kind, self.path, start, final=True)


@contextmanager
def _cursor_over(path: Path, head: Head | None) -> Iterator[_Cursor]:
    if head or not path.stat().st_size:  # An empty file cannot be mapped.
        yield _Cursor(*head or Head(bytearray(), 0))
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield _Cursor(data, len(data))


def _name_of_type(number: int) -> str:
    from gguf import GGMLQuantizationType  # Only a refusal pays for the import.

    return {kind.value: kind.name for kind in GGMLQuantizationType}.get(number, str(number))


def _check_magic(path: Path, start: bytes) -> None:
    if start == b"version ":
        raise StartupError(f"{path} is a Git LFS pointer; run `git lfs pull` there")
    if len(start) < 8 and MAGIC.startswith(start[:4]):
        raise _DamagedError(f"it has only {len(start)} bytes")
    if not start.startswith(MAGIC):
        raise StartupError(
            f"{path} is a file, but not GGUF; for safetensors, give the folder of config.json"
        )
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        found = "is big-endian" if version and version % 2**16 == 0 else f"has version {version}"
        raise StartupError(f"{path} {found}; only little-endian GGUF 2 and 3 are supported")
