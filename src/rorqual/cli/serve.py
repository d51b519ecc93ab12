"""`rorqual serve` and `rorqual fleet`"""

import asyncio
import gc
import sys
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import uvloop
from cyclopts import Parameter

from rorqual.cli.options import (
    MODEL_GROUP,
    AccessOptions,
    ConfigFile,
    FleetOptions,
    ModelOptions,
    SamplingOptions,
    ServerOptions,
    StoreFlags,
)
from rorqual.cli.pricing import read_sheet
from rorqual.cli.served_models import Models, read_specs
from rorqual.core.errors import EngineError, StartupError
from rorqual.core.options import ModelSpec, StoreOptions
from rorqual.server.auth.keyring import Keyring
from rorqual.server.auth.origins import Origins
from rorqual.server.http.listener import Listener
from rorqual.server.metering.ledger import Ledger
from rorqual.server.metering.meter import Meter
from rorqual.util import logs
from rorqual.util.host import has_gpu
from rorqual.util.units import parse_size

if TYPE_CHECKING:
    from rorqual.server.auth.checks import Auth
    from rorqual.server.http.server import HttpServer
    from rorqual.server.limits import PeerGateways
    from rorqual.server.registry.registry import ModelRegistry
    from rorqual.serving import Shared

# The event loop and the engine wait this long for the GIL, behind each thread that is parsing.
_GIL_SECONDS = 0.001

_MakeServer = Callable[..., "HttpServer"]


def serve(
    model: Models,
    /,
    *,
    server: ServerOptions = ServerOptions(),  # noqa: B008 (it is frozen)
    options: ModelOptions = ModelOptions(),  # noqa: B008
    memory_budget: Annotated[str | None, Parameter(group=MODEL_GROUP)] = None,
    storing: StoreFlags = StoreFlags(),  # noqa: B008
    access: AccessOptions = AccessOptions(),  # noqa: B008
    sampling: SamplingOptions = SamplingOptions(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Serve one or more models over OpenAI's and Anthropic's APIs.

    Parameters
    ----------
    memory_budget
        With several models, the most that the weights and KV of those in memory take together,
        such as 24G. By default, what is free.
    """
    budget = None if memory_budget is None else parse_size("memory-budget", memory_budget)
    if budget == 0:
        raise StartupError("memory-budget must be above 0")
    specs = read_specs(model or (), config, server, options, sampling)
    with _listening(server, access, specs) as make_server:
        from rorqual.loading import read_store_options

        store_options = read_store_options(**asdict(storing))
        if len(specs) == 1:
            _serve_one(specs[0], store_options, server, make_server)
            return
        from rorqual.serving import open_models

        async def run(shared: "Shared") -> None:
            kv = options.for_engine(server.max_queue).memory
            async with open_models(specs, server.default_model, shared, budget, kv) as models:
                await _serve_until_stopped(make_server(models), shared.failure)

        _run(run, store_options, server)


def fleet(
    model: Models,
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
    """Serve one or more models from many workers, with the routes and the bits of one."""
    specs = read_specs(model or (), config, server, options, sampling, workers)
    layout = specs[0].layout  # Only their workers differ.
    assert layout
    needed = ["ray", "zmq"] if layout.ray_address else []
    needed += ["valkey"] if layout.index else []
    if not all(map(find_spec, needed)):
        raise StartupError("--ray-address and --index need the extra `fleet`: run `make install`")
    from rorqual.distributed.fleet import open_fleet
    from rorqual.loading import read_store_options
    from rorqual.serving import open_fleet_models

    async def run(shared: "Shared") -> None:
        async with (
            open_fleet(layout, shared.store) as opened,
            open_fleet_models(specs, server.default_model, shared, opened) as models,
        ):
            await _serve_until_stopped(make_server(models, opened.others), shared.failure)

    store_options = read_store_options(**asdict(storing))
    with _listening(server, access, specs) as make_server:
        _run(run, store_options, server)


def _serve_one(
    spec: ModelSpec, storing: StoreOptions, server: ServerOptions, make_server: _MakeServer
) -> None:
    """Load the model before serving, and end if it fails."""
    from rorqual.engine import Engine
    from rorqual.loading import ModelFrontend
    from rorqual.server.registry.registry import ModelRegistry
    from rorqual.store.store import Store

    async def run() -> None:
        models = ModelRegistry.of(pipeline.served_as(spec.name, spec.sampling))
        # A group of ranks has no such end: it restarts its own processes.
        failure = service.failure if isinstance(service, Engine) else Future[str]()
        await _serve_until_stopped(make_server(models), failure)

    front, store = ModelFrontend.of(spec), Store.open(storing)
    with front.running(spec.engine, store, storing, server.log_level) as service:
        pipeline = front.pipeline(service, store, storing.retention)
        uvloop.run(run())


def _run(
    main: Callable[["Shared"], Coroutine[None, None, None]],
    storing: StoreOptions,
    server: ServerOptions,
) -> None:
    from rorqual.serving import Shared
    from rorqual.store.store import Store

    with suppress(KeyboardInterrupt), closing(Store.open(storing)) as store:
        uvloop.run(main(Shared(store, storing, server.log_level, Future())))


async def _serve_until_stopped(http: "HttpServer", failure: Future[str]) -> None:
    http.exit_on(failure)
    await http.serve_until_stopped()
    if failure.done():
        raise EngineError(failure.result())


@contextmanager
def _listening(
    server: ServerOptions, access: AccessOptions, specs: list[ModelSpec]
) -> Iterator[_MakeServer]:
    """Open the port and files before the model loads, so that mistakes show early.

    The function that this gives makes the HTTP server, on the running event loop.
    """
    auth = _auth(access, server.host)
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
            models: "ModelRegistry", peers: "PeerGateways | None" = None
        ) -> "HttpServer":
            from rorqual.server.app import create_app
            from rorqual.server.http.server import HttpServer
            from rorqual.server.limits import Accounts

            def announce() -> None:
                gc.freeze()  # Full collections pause every stream; spare them what start-up made.
                sys.setswitchinterval(_GIL_SECONDS)
                auth.describe()
                names = ",".join(model.name for model in models.models)
                summary = models.summary + _about_an_idle_gpu(specs)
                print(f"Serving {names} at {listener.url} with {summary}", flush=True)

            accounts = Accounts(meter, access.max_concurrent, peers)
            app = create_app(models, auth, accounts, prices, observers)
            return HttpServer(app, listener, announce, asyncio.get_running_loop())

        yield make_server


def _about_an_idle_gpu(specs: list[ModelSpec]) -> str:
    if has_gpu() and all(spec.engine.backend == "cpu" for spec in specs):
        return ". The GPU is idle: --backend torch uses it"
    return ""


def _auth(access: AccessOptions, host: str) -> "Auth":
    from rorqual.server.auth.checks import KeyAuth, KeylessAuth

    origins = Origins(access.allow_origin or ())
    if access.has_keys:
        return KeyAuth(Keyring(access.api_key or (), access.keys), origins)
    # The URL that the server announces must work.
    names = [*(access.allow_host or ()), *([host] if host and ":" not in host else [])]
    return KeylessAuth(names, networked=access.allow_anonymous, origins=origins)
