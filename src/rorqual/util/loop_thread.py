"""Runs an event loop on a thread of its own, for callers that are not asynchronous."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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
