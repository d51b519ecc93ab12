"""How many workers a role should have."""

import math
from dataclasses import dataclass

_AIM = 0.8  # Of the workers' quota. Above it, there is never a scale-in.


@dataclass(frozen=True, slots=True)
class Pace:
    """How quickly a scaler reacts, in seconds."""

    smoothing: float = 15
    between_rises: float = 30  # A new worker must have had time to start.
    between_falls: float = 300  # A retired worker takes its cache with it.


class Scaler:
    """Follows one role's demand. A change at most doubles its workers, or retires a quarter."""

    def __init__(self, least: int, most: int, pace: Pace = Pace()) -> None:
        self.wanted = self._least = least
        self._most, self._pace = most, pace
        self._demand = 0.0
        self._seen_at: float | None = None
        self._changed_at = self._needed_at = -math.inf

    def observe(self, now: float, demand: float) -> int:
        """Take the demand, in workers at their full quota, and give the number that is wanted."""
        elapsed = math.inf if self._seen_at is None else now - self._seen_at
        self._demand += (demand - self._demand) * -math.expm1(-elapsed / self._pace.smoothing)
        self._seen_at = now
        # One spike adds no worker, and one lull retires none.
        rise, fall = (math.ceil(pick(demand, self._demand) / _AIM) for pick in (min, max))
        if fall >= self.wanted:
            self._needed_at = now
        if rise > self.wanted and now >= self._changed_at + self._pace.between_rises:
            self._change(now, min(rise, max(2 * self.wanted, 1), self._most))
        elif now >= max(self._changed_at, self._needed_at) + self._pace.between_falls:
            self._change(now, max(fall, self.wanted - max(self.wanted // 4, 1), self._least))
        return self.wanted

    def _change(self, now: float, wanted: int) -> None:
        if wanted != self.wanted:
            self.wanted, self._changed_at = wanted, now
