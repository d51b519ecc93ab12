"""Dropping a client that has stopped reading.

It would otherwise keep its reply in memory, and one of its key's places, for ever.
"""

import asyncio

from rorqual.server.http.heads import BoundedHttp

STALL_SECONDS = 300.0


class StallGuardedHttp(BoundedHttp):
    _check: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_later()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_checking()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_checking()

    def _check_later(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._check = self.loop.call_later(STALL_SECONDS, self._drop_unless_below, unsent)

    def _drop_unless_below(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._check_later()
        else:
            self.transport.abort()

    def _stop_checking(self) -> None:
        if self._check:
            self._check.cancel()
