"""Joins threads and event loops: a loop for blocking callers, and a thread for blocking work."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Do as `asyncio.to_thread`, but the process may end while the work runs, as in a download."""

    def run() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

    done: Future[T] = Future()
    threading.Thread(target=run, name="rorqual-loading", daemon=True).start()
    return await asyncio.wrap_future(done)


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()  # The garbage collector may close us at any moment.
        self._closed = False
        self._work: set[Future[Any]] = set()  # Each holds its task, which the loop does not.
        self._thread = threading.Thread(target=self._run, name="rorqual-loop", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Cancelling the future cancels the work. After `close`, it comes back cancelled."""
        with self._lock:
            if not self._closed:
                self._work.add(future := asyncio.run_coroutine_threadsafe(work, self._loop))
                future.add_done_callback(self._work.discard)
                return future
        work.close()
        refused: Future[T] = Future()
        refused.cancel()
        return refused

    def close(self) -> None:
        """Cancel all work, and wait until it has cleaned up."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # Leaving cancels what is left.
            self._loop.run_forever()
