"""Sets up HTTP for `serve` and `fleet` before the model loads, so that mistakes show early."""

import asyncio
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rorqual.cli.options import AccessOptions, ServerOptions
from rorqual.cli.pricing import read_sheet
from rorqual.core.errors import StartupError
from rorqual.util import logs

if TYPE_CHECKING:
    from rorqual.frontend.pipeline import Pipeline
    from rorqual.server.auth.checks import Auth
    from rorqual.server.context import RequestObserver
    from rorqual.server.http.listener import Listener
    from rorqual.server.http.server import HttpServer
    from rorqual.server.limits import PeerGateways
    from rorqual.server.metering.meter import Meter
    from rorqual.server.metering.prices import PriceSheet

# The event loop and the engine wait this long for the GIL, behind each thread that is parsing.
_GIL_SECONDS = 0.001


@dataclass(frozen=True)
class ServerSetup:
    listener: "Listener"
    auth: "Auth"
    meter: "Meter | None"
    concurrency: int | None
    prices: "PriceSheet | None"
    observers: list["RequestObserver"]

    def server(
        self,
        pipeline: "Pipeline",
        peers: "PeerGateways | None" = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> "HttpServer":
        from rorqual.server.app import create_app
        from rorqual.server.http.server import HttpServer
        from rorqual.server.limits import Accounts

        def announce() -> None:
            gc.freeze()  # Full collections pause every stream; spare them what start-up made.
            sys.setswitchinterval(_GIL_SECONDS)
            self.auth.describe()
            url, summary = self.listener.url, pipeline.service.info.summary
            print(f"Serving {pipeline.model_name} at {url} with {summary}", flush=True)

        accounts = Accounts(self.meter, self.concurrency, peers)
        app = create_app(pipeline, self.auth, accounts, self.prices, self.observers)
        return HttpServer(app, self.listener, announce, loop)


@contextmanager
def set_up_server(server: ServerOptions, access: AccessOptions) -> Iterator[ServerSetup]:
    from rorqual.server.http.listener import Listener
    from rorqual.server.metering.ledger import Ledger
    from rorqual.server.metering.meter import Meter

    auth = _auth(access, server.host)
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
        observers: list[RequestObserver] = []
        if server.trace_log:
            from rorqual.tools.traces.recorder import TraceLog

            observers.append(stack.enter_context(closing(TraceLog(server.trace_log))))
        yield ServerSetup(listener, auth, meter, access.max_concurrent, prices, observers)


def _auth(access: AccessOptions, host: str) -> "Auth":
    from rorqual.server.auth.checks import KeyAuth, KeylessAuth
    from rorqual.server.auth.keyring import Keyring

    if access.has_keys:
        return KeyAuth(Keyring(access.api_key or (), access.keys))
    # The URL that the server announces must work.
    names = [*(access.allow_host or ()), *([host] if host and ":" not in host else [])]
    return KeylessAuth(names, networked=access.allow_anonymous)
