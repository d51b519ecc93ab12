"""Packed weights in one memory-mapped file, so that restarts are quick and processes share them.

The file holds the matrices end to end, then a stamp of what they were made from, then their
digest. It is only a cache: one that is stale or damaged is made again.

Weights may be larger than memory. The system then reads them from the file as steps need them.
"""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from blake3 import blake3

from rorqual.backends.cpu.packing import Bytes, Packing
from rorqual.backends.integrity import MappedFile
from rorqual.core.errors import StartupError
from rorqual.util.host import available_memory, cache_folder
from rorqual.util.units import format_size

log = logging.getLogger(__name__)

_DIGEST = 32
_UNUSED_SECONDS = 30 * 24 * 3600
_PACKERS = 4  # Each holds a matrix, or one expert's, a few times over.


@dataclass(frozen=True)
class Weights:
    arrays: dict[Packing, Bytes]
    digest: bytes  # Of their content.
    file: MappedFile | None = None  # Where they lie end to end, unless they could not be cached.

    def let_go_of(self, packing: Packing) -> None:
        """Release a packing's pages. They come back from the file if they are read again."""
        if self.file is not None:
            start = self.arrays[packing].ctypes.data - next(iter(self.arrays.values())).ctypes.data
            first, end = -(-start // mmap.PAGESIZE), (start + packing.size) // mmap.PAGESIZE
            if first < end:
                self.file.memory.madvise(
                    mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE
                )


def load_weights(
    packings: Sequence[Packing], version: int, isa: str, threads: int, *, fit: bool = True
) -> Weights:
    """Map the packed weights, and pack them first if they are not cached.

    Unless they `fit` in memory, nothing here holds them all, and a cached file is read once.
    """
    if not packings:
        return Weights({}, b"")
    work = [piece for packing in packings for piece in packing.pieces()]
    files = {f for p in work for part in p.matrix.parts for f in part.files}
    sources = sorted(file.absolute() for file in files)
    targets = sorted({str(packing.target) for packing in packings})
    tensors = [part.name for packing in packings for part in packing.matrix.parts]
    name = blake3(os.fsencode(sources[0]) + str((targets, tensors)).encode()).hexdigest(16)
    recipe = (version, [_identity(path) for path in sources], [p.describe() for p in packings])
    stamp = blake3(repr(recipe).encode()).digest()
    offsets = [0, *accumulate(packing.size for packing in packings)]

    def pieces() -> Iterator[memoryview]:
        content = blake3()
        for packed in _pack_all(work, isa, threads):
            content.update(packed.data)
            yield packed.data
        yield memoryview(stamp + content.digest())

    cached = _File(
        cache_folder() / "weights" / name, stamp, offsets[-1] + 2 * _DIGEST, fit, threads
    )
    file = None
    try:
        file = cached.map_or_write(pieces())
        memory = file.memory
    except OSError as error:
        if not fit:
            raise StartupError(
                f"the weights do not fit in memory, so they must be packed into "
                f"{cached.path.parent}, which failed: {error}; RORQUAL_CACHE names another folder"
            ) from None
        log.warning("cannot cache the packed weights, so every start packs them: %s", error)
        memory = mmap.mmap(-1, cached.size, mmap.MAP_PRIVATE)
        prefer_huge_pages(memory)
        for piece in pieces():
            memory.write(piece)
    arrays = np.split(np.frombuffer(memory, np.uint8, offsets[-1]), offsets[1:-1])
    return Weights(dict(zip(packings, arrays, strict=True)), memory[-_DIGEST:], file)


def _identity(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()  # Tools can set the modification time back, but not the change time.
    return path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class _File:
    path: Path
    stamp: bytes
    size: int
    fits: bool
    threads: int

    def map_or_write(self, pieces: Iterator[memoryview]) -> MappedFile:
        with contextlib.suppress(OSError):
            _last_use(self.path).parent.mkdir(parents=True, exist_ok=True)
            _last_use(self.path).touch()
        if file := self._map_if_sound():
            return file
        self.path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Workers that start together pack once.
            _drop_unused(self.path.parent)
            return self._map_if_sound() or self._write(pieces)
        finally:
            os.close(folder)

    def _map_if_sound(self) -> MappedFile | None:
        file = MappedFile(self.path, 0, self.size - 2 * _DIGEST)
        try:
            memory = file.memory
        except (FileNotFoundError, ValueError):  # The latter if it is empty.
            return None
        if len(memory) != self.size or memory[-2 * _DIGEST : -_DIGEST] != self.stamp:
            return None
        prefer_huge_pages(memory)
        # Weights that fit come into memory with the check, ahead of the first request.
        digest = file.digest_in_memory(self.threads) if self.fits else file.digest_once()
        return file if digest == memory[-_DIGEST:] else None

    def _write(self, pieces: Iterator[memoryview]) -> MappedFile:
        partial = self.path.with_name("partial")  # The lock guards it. A crash may have left one.
        for useless in (self.path, partial):
            useless.unlink(missing_ok=True)
        if (free := shutil.disk_usage(self.path.parent).free) < self.size:
            sizes = f"they take {format_size(self.size)}, but {format_size(free)} is free"
            raise OSError(errno.ENOSPC, sizes)
        try:
            with partial.open("wb") as file:
                file.writelines(pieces)
                if not self.fits:  # No later start would notice what a power cut had lost.
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        if not (written := self._map_if_sound()):
            raise OSError(errno.EIO, "the disk does not give back what was written")
        return written


def _last_use(path: Path) -> Path:
    """Give the file that a start touches. Servers would take a touch of the weights for a write."""
    return path.parent.with_name("weights-used") / path.name


def _drop_unused(folder: Path) -> None:
    """Delete packed files that have long gone unused. A server that maps one keeps its bytes."""
    for path in folder.glob("[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            marks = [path, *filter(Path.exists, [_last_use(path)])]
            if time.time() - max(each.stat().st_mtime for each in marks) > _UNUSED_SECONDS:
                path.unlink()
                _last_use(path).unlink()


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)


def _pack_all(packings: Sequence[Packing], isa: str, threads: int) -> Iterator[Bytes]:
    from rich.console import Console  # Only a first start pays for the import.
    from rich.progress import Progress

    console, count = Console(stderr=True), min(threads, _PACKERS)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with progress, ThreadPoolExecutor(count) as packers:
        bar = progress.add_task("Packing weights", total=sum(p.size for p in packings))
        for packed in _in_order(packings, lambda p: packers.submit(p.pack, isa), 4 * count):
            progress.advance(bar, packed.size)
            yield packed


def _in_order(
    packings: Sequence[Packing], start: Callable[[Packing], Future[Bytes]], most: int
) -> Iterator[Bytes]:
    """Pack in parallel and yield in order, never far ahead of a disk that may be slow."""
    room = available_memory() // 16
    started: deque[Future[Bytes]] = deque()
    for packing in packings:
        while started and (len(started) == most or room < packing.size):
            packed = started.popleft().result()
            room += packed.size
            yield packed
        started.append(start(packing))
        room -= packing.size
    while started:
        yield started.popleft().result()
