"""The kernels' threads, which all models of a process share."""

import os
import threading
from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

from rorqual.backends.cpu import _native


@dataclass(eq=False)
class Threads:
    """A pool of threads. Its users' steps run in the order of their launches."""

    machine: _native.Machine
    tuned_for: int = 0  # The bytes of the largest model, whose way of reading weights all take.

    @classmethod
    def start(cls, isa: str, count: int) -> Self:
        return cls(_native.Machine(isa, count))


_lock = threading.Lock()
_in_use: WeakValueDictionary[tuple[int, str, int], Threads] = WeakValueDictionary()


def shared_threads(isa: str, count: int) -> Threads:
    """Give the process's pool of this size. It ends with its last user."""
    key = os.getpid(), isa, count  # A forked child has none of its parent's threads.
    with _lock:
        if not (threads := _in_use.get(key)):
            threads = _in_use[key] = Threads.start(isa, count)
        return threads
