"""Checks that the weights in files are those that the numerics id stands for.

All of a file's content counts. Reading it through is slow, so what that showed is remembered in the
cache folder, for as long as the file system says that the file has not changed.
"""

import fcntl
import hashlib
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, Self

from blake3 import blake3

from rorqual.core.errors import EngineError, StartupError
from rorqual.util.host import cache_folder, map_briefly, populate, usable_cores

_READ_BYTES = 16 << 20
_MAP_BYTES = 64 << 20


class FileVersion(NamedTuple):
    """A file's status, which any write changes."""

    inode: int
    size: int
    modified: int
    changed: int  # Tools can set the modification time back, but not this.

    @classmethod
    def of(cls, file: Path | int) -> Self:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def remembered(question: object, answer: Callable[[], bytes]) -> bytes:
    """Give the answer that this machine once found to a question, or else find it and keep it.

    The question's repr must hold all that the answer depends on.
    """
    path = cache_folder() / "digests" / blake3(repr(question).encode()).hexdigest(16)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            entry = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(entry, fcntl.LOCK_EX)  # Workers that start together read the file once.
        except OSError:
            entry = None
        with suppress(OSError):
            if known := path.read_bytes():
                return known
        found = answer()
        with suppress(OSError):
            if entry:
                entry.write(found)
        return found


def content_digest(path: Path) -> bytes:
    """Give the digest of a whole file. It is read only if it has changed since that was taken."""
    with _reading(path):
        question = ("content", path.resolve(), FileVersion.of(path))
    return remembered(question, lambda: fresh_digest(path))


def fresh_digest(path: Path) -> bytes:
    """Give the digest of a whole file as this process reads it, which it does once."""
    with _reading(path):
        return _digest_file(path.resolve(), FileVersion.of(path))


@contextmanager
def digesting(paths: Iterable[Path]) -> Iterator[None]:
    """Read files through beside other work, so that both kinds of digest are at hand after it."""

    def read() -> None:
        with suppress(StartupError):  # Whoever asks for that digest will hear of it.
            for path in paths:
                fresh_digest(path)
                content_digest(path)

    reader = threading.Thread(target=read, name="rorqual-digest", daemon=True)
    reader.start()
    yield
    reader.join()  # Neither an error nor Ctrl-C waits for it.


def sha256_of(path: Path) -> str:
    """Give a file's SHA-256. That is several times slower to take, so it goes by the digest."""

    def take() -> bytes:
        with _reading(path), path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    return remembered(("sha256", fresh_digest(path)), take).hex()


@cache
def _digest_file(path: Path, version: FileVersion) -> bytes:
    content = blake3(max_threads=usable_cores())
    for first in range(0, version.size, _MAP_BYTES):
        with map_briefly(path, first, min(_MAP_BYTES, version.size - first)) as window:
            window.madvise(mmap.MADV_SEQUENTIAL)
            populate(window)  # In order, as a disk likes it, which the threads would not.
            content.update(window)
    return content.digest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # The latter if it shrank before it was mapped.
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


class MappedFile:
    """A stretch of a file that steps read in place, so that a write to the file would reach them.

    It is opened at first use. Take its digest first, and `check` it after each step.
    """

    def __init__(self, path: Path, start: int, size: int) -> None:
        self.path, self.start, self.size = path, start, size
        self._lock = threading.Lock()
        self._intact = True

    @cached_property
    def memory(self) -> mmap.mmap:
        """The whole file, mapped. Raises `OSError`, or `ValueError` if it is empty."""
        self._descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = FileVersion.of(self._descriptor)
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def hold(self) -> None:
        """Let others see that the file is in use, for as long as this lives."""
        self.memory  # noqa: B018 (this opens the file)
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def adopt(self, digest: bytes) -> bytes:
        """Take the digest of a stretch that this process has just written, and bring it in."""
        populate(self.memory)
        self._digest = digest
        return digest

    def digest_in_memory(self, threads: int) -> bytes:
        """Digest the stretch through the mapping, which also brings it into memory."""
        content = memoryview(self.memory)[self.start : self.start + self.size]
        self._digest = blake3(content, max_threads=threads).digest()
        return self._digest

    def digest_once(self) -> bytes:
        """Digest a stretch that may be larger than memory, unless an earlier start has."""
        try:
            self.memory  # noqa: B018 (this opens the file)
            question = (self.path.resolve(), self.start, self.size, self._version)
            self._digest = remembered(question, self._read_digest)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {self.path}: {error}") from None
        return self._digest

    def check(self) -> None:
        """Raise, now and ever after, if the file was written to since it was opened.

        A write changes a file's status before its bytes. So a step that ended before this returned
        has read the bytes that were digested.
        """
        with self._lock:
            try:
                if self._intact and (now := FileVersion.of(self._descriptor)) != self._version:
                    # Deleting the file, or changing its owner, moves only the time of change.
                    only_status = now._replace(changed=self._version.changed) == self._version
                    self._intact = only_status and self._read_digest() == self._digest
                    self._version = now
            except OSError:
                self._intact = False
            if not self._intact:
                raise EngineError(f"the weights in {self.path} changed while they were in use")

    def _read_digest(self) -> bytes:
        content, end = blake3(max_threads=usable_cores()), self.start + self.size
        for first in range(self.start, end, _READ_BYTES):
            content.update(os.pread(self._descriptor, min(_READ_BYTES, end - first), first))
        return content.digest()


def check_downloads(files: Iterable[Path], numerics_id: str) -> None:
    """Refuse a file from the hub whose SHA-256 is not the one that its cache names it by.

    The id is a digest of all that was read from the files, so they are checked once for each id.
    Damage that comes later, even if it leaves no trace in a status, is unread or makes another id.
    """

    def check(file: Path, expected: str) -> bytes:
        if sha256_of(file) != expected:
            raise StartupError(
                f"{file} is damaged: its SHA-256 is not the one it was downloaded with; "
                f"delete {file.resolve()} to have it fetched again"
            )
        return b"intact"

    def check_once(file: Path) -> None:
        if expected := _sha256_named(file):
            remembered((expected, FileVersion.of(file), numerics_id), lambda: check(file, expected))

    with ThreadPoolExecutor(usable_cores()) as readers:
        list(readers.map(check_once, sorted(files)))


def _sha256_named(file: Path) -> str | None:
    """Give the SHA-256 that names a file's blob in the hub's cache. The blob may be a link too."""
    while file.is_symlink():
        target = file.parent / file.readlink()
        file = target.parent.resolve() / target.name
        if file.match("models--*/blobs/*") and re.fullmatch("[0-9a-f]{64}", file.name):
            return file.name
    return None
