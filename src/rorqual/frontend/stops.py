"""Stop strings, found in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopScanner:
    """Cuts the text before the stop string that is complete first, however the text is divided."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """The text that can no longer become part of a stop string."""
        if not self._stops:
            return text
        held, text = len(self._held), self._held + text
        matches = [
            (at + len(stop), at)
            for stop in self._stops  # None ends in what was held, so most of that need not be read.
            if (at := text.find(stop, max(held - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.found, self._held = text[start:end], ""
            return text[:start]
        safe = 0
        while not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
