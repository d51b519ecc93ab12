"""Threads for calls that may never return."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class DaemonExecutor(Executor):
    """A thread pool that lets the process exit while a hung mount holds one of its threads."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._started = 0
        self._lock = threading.Lock()
        self._idle = threading.Semaphore(0)
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, lambda: fn(*args, **kwargs)))
        if not self._idle.acquire(blocking=False):
            self._add_thread()
        return future

    def start(self, count: int) -> None:
        """Start threads ahead of their tasks."""
        for _ in range(count):
            if self._add_thread():
                self._idle.release()

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """End the threads after the tasks submitted so far, without waiting for them."""
        for _ in range(self._count):
            self._tasks.put(None)

    def _add_thread(self) -> bool:
        with self._lock:
            if room := self._started < self._count:
                self._started += 1
                threading.Thread(target=self._work, name="rorqual-store", daemon=True).start()
        return room

    def _work(self) -> None:
        while task := self._tasks.get():
            _run(*task)
            del task  # Or an idle thread would keep its last record alive.
            self._idle.release()


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("a task of the store met a bug")
            future.set_exception(error)
