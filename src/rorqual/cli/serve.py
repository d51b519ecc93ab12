"""`rorqual serve` and `rorqual fleet`"""

import asyncio
import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rorqual.cli.options import (
    AccessOptions,
    ConfigFile,
    FleetOptions,
    ModelOptions,
    SamplingOptions,
    ServerOptions,
    StoreFlags,
)
from rorqual.cli.pricing import read_sheet
from rorqual.core.errors import EngineError, StartupError
from rorqual.server.auth.keyring import Keyring
from rorqual.server.auth.origins import Origins
from rorqual.server.http.listener import Listener
from rorqual.server.metering.ledger import Ledger
from rorqual.server.metering.meter import Meter
from rorqual.util import logs

if TYPE_CHECKING:
    from rorqual.frontend.pipeline import Pipeline
    from rorqual.server.auth.checks import Auth
    from rorqual.server.http.server import HttpServer
    from rorqual.server.limits import PeerGateways

# The event loop and the engine wait this long for the GIL, behind each thread that is parsing.
_GIL_SECONDS = 0.001

_MakeServer = Callable[..., "HttpServer"]


def serve(
    model: str,
    /,
    *,
    server: ServerOptions = ServerOptions(),  # noqa: B008 (it is frozen)
    options: ModelOptions = ModelOptions(),  # noqa: B008
    storing: StoreFlags = StoreFlags(),  # noqa: B008
    access: AccessOptions = AccessOptions(),  # noqa: B008
    sampling: SamplingOptions = SamplingOptions(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs.

    Parameters
    ----------
    model
        A name or URL on the Hugging Face hub, OWNER/REPO:QUANT, a folder or a GGUF file.
    """
    engine_options = options.for_engine(server.max_queue)
    with _listening(server, access, sampling) as make_server:
        from rorqual.engine import Engine
        from rorqual.loading import open_pipeline, read_store_options

        with open_pipeline(
            model,
            engine_options,
            options.chat_template,
            read_store_options(**asdict(storing)),
            options.disable_rule,
            server.image_host,
            options.reasoning_budget,
            server.log_level,
        ) as pipeline:
            http, service = make_server(pipeline), pipeline.service
            # A group of ranks has no such end: it restarts its own processes.
            failure = service.failure if isinstance(service, Engine) else Future[str]()
            http.exit_on(failure)
            http.run_until_stopped()
            if failure.done():
                raise EngineError(failure.result())


def fleet(
    model: str,
    /,
    *,
    workers: FleetOptions = FleetOptions(),  # noqa: B008 (it is frozen)
    server: ServerOptions = ServerOptions(),  # noqa: B008
    options: ModelOptions = ModelOptions(),  # noqa: B008
    storing: StoreFlags = StoreFlags(),  # noqa: B008
    access: AccessOptions = AccessOptions(),  # noqa: B008
    sampling: SamplingOptions = SamplingOptions(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Serve a model from many workers, with the routes and the bits of one.

    Parameters
    ----------
    model
        A name or URL on the Hugging Face hub, OWNER/REPO:QUANT, a folder or a GGUF file.
    """
    engine_options, layout = options.for_engine(server.max_queue), workers.layout()
    needed = ["ray", "zmq"] if layout.ray_address else []
    needed += ["valkey"] if layout.index else []
    if not all(map(find_spec, needed)):
        raise StartupError("--ray-address and --index need the extra `fleet`: run `make install`")
    import uvloop

    from rorqual.loading import ModelFrontend, open_fleet_pipeline, read_store_options

    store_options = read_store_options(**asdict(storing))

    async def run() -> None:
        opened = open_fleet_pipeline(front, layout, engine_options, store_options, server.log_level)
        async with opened as (pipeline, others):
            http = make_server(pipeline, others, asyncio.get_running_loop())
            await http.serve_until_stopped()

    with _listening(server, access, sampling) as make_server, suppress(KeyboardInterrupt):
        front = ModelFrontend.open(
            model,
            options.chat_template,
            options.disable_rule,
            server.image_host,
            options.reasoning_budget,
        )
        uvloop.run(run())


@contextmanager
def _listening(
    server: ServerOptions, access: AccessOptions, sampling: SamplingOptions
) -> Iterator[_MakeServer]:
    """Open the port and files before the model loads, so that mistakes show early.

    The function that this gives makes the HTTP server, once there is a pipeline.
    """
    auth, defaults = _auth(access, server.host), sampling.checked()
    prices = None if server.prices is None else read_sheet(server.prices)
    listener = Listener.open(
        server.host,
        server.port,
        server.tls_cert,
        server.tls_key,
        loopback_only=not (access.has_keys or access.allow_anonymous),
    )
    with logs.queued_stderr(server.log_level), listener.socket, ExitStack() as stack:
        if access.max_concurrent is not None and access.max_concurrent < 1:
            raise StartupError(f"max-concurrent must be 1 or more, not {access.max_concurrent}")
        metered = str(access.usage) != "none" and (access.usage or access.has_keys)
        meter = stack.enter_context(closing(Meter(Ledger(access.usage)))) if metered else None
        observers = []
        if server.trace_log:
            from rorqual.tools.traces.recorder import TraceLog

            observers.append(stack.enter_context(closing(TraceLog(server.trace_log))))

        def make_server(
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
                auth.describe()
                summary = pipeline.service.info.summary
                print(f"Serving {pipeline.model_name} at {listener.url} with {summary}", flush=True)

            pipeline = pipeline.served_as(server.served_model_name, defaults)
            accounts = Accounts(meter, access.max_concurrent, peers)
            app = create_app(pipeline, auth, accounts, prices, observers)
            return HttpServer(app, listener, announce, loop)

        yield make_server


def _auth(access: AccessOptions, host: str) -> "Auth":
    from rorqual.server.auth.checks import KeyAuth, KeylessAuth

    origins = Origins(access.allow_origin or ())
    if access.has_keys:
        return KeyAuth(Keyring(access.api_key or (), access.keys), origins)
    # The URL that the server announces must work.
    names = [*(access.allow_host or ()), *([host] if host and ":" not in host else [])]
    return KeylessAuth(names, networked=access.allow_anonymous, origins=origins)
