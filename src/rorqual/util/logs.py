"""Standard error that never makes a server wait, even if it is a pipe that nobody reads.

Lines go through a bounded queue to a thread that writes them. Those that find the queue full are
dropped and counted.
"""

import functools
import io
import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rorqual.core.options import LogLevel

_QUEUE_BYTES = 1 << 20
_FLUSH_SECONDS = 2
_STDERR = 2


class _QueuedStderr(io.RawIOBase):
    """This file queues what is written to it, for a thread that writes it out."""

    def __init__(self) -> None:
        self.dropped_lines = 0
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="rorqual-log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(_STDERR)

    def fileno(self) -> int:
        return _STDERR

    def write(self, lines: bytes) -> int:  # type: ignore[override]
        with self._changed:
            if self._queued_bytes + len(lines) > _QUEUE_BYTES:
                self.dropped_lines += lines.count(b"\n")
            else:
                self._queue.append(lines)
                self._queued_bytes += len(lines)
                self._changed.notify_all()
        return len(lines)

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queued_bytes, _FLUSH_SECONDS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                lines = b"".join(self._queue)
                self._queue.clear()
            lost = _write_out(lines)
            with self._changed:
                self.dropped_lines += lost.count(b"\n")
                self._queued_bytes -= len(lines)
                self._changed.notify_all()


@functools.cache
def _stderr() -> _QueuedStderr:
    return _QueuedStderr()


os.register_at_fork(after_in_child=_stderr.cache_clear)  # Its thread stays with the parent.


def dropped_lines() -> int:
    """Count the lines that were lost, of this process and of the children that it relays."""
    return _stderr().dropped_lines


@contextmanager
def queued_stderr(level: LogLevel = "info") -> Iterator[None]:
    """Send the log, and all else that Python writes to standard error, through the queue."""
    usual = sys.stderr
    sys.stderr = io.TextIOWrapper(_stderr(), "utf-8", "backslashreplace", line_buffering=True)
    start(level)
    try:
        yield
    finally:
        _stderr().drain()
        sys.stderr = usual


def start(level: LogLevel = "info", prefix: str = "") -> None:
    """Give the log its format and level."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {prefix}%(message)s")
    logging.getLogger("rorqual").setLevel(level.upper())


@contextmanager
def relay() -> Iterator[int]:
    """Give a descriptor to start a child process with. What it writes there joins the queue."""

    def pass_on() -> None:
        with os.fdopen(ours, "rb") as pipe:
            for line in pipe:
                stderr.write(line)

    stderr = _stderr()
    ours, theirs = os.pipe()
    threading.Thread(target=pass_on, name="rorqual-log-relay", daemon=True).start()
    try:
        yield theirs
    finally:
        os.close(theirs)


def _write_out(data: bytes) -> bytes:
    """Write to standard error, and give back what could not be written."""
    # Not through a file object, whose lock Python's exit would wait for.
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:  # Another process that shares it has made it non-blocking.
            select.select([], [_STDERR], [])
        except OSError:
            break
    return data
