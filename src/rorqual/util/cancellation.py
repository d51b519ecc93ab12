"""Cooperative cancellation of a request's work on another thread.

Nothing can stop a thread from outside, so each loop whose length a caller decides calls
`checkpoint`.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from rorqual.core.errors import RequestError

T = TypeVar("T")

_CHARGE_EVERY = 0.005  # Seconds. Reading a thread's own clock takes a system call.


class CancelScope:
    """One piece of work, which any thread may cancel, and its limit of processor time.

    The limit is for all the threads that run under the scope together.
    """

    def __init__(self, cpu_seconds: float = math.inf) -> None:
        self._cpu_seconds, self._spent = cpu_seconds, 0.0
        self._lock = threading.Lock()
        self._cancelled = False

    def run(self, work: Callable[[], T]) -> T:
        """Do the work on this thread, where `checkpoint` answers for this scope."""
        token = _current.set(meter := _Meter(self))
        try:
            self.check()
            return work()
        finally:
            meter.charge()
            _current.reset(token)

    def cancel(self) -> None:
        self._cancelled = True

    def spend(self, seconds: float) -> None:
        with self._lock:
            self._spent += seconds

    def check(self) -> None:
        if self._cancelled:
            raise CancelledError
        if self._spent >= self._cpu_seconds:
            raise RequestError(
                "the request is too complex: the limit for preparing it is "
                f"{self._cpu_seconds:g} seconds of processor time"
            )


class _Meter:
    """A meter charges one thread's processor time to a scope."""

    def __init__(self, scope: CancelScope) -> None:
        self.scope, self._charged = scope, time.thread_time()
        self.due = time.monotonic() + _CHARGE_EVERY

    def charge(self) -> None:
        before, self._charged = self._charged, time.thread_time()
        self.scope.spend(self._charged - before)
        self.due = time.monotonic() + _CHARGE_EVERY


_current: ContextVar[_Meter | None] = ContextVar("cancel_scope", default=None)


def checkpoint() -> None:
    """Raise if this thread's work was cancelled or is out of time. Outside a scope, do nothing."""
    if meter := _current.get():
        if time.monotonic() >= meter.due:
            meter.charge()
        meter.scope.check()


def in_this_scope(work: Callable[[], T]) -> Callable[[], T]:
    """Give work for another thread, which counts and is cancelled as this thread's is."""
    return partial(meter.scope.run, work) if (meter := _current.get()) else work
