"""Runs the app under uvicorn, and stops it without cutting a reply short."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import uvicorn
import uvloop
from starlette.types import ASGIApp

from rorqual.server.http.listener import BACKLOG, Listener
from rorqual.server.http.protocol import StallGuardedHttp
from rorqual.util.host import allow_many_connections

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep theirs, or a request may meet a closing one.
_POLL_SECONDS = 0.02
_GOODBYE_POLLS = 50
_OUTAGE_SECONDS = 2  # For /health to tell of a failure before the port closes.
_EXIT_SECONDS = 10  # For the store to be flushed, once the process must end whatever happens.


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        listener: Listener,
        on_ready: Callable[[], None],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        tls = listener.tls
        super().__init__(
            uvicorn.Config(
                app,
                http=StallGuardedHttp,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level=logging.WARNING,
                access_log=False,
                proxy_headers=False,
                backlog=BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                ssl_context_factory=(lambda config, default: tls) if tls else None,
            )
        )
        self._listener = listener
        self._on_ready = on_ready
        self._stopping = asyncio.Event()
        self.loop = loop or uvloop.new_event_loop()

    def run_until_stopped(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self.serve_until_stopped())

    async def serve_until_stopped(self) -> None:
        allow_many_connections()
        await self.serve([self._listener.socket])

    def stop(self) -> None:
        """Stop once running requests finish. A second call drops them. Call it on `loop`."""
        if self._stopping.is_set():
            self._drop_connections()
        self._stopping.set()

    def exit_on(self, failure: Future[str]) -> None:
        """Stop, and see that the process ends, if the service is lost for good."""

        def stop_soon(_: object) -> None:
            _exit_after(_OUTAGE_SECONDS + _EXIT_SECONDS)
            with suppress(RuntimeError):  # It has stopped already.
                self.loop.call_soon_threadsafe(self.loop.call_later, _OUTAGE_SECONDS, self.stop)

        failure.add_done_callback(stop_soon)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Catch signals. Unlike uvicorn, never raise them again: an orderly stop is a success."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.loop.add_signal_handler(number, self._take_signal)
        yield

    async def main_loop(self) -> None:
        """Wait to be stopped. Unlike uvicorn's loop, this does not wake ten times a second."""
        self._on_ready()
        await self._stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state = self.server_state
        for server in self.servers:
            server.close()
        for connection in list(state.connections):
            connection.shutdown()
        if state.tasks:
            log.info("finishing %d running requests; signal again to drop them", len(state.tasks))
        while state.tasks or any(c.transport.get_write_buffer_size() for c in state.connections):
            await asyncio.sleep(_POLL_SECONDS)
        # An idle client never answers the closing message of TLS, so the wait for that is short.
        for _ in range(_GOODBYE_POLLS):
            if state.connections:
                await asyncio.sleep(_POLL_SECONDS)
        self._drop_connections()

    def _take_signal(self) -> None:
        if self._stopping.is_set():
            _exit_after(_EXIT_SECONDS)
        self.stop()

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _exit_after(seconds: float) -> None:
    """End the process with status 1 if it is still there by then, whatever it is waiting for."""
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()
