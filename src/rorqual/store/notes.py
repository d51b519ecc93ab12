"""The front end's notes: in memory at once, and in every tier soon after."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from rorqual.notes import MemoryNotes
from rorqual.request import Scope
from rorqual.store.keys import Chain
from rorqual.store.lane import Lane

PATIENCE = 1.0  # Seconds, for a tier's answer.
_RENEW_SECONDS = 60  # A conversation reads all its notes on every turn; renew them less often.
_RENEWALS_REMEMBERED = 1 << 16
_LARGE_BYTES = 1 << 17


class StoredNotes:
    def __init__(self, lanes: Sequence[Lane], naming_key: bytes) -> None:
        self._lanes, self._naming_key = lanes, naming_key
        # Apart, or a few images would push out the notes of thousands of replies.
        self._small, self._large = MemoryNotes(), MemoryNotes()
        self._renewed: dict[int, float] = {}

    def get(self, scope: Scope, name: bytes, retention: float) -> bytes | None:
        value = self._large.get(scope, name, retention) or self._small.get(scope, name, retention)
        if value is None and self._lanes:
            chain = Chain.of_note(scope, name, self._naming_key)
            found = (_read(lane, chain) for lane in self._lanes)
            value = next((each for each in found if each is not None), None)
        if value is not None:
            self.put(scope, name, value, retention)
        return value

    def put(self, scope: Scope, name: bytes, value: bytes, retention: float) -> None:
        """Every tier that lacks the note gets it, and the others renew it."""
        memory = self._small if len(value) < _LARGE_BYTES else self._large
        memory.put(scope, name, value, retention)
        if self._lanes and retention > 0 and self._is_due(scope, name, retention):
            chain = Chain.of_note(scope, name, self._naming_key)
            for lane in self._lanes:
                lane.write(lambda shelf: shelf.save_note(chain, value, retention), len(value))

    def _is_due(self, scope: Scope, name: bytes, retention: float) -> bool:
        key, now = hash((scope, name, retention)), time.monotonic()
        if now < self._renewed.get(key, -math.inf) + min(_RENEW_SECONDS, retention / 20):
            return False
        if len(self._renewed) >= _RENEWALS_REMEMBERED:
            self._renewed.clear()
        self._renewed[key] = now
        return True


def _read(lane: Lane, chain: Chain) -> bytes | None:
    shelf = lane.shelf
    if shelf.pace.answers_at_once():  # A change of threads would cost more than the call.
        return shelf.read_note(chain)
    if shelf.pace.latency() < PATIENCE:
        reading = lane.readers.submit(shelf.read_note, chain)
        with suppress(TimeoutError):
            return reading.result(PATIENCE)
        reading.cancel()
    shelf.faults.report("slow", "a note was not waited for")
    return None
