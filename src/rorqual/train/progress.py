"""Telling how far a long phase has come."""

import sys
import time
from datetime import timedelta


class Progress:
    """Rewrites one line of a terminal, and adds a line to a log now and then."""

    def __init__(self, what: str, total: int, done: int = 0) -> None:
        self._what, self._total = what, total
        self._done = self._resumed = done
        self._terminal = sys.stderr.isatty()
        self._started = self._shown = time.monotonic()
        self._show(", from an earlier run" if done else "")

    def advance(self, note: str = "") -> None:
        self._done += 1
        now, left = time.monotonic(), self._total - self._done
        if left and now - self._shown < (0.5 if self._terminal else 30):
            return
        self._shown, spent = now, now - self._started
        if left:
            timing = f"{_clock(spent * left / (self._done - self._resumed))} left"
        else:
            timing = f"took {_clock(spent)}"
        self._show(f", {note}, {timing}" if note else f", {timing}")

    def finish(self) -> None:
        """End a phase that had less to do than it might have."""
        if self._done < self._total:
            self._total = self._done
            self._show(f", took {_clock(time.monotonic() - self._started)}")

    def _show(self, details: str) -> None:
        line = f"{self._what}: {self._done} of {self._total}{details}"
        if self._terminal:
            end = "\n" if self._done == self._total else "\r"
            print(f"\x1b[K{line}", end=end, file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
