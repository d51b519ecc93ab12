"""The HTTP side of `serve` and `fleet`. It opens before the model loads, so mistakes show early."""

import asyncio
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rorqual import logs
from rorqual.cli.options import AccessOptions, ServerOptions
from rorqual.cli.pricing import read_sheet
from rorqual.errors import StartupError

if TYPE_CHECKING:
    from rorqual.access.metering.meter import Meter
    from rorqual.access.metering.prices import PriceSheet
    from rorqual.api.accounts import Siblings
    from rorqual.api.calls import Watcher
    from rorqual.api.gates import Gate
    from rorqual.api.listener import Listener
    from rorqual.api.server import Server
    from rorqual.prompt.pipeline import Pipeline

# The event loop and the engine wait this long for the GIL, behind each thread that is parsing.
_GIL_SECONDS = 0.001


@dataclass(frozen=True)
class Door:
    listener: "Listener"
    gate: "Gate"
    meter: "Meter | None"
    concurrency: int | None
    prices: "PriceSheet | None"
    watchers: list["Watcher"]

    def server(
        self,
        pipeline: "Pipeline",
        siblings: "Siblings | None" = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> "Server":
        from rorqual.api.accounts import Accounts
        from rorqual.api.app import create_app
        from rorqual.api.server import Server

        def announce() -> None:
            gc.freeze()  # Full collections pause every stream; spare them what start-up made.
            sys.setswitchinterval(_GIL_SECONDS)
            self.gate.describe()
            url, summary = self.listener.url, pipeline.service.info.summary
            print(f"Serving {pipeline.model_name} at {url} with {summary}", flush=True)

        accounts = Accounts(self.meter, self.concurrency, siblings)
        app = create_app(pipeline, self.gate, accounts, self.prices, self.watchers)
        return Server(app, self.listener, announce, loop)


@contextmanager
def open_door(server: ServerOptions, access: AccessOptions) -> Iterator[Door]:
    from rorqual.access.metering.ledger import Ledger
    from rorqual.access.metering.meter import Meter
    from rorqual.api.listener import Listener

    gate = _gate(access, server.host)
    prices = None if server.prices is None else read_sheet(server.prices)
    listener = Listener.open(
        server.host,
        server.port,
        server.tls_cert,
        server.tls_key,
        loopback_only=not (access.has_keys or access.allow_anonymous),
    )
    with logs.queued_stderr(), listener.socket, ExitStack() as stack:
        if access.max_concurrent is not None and access.max_concurrent < 1:
            raise StartupError(f"max-concurrent must be 1 or more, not {access.max_concurrent}")
        metered = str(access.usage) != "none" and (access.usage or access.has_keys)
        meter = stack.enter_context(closing(Meter(Ledger(access.usage)))) if metered else None
        watchers: list[Watcher] = []
        if server.trace_log:
            from rorqual.api.trace_log import TraceLog

            watchers.append(stack.enter_context(closing(TraceLog(server.trace_log))))
        yield Door(listener, gate, meter, access.max_concurrent, prices, watchers)


def _gate(access: AccessOptions, host: str) -> "Gate":
    from rorqual.access.keyring import Keyring
    from rorqual.api.gates import KeyGate, KeylessGate

    if access.has_keys:
        return KeyGate(Keyring(access.api_key or (), access.keys))
    # The URL that the server announces must work.
    names = [*(access.allow_host or ()), *([host] if host and ":" not in host else [])]
    return KeylessGate(names, networked=access.allow_anonymous)
