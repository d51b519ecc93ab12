"""Cooperative cancellation of a request's work on another thread.

Nothing can stop a thread from outside, so each loop whose length a caller decides calls
`checkpoint`.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import TypeVar

from rorqual.core.errors import RequestError

T = TypeVar("T")


class CancelScope:
    """One piece of work, which any thread may cancel, and its limit of processor time."""

    def __init__(self, cpu_seconds: float = math.inf) -> None:
        self._cpu_seconds = cpu_seconds
        self._cancelled = False

    def run(self, work: Callable[[], T]) -> T:
        """Do the work on this thread, where `checkpoint` answers for this scope."""
        self._cpu_deadline = time.thread_time() + self._cpu_seconds
        self._look_at = time.monotonic() + self._cpu_seconds
        token = _current.set(self)
        try:
            self.check()
            return work()
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        self._cancelled = True

    def check(self) -> None:
        if self._cancelled:
            raise CancelledError
        # A thread's own clock takes a system call, and cannot run ahead of the wall's.
        if (now := time.monotonic()) >= self._look_at:
            if (left := self._cpu_deadline - time.thread_time()) <= 0:
                raise RequestError(
                    "the request is too complex: the limit for preparing it is "
                    f"{self._cpu_seconds:g} seconds of processor time"
                )
            self._look_at = now + left


_current: ContextVar[CancelScope | None] = ContextVar("cancel_scope", default=None)


def checkpoint() -> None:
    """Raise if this thread's work was cancelled or is out of time. Outside a scope, do nothing."""
    if scope := _current.get():
        scope.check()
