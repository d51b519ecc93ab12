"""One tier's threads and counters. A slow tier holds up no other."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from rorqual.store.daemon_executor import DaemonExecutor
from rorqual.store.erasure import Erasures, Permit
from rorqual.store.purging.registry import Server
from rorqual.store.purging.watcher import PurgeWatcher
from rorqual.store.tier_io import TierIo

# Three records at once keep a disk busy, and each needs a buffer. A network needs more.
_READERS = {"directory": 3}
_BACKLOG_BYTES = 64 << 20  # That the writes which wait in a queue may hold on to.
_TASK_BYTES = 4096
_FLUSH_PATIENCE = 10  # Seconds that closing waits for a tier that writes nothing.

T = TypeVar("T")


@dataclass(slots=True)
class _BulkWrite:
    task: Callable[[], object]
    size: int
    permit: Permit


class TierExecutor:
    """A tier's readers, its one writer with two bounded queues, and its watcher of purges."""

    def __init__(
        self, tier_io: TierIo, naming_key: bytes, erasures: Erasures, server: Server
    ) -> None:
        self.tier_io, self._naming_key = tier_io, naming_key
        self.watcher = PurgeWatcher(tier_io.tier, tier_io.faults, erasures, server, self._drain)
        self.reader_count = _READERS.get(tier_io.tier.kind, 4)
        self.readers = DaemonExecutor(self.reader_count)
        self.hit_tokens = 0
        self._writer = DaemonExecutor(1)
        self._lock = threading.Lock()
        self._backlog = 0
        self._bulk: deque[_BulkWrite] = deque()  # The first is with the writer.
        self._bulk_backlog = 0

    def secret(self, tenant: str) -> bytes | None:
        """Give the secret in the tenant's keys, or None while the tier's purges are not known."""
        generation = self.watcher.generation(tenant)
        return None if generation is None else self._naming_key + generation

    def may_write(self, permit: Permit) -> bool:
        return self.watcher.may_write() and permit.valid

    def write(self, task: Callable[[], T], size: int) -> Future[T] | None:
        """Queue a task that holds on to `size` bytes, unless too many are waiting."""

        def run() -> T:
            try:
                return task()
            finally:
                with self._lock:
                    self._backlog -= size + _TASK_BYTES

        if self._backlog > _BACKLOG_BYTES:
            self.tier_io.faults.report("behind", "too many writes are waiting; dropping new ones")
            return None
        with self._lock:
            self._backlog += size + _TASK_BYTES
        return self._writer.submit(run)

    def write_bulk(self, task: Callable[[], object], size: int, permit: Permit) -> bool:
        """Queue one of many small tasks, and say if there was room. No `write` waits behind two."""
        if self._bulk_backlog > _BACKLOG_BYTES:
            self.tier_io.faults.report("behind", "too many results are waiting; dropping new ones")
            return False
        self._queue_bulk(_BulkWrite(task, size + _TASK_BYTES, permit))
        return True

    def finish_writes(self) -> None:
        """Finish the writes, for as long as they make progress."""
        last, before = Future[None](), None
        mark = partial(self._writer.submit, last.set_result, None)  # It passes through both queues.
        self._queue_bulk(_BulkWrite(mark, 0, Permit()))
        while not last.done() and before != (
            progress := (self._backlog, self._bulk_backlog, self.tier_io.written_bytes)
        ):
            before = progress
            wait([last], _FLUSH_PATIENCE)
        if not last.done():
            self.tier_io.faults.report("unavailable", "gave up waiting for the last writes")

    def close(self) -> None:
        self.finish_writes()
        self.readers.shutdown()
        self._writer.shutdown()
        self.watcher.close()
        self.tier_io.close()

    def _queue_bulk(self, write: _BulkWrite) -> None:
        with self._lock:
            self._bulk.append(write)
            self._bulk_backlog += write.size
            if len(self._bulk) == 1:
                self._writer.submit(self._write_next_bulk)

    def _write_next_bulk(self) -> None:
        try:
            self._bulk[0].task()
        finally:
            with self._lock:
                self._bulk_backlog -= self._bulk.popleft().size
                if self._bulk:
                    self._writer.submit(self._write_next_bulk)

    def _drain(self) -> None:
        with self._lock:
            for each in self._bulk:
                if not each.permit.valid:
                    each.task = lambda: None
        self._writer.submit(self.tier_io.forget_headers).result()
