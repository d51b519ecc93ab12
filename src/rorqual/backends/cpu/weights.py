"""Packed weights in one memory-mapped file, so that restarts are quick and processes share them.

The file holds the matrices end to end, then a stamp of what they were made from, then their
digest. It is only a cache: one that is stale or damaged is made again.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from rorqual.backends.cpu.packing import Packing
from rorqual.host import cache_folder

log = logging.getLogger(__name__)

_DIGEST = 32
_UNUSED_SECONDS = 30 * 24 * 3600
_PACKERS = 4  # Each holds a matrix, or one expert's, a few times over.


@dataclass(frozen=True)
class Weights:
    arrays: dict[Packing, NDArray[np.uint8]]
    digest: bytes  # Of their content.


def load_weights(packings: Sequence[Packing], version: int, isa: str, threads: int) -> Weights:
    if not packings:
        return Weights({}, b"")
    work = [piece for packing in packings for piece in packing.pieces()]
    files = {f for p in work for part in p.matrix.parts for f in (part.file, part.scales_file)}
    sources = sorted(file.absolute() for file in files if file)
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

    try:
        memory = _map_cached(cache_folder() / "weights" / name, stamp, pieces(), threads)
    except OSError as error:
        log.warning("cannot cache the packed weights, so every start packs them: %s", error)
        memory = mmap.mmap(-1, offsets[-1] + 2 * _DIGEST, mmap.MAP_PRIVATE)
        prefer_huge_pages(memory)
        for piece in pieces():
            memory.write(piece)
    arrays = np.split(np.frombuffer(memory, np.uint8, offsets[-1]), offsets[1:-1])
    return Weights(dict(zip(packings, arrays, strict=True)), memory[-_DIGEST:])


def _identity(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()  # Tools can set the modification time back, but not the change time.
    return path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _map_cached(path: Path, stamp: bytes, pieces: Iterator[memoryview], threads: int) -> mmap.mmap:
    if memory := _map_if_sound(path, stamp, threads):
        with contextlib.suppress(OSError):
            os.utime(path)
        return memory
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # Workers that start together pack once.
        _drop_unused(path.parent)
        return _map_if_sound(path, stamp, threads) or _write(path, pieces)
    finally:
        os.close(folder)


def _drop_unused(folder: Path) -> None:
    """A server that has one of these mapped keeps its bytes."""
    for path in folder.glob("[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                path.unlink()


def _map_if_sound(path: Path, stamp: bytes, threads: int) -> mmap.mmap | None:
    try:
        memory = _map(path)
    except (FileNotFoundError, ValueError):  # The latter if it is empty.
        return None
    if memory[-2 * _DIGEST : -_DIGEST] != stamp:
        return None
    # The check also brings the weights into memory, ahead of the first request.
    content = blake3(memoryview(memory)[: -2 * _DIGEST], max_threads=threads)
    return memory if content.digest() == memory[-_DIGEST:] else None


def _write(path: Path, pieces: Iterator[memoryview]) -> mmap.mmap:
    partial = path.with_name("partial")  # The lock guards it, and the next writer reuses it.
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return _map(path)


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    prefer_huge_pages(memory)
    return memory


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)


def _pack_all(packings: Sequence[Packing], isa: str, threads: int) -> Iterator[NDArray[np.uint8]]:
    from rich.console import Console  # Only a first start pays for the import.
    from rich.progress import Progress

    console, count = Console(stderr=True), min(threads, _PACKERS)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with progress, ThreadPoolExecutor(count) as packers:
        bar = progress.add_task("Packing weights", total=sum(p.size for p in packings))
        for first in range(0, len(packings), 4 * count):  # In rounds, in case the disk is slow.
            for packed in packers.map(lambda p: p.pack(isa), packings[first : first + 4 * count]):
                progress.advance(bar, packed.size)
                yield packed
