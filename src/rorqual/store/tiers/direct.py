"""Large files, moved between the disk and reused buffers without passing through the page cache.

That saves a copy, and the first touch of fresh memory, which costs more than a good disk does.
"""

import errno
import fcntl
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from rorqual.store.tiers.tier import Bytes

LARGE = 1 << 20
_HUGE_PAGE = 2 << 20
_BUFFER_BYTES = 10 << 20  # A whole record, with its header.
_BUFFERS = 4
_PREPARED = 3
_ALIGNMENT = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)

_spare: deque[mmap.mmap] = deque(maxlen=_BUFFERS)


def read(descriptor: int, size: int, start: int) -> memoryview:
    skip = start % _ALIGNMENT
    buffer, first, end = _borrow(skip + size), start - skip, skip + size
    done = _transfer(descriptor, end, lambda at: os.preadv(descriptor, [buffer[at:]], first + at))
    return buffer[skip : min(done, end)]


def write(descriptor: int, parts: Sequence[Bytes]) -> None:
    buffer, size = _borrow(sum(map(len, parts))), 0
    for part in parts:  # NumPy lets other threads run while it copies.
        np.asarray(buffer)[size : size + len(part)] = np.frombuffer(part, np.uint8)
        size += len(part)
    buffer[size:] = bytes(len(buffer) - size)  # After a crash, it must not hold another's KV.
    if _transfer(descriptor, size, lambda at: os.pwrite(descriptor, buffer[at:], at)) < size:
        raise OSError(errno.EIO, "the file takes no more bytes")
    os.ftruncate(descriptor, size)


def prepare_buffers() -> None:
    for buffer in [_borrow(_BUFFER_BYTES) for _ in range(_PREPARED)]:
        np.asarray(buffer)[: 8 << 20 : mmap.PAGESIZE] = 0


def _transfer(descriptor: int, size: int, move: Callable[[int], int]) -> int:
    def move_all() -> int:
        done = 0
        while done < size and (count := move(done)):
            done += count
        return done

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT)
        return move_all()
    except OSError as error:
        if error.errno != errno.EINVAL:  # The file system has no direct I/O, or other alignments.
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return move_all()


def _borrow(size: int) -> memoryview:
    """Give an aligned buffer of whole blocks. It is reused once the last view of it has gone."""
    size += -size % _ALIGNMENT
    if size > _BUFFER_BYTES:
        return memoryview(_map(size))[:size]
    try:
        memory = _spare.pop()
    except IndexError:
        memory = _map(_BUFFER_BYTES)
    array = np.frombuffer(memory, np.uint8, size)
    weakref.finalize(array, _spare.append, memory)
    return array.data


def _map(size: int) -> mmap.mmap:
    """Map whole huge pages, which Linux aligns. A read into small ones is many small transfers."""
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
