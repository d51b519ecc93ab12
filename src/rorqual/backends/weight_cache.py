"""The folder of packed weights: what each file was made from, and which must go to make room.

Beside each file is a note of its sources, whose date is that of the file's last use. Servers would
take a touch of the file itself for a write. They hold a shared lock on a file while they map it.
"""

import errno
import fcntl
import json
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from rorqual.util.host import cache_folder
from rorqual.util.units import format_size, parse_size

PARTIAL = "partial"  # The file being written. The folder's lock guards it.
_UNUSED_SECONDS = 30 * 24 * 3600
_SHARE_OF_DISK = 5

Sources = Mapping[str, str]  # By the path of a checkpoint's file, the name of its content.


@dataclass(frozen=True)
class PackedFile:
    path: Path
    size: int
    last_used: float
    sources: Sources  # Copies of a file have one content. None are known of an old release's file.

    @classmethod
    def read(cls, path: Path) -> Self:
        status = path.stat()
        try:
            last_used = _note_of(path).stat().st_mtime
        except OSError:
            last_used = status.st_mtime
        return cls(path, status.st_size, last_used, _read_note(path))

    @property
    def in_use(self) -> bool:
        """Whether a server maps it, so that deleting it would free nothing."""
        with (
            suppress(OSError),
            self.path.open("r+b") as file,
        ):  # NFS locks only what may be written.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def without(self, paths: Collection[str]) -> Self | None:
        """Leave some sources out. Give None if the rest, where they still exist, cannot make it."""
        rest = {path: content for path, content in self.sources.items() if path not in paths}
        at_hand = {content for path, content in rest.items() if os.path.exists(path)}  # noqa: PTH110
        is_whole = rest and at_hand == set(self.sources.values())
        return replace(self, sources=rest) if is_whole else None

    def forget(self, paths: Collection[str]) -> int:
        """Delete it, unless it also serves copies of those sources. Give the bytes that go."""
        if rest := self.without(paths):
            _write_note(self.path, rest.sources)
            return 0
        self.delete()
        return self.size

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        _note_of(self.path).unlink(missing_ok=True)


def folder() -> Path:
    return cache_folder() / "weights"


def limit() -> int:
    """Give the most bytes that the files may take, beyond those that servers are using."""
    if given := os.environ.get(variable := "RORQUAL_PACKED_SIZE"):
        return parse_size(variable, given)
    return shutil.disk_usage(folder()).total // _SHARE_OF_DISK


def packed_files() -> list[PackedFile]:
    """List the files from the least recently used, with what a killed start left half written."""
    found = []
    for path in folder().glob("*"):
        if re.fullmatch(f"[0-9a-f]{{32}}|{PARTIAL}", path.name):
            with suppress(FileNotFoundError):
                found.append(PackedFile.read(path))
    return sorted(found, key=lambda each: each.last_used)


def note_use(path: Path, sources: Sources) -> None:
    _write_note(path, {**_read_note(path), **sources})


@contextmanager
def locked() -> Iterator[None]:
    """Be the only one to add a file, so that workers that start together pack once."""
    folder().mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder(), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def create(path: Path, sources: Iterable[Path]) -> BinaryIO:
    """Open a new file. Others may read it only if anyone may read all that it is made from."""
    mode = 0o666 if all(map(_is_public, sources)) else 0o600
    path.unlink(missing_ok=True)  # Or it would keep its mode.
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def make_room(size: int, sources: Sources) -> None:
    """Delete what is of no more use, and then the least recently used, until a new file fits."""
    for file in packed_files():
        changed = [path for path, was in file.sources.items() if sources.get(path, was) != was]
        is_useless = not file.sources or time.time() - file.last_used > _UNUSED_SECONDS
        if (is_useless or changed) and not file.in_use:
            with suppress(OSError):  # It may be another user's.
                file.forget(file.sources if is_useless else changed)
    files, free = packed_files(), shutil.disk_usage(folder()).free
    idle = [file for file in files if not file.in_use]
    if free + sum(file.size for file in idle) < size:
        raise OSError(errno.ENOSPC, f"only {format_size(free)} is free")
    excess = size - min(free, limit() - sum(file.size for file in files))
    for file in idle:
        if excess > 0:
            with suppress(OSError):
                file.delete()
                excess -= file.size


def _is_public(path: Path) -> bool:
    is_reached = all(each.stat().st_mode & stat.S_IXOTH for each in path.resolve().parents)
    return is_reached and bool(path.stat().st_mode & stat.S_IROTH)


def _note_of(path: Path) -> Path:
    return path.parent.with_name("weights-used") / path.name


def _read_note(path: Path) -> Sources:
    try:
        return msgspec.convert(json.loads(_note_of(path).read_bytes()), dict[str, str])
    except (OSError, ValueError, msgspec.ValidationError):
        return {}


def _write_note(path: Path, sources: Sources) -> None:
    draft = _note_of(path).with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):  # A cache that cannot be written still serves what it has.
        try:
            draft.parent.mkdir(exist_ok=True)
            draft.write_text(json.dumps(sources))
            draft.replace(_note_of(path))
        finally:
            draft.unlink(missing_ok=True)
