"""How quick a tier has lately been, so that a slow one can be passed over."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_MEMORY_SECONDS = 60  # A tier that is passed over is not measured, so verdicts must lapse.
_PROMPT_SECONDS = 0.002


class TierLatency:
    """Threads update it without a lock: a lost sample does no harm."""

    def __init__(self) -> None:
        self.read_bytes, self.read_seconds = 0, 0.0
        self._latency = self._seconds_per_byte = 0.0
        self._measured_at = {False: 0.0, True: 0.0}
        self._open: dict[object, float] = {}

    @contextmanager
    def timing(self, size: int = 0) -> Iterator[None]:
        """Time a look at metadata, or a read of `size` bytes."""
        token, start = object(), time.monotonic()
        if not size:
            self._open[token] = start
        try:
            yield
        finally:
            self._open.pop(token, None)
            self._learn(size, start, time.monotonic())

    def latency(self) -> float:
        """It counts calls that have not come back, so a tier that hangs is noticed at once."""
        now = time.monotonic()
        recent = self._latency if now - self._measured_at[False] < _MEMORY_SECONDS else 0.0
        return max(recent, now - min(self._open.copy().values(), default=now))

    def answers_at_once(self) -> bool:
        """Whether it did so within the last second."""
        return time.monotonic() - self._measured_at[False] < 1 and self.latency() < _PROMPT_SECONDS

    def seconds_to_read(self, size: int) -> float:
        recent = time.monotonic() - self._measured_at[True] < _MEMORY_SECONDS
        return self.latency() + size * self._seconds_per_byte * recent

    def _learn(self, size: int, start: float, end: float) -> None:
        # The first sample after a pause stands alone; later ones are averaged in.
        weight = 0.25 if end - self._measured_at[bool(size)] < _MEMORY_SECONDS else 1.0
        self._measured_at[bool(size)] = end
        if size:
            self.read_bytes += size
            self.read_seconds += end - start
            sample = max(end - start - self._latency, 0) / size
            self._seconds_per_byte += weight * (sample - self._seconds_per_byte)
        else:
            self._latency += weight * (end - start - self._latency)
