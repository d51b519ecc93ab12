"""Packed weights in one memory-mapped file, so that restarts are quick and processes share them.

The file holds the matrices end to end, then a stamp of what they were made from, then their
digest. It is named by the stamp, which goes by the content of the checkpoint's files and not by
their paths. It is only a cache: one that is damaged is made again.

Weights may be larger than memory. The system then reads them from the file as steps need them.
"""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from blake3 import blake3

from rorqual.backends import weight_cache
from rorqual.backends.cpu.packing import Bytes, Packing
from rorqual.backends.integrity import (
    FileVersion,
    MappedFile,
    content_digest,
    digesting,
    fresh_digest,
)
from rorqual.backends.weights import InPlace
from rorqual.core.errors import StartupError
from rorqual.util.host import available_memory, prefer_huge_pages, reserve
from rorqual.util.progress import progress
from rorqual.util.units import format_size

log = logging.getLogger(__name__)

_DIGEST = 32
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
    job = _Job(packings, version, isa, threads, fit)
    file = None
    try:
        file = job.map_cached() or job.write_cached()
        memory = file.memory
    except OSError as error:
        fault = (
            f"they need {format_size(job.size)} in {weight_cache.folder()}: "
            f"{error.strerror}; RORQUAL_CACHE names another folder"
        )
        if not fit:
            message = f"the weights do not fit in memory, and cannot be packed to disk: {fault}"
            raise StartupError(message) from None
        log.warning("cannot cache the packed weights, so every start packs them: %s", fault)
        memory = mmap.mmap(-1, job.size, mmap.MAP_PRIVATE)
        prefer_huge_pages(memory)
        with job.unchanged_sources():
            memory[-_DIGEST:] = job.pack(memory.write)
    offsets = [*accumulate(packing.size for packing in packings)]
    arrays = np.split(np.frombuffer(memory, np.uint8, offsets[-1]), offsets[:-1])
    return Weights(dict(zip(packings, arrays, strict=True)), memory[-_DIGEST:], file)


class _Job:
    """A job is the packing of some matrices into one file, which an earlier start may have done."""

    def __init__(
        self, packings: Sequence[Packing], version: int, isa: str, threads: int, fits: bool
    ) -> None:
        self._packings, self._version, self._isa = packings, version, isa
        self._threads, self._fits = threads, fits
        self._pieces = [piece for packing in packings for piece in packing.pieces()]
        self._tensors = [part for each in (*packings, *self._pieces) for part in each.matrix.parts]
        self._files = sorted({file for tensor in self._tensors for file in tensor.files})
        self.size = sum(packing.size for packing in packings) + 2 * _DIGEST

    def map_cached(self, digest: Callable[[Path], bytes] = content_digest) -> MappedFile | None:
        if self._is_new():
            return None
        stamp, sources = self._stamp(digest)
        if file := self._map_if_sound(stamp):
            weight_cache.note_use(file.path, sources)
        return file

    def write_cached(self) -> MappedFile:
        with weight_cache.locked():
            # It is named by what is read now, since a failing disk leaves no trace in a status.
            if file := self.map_cached() or self.map_cached(fresh_digest):
                return file
            replaced: weight_cache.Sources = {}
            if not self._is_new():
                stamp, replaced = self._stamp(fresh_digest)
                _path_of(stamp).unlink(missing_ok=True)
            weight_cache.make_room(self.size, replaced)
            partial = weight_cache.folder() / weight_cache.PARTIAL
            try:
                with self.unchanged_sources():
                    digest = self._write(partial)
                    stamp, sources = self._stamp(fresh_digest)
                partial.replace(path := _path_of(stamp))
            finally:
                partial.unlink(missing_ok=True)
            weight_cache.note_use(path, sources)
            if file := self._map_if_sound(stamp, digest):
                return file
            weight_cache.PackedFile.read(path).delete()
            raise OSError(errno.EIO, "the disk does not give back what was written")

    @contextlib.contextmanager
    def unchanged_sources(self) -> Iterator[None]:
        """Refuse what the block has made, if a file of the checkpoint changed meanwhile."""
        before = [_version_of(each) for each in self._files]
        yield
        for each, version in zip(self._files, before, strict=True):
            if _version_of(each) != version:
                raise StartupError(f"{each} changed while it was being read; start again")

    def pack(self, write: Callable[[memoryview], object]) -> bytes:
        """Write the matrices, and give their digest."""
        content, count = blake3(), min(self._threads, _PACKERS)
        if self._threads > _PACKERS:  # Otherwise the packers keep every core busy.
            content = blake3(max_threads=self._threads - _PACKERS + 1)
        # The system would sooner evict what is written here than a source that was read twice.
        is_cramped = 4 * self.size > available_memory()
        showing = progress("Packing weights", self.size - 2 * _DIGEST)
        with showing as advance, ThreadPoolExecutor(1) as hasher:
            in_order = _pack_in_order(self._pieces, self._isa, count)
            for piece, packed in zip(self._pieces, in_order, strict=True):
                if is_cramped:
                    _evict_source(piece)
                hashing = hasher.submit(content.update, packed.data)
                write(packed.data)
                hashing.result()
                advance(packed.size)
        return content.digest()

    def _is_new(self) -> bool:
        """Say whether it is plain, without a digest, that no cached file is this or its elder."""
        paths = {str(file.absolute()) for file in self._files}
        cached = weight_cache.packed_files()
        return not any(each.size == self.size or paths & each.sources.keys() for each in cached)

    def _stamp(self, digest: Callable[[Path], bytes]) -> tuple[bytes, weight_cache.Sources]:
        """Digest all that the packed bytes depend on. Give the name of each file's content too."""
        contents = {file: f"{self._version}-{digest(file).hex()}" for file in self._files}
        tensors = [
            (each.dtype, each.offset, each.recipe, [contents[file] for file in each.files])
            for each in self._tensors
        ]
        stamp = blake3(repr((tensors, [each.describe() for each in self._packings])).encode())
        return stamp.digest(), {str(file.absolute()): name for file, name in contents.items()}

    def _map_if_sound(self, stamp: bytes, written: bytes | None = None) -> MappedFile | None:
        file = MappedFile(_path_of(stamp), 0, self.size - 2 * _DIGEST)
        try:
            file.hold()
        except (FileNotFoundError, ValueError):  # The latter if it is empty.
            return None
        memory = file.memory
        if len(memory) != self.size or memory[-2 * _DIGEST : -_DIGEST] != stamp:
            return None
        prefer_huge_pages(memory)
        if not self._fits:
            digest = file.digest_once()
        elif written:  # To read it again would test only the page cache.
            digest = file.adopt(written)
        else:  # The weights come into memory with the check, ahead of the first request.
            digest = file.digest_in_memory(self._threads)
        return file if digest == memory[-_DIGEST:] else None

    def _write(self, path: Path) -> bytes:
        with weight_cache.create(path, self._files) as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_SH)  # It is in use, unlike one that a crash left.
            reserve(file.fileno(), self.size)
            with digesting(self._files):  # Beside the packers, so that the disk is read once.
                digest = self.pack(file.write)
            file.write(self._stamp(fresh_digest)[0] + digest)
            if not self._fits:  # No later start would notice what a power cut had lost.
                file.flush()
                os.fsync(file.fileno())
        return digest


def _version_of(source: Path) -> FileVersion:
    try:
        return FileVersion.of(source)
    except OSError as error:  # It must not pass for a fault of the cache.
        raise StartupError(f"cannot read {source}: {error.strerror}") from None


def _in_place(packing: Packing) -> Packing:
    """Have a packing read its parts from the page cache. To copy them would double its time."""
    parts = tuple(
        replace(part, read=part.read.in_place) if isinstance(part.read, InPlace) else part
        for part in packing.matrix.parts
    )
    return replace(packing, matrix=replace(packing.matrix, parts=parts))


def _evict_source(packing: Packing) -> None:
    for part in packing.matrix.parts:
        if isinstance(part.read, InPlace):
            part.read.evict()


def _path_of(stamp: bytes) -> Path:
    return weight_cache.folder() / stamp[:16].hex()


def _pack_in_order(packings: Sequence[Packing], isa: str, threads: int) -> Iterator[Bytes]:
    """Pack in parallel and yield in order, never far ahead of a disk that may be slow.

    An array serves again once the next is asked for, since fresh pages cost as much as packing.
    """
    room, to_come = available_memory() // 16, Counter(packing.size for packing in packings)
    started: deque[Future[Bytes]] = deque()
    spare: dict[int, list[Bytes]] = defaultdict(list)
    with ThreadPoolExecutor(threads) as packers:
        for packing in packings:
            while started and (len(started) == 3 * threads or room < packing.size):
                yield (packed := started.popleft().result())
                room += packed.size
                if len(spare[packed.size]) < to_come[packed.size]:
                    spare[packed.size].append(packed)
            out = spare[packing.size].pop() if spare[packing.size] else None
            started.append(packers.submit(_in_place(packing).pack, isa, out))
            room -= packing.size
            to_come[packing.size] -= 1
        while started:
            yield started.popleft().result()
