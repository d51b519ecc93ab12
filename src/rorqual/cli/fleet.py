"""`rorqual fleet`"""

import asyncio
import contextlib
from dataclasses import asdict
from importlib.util import find_spec

from rorqual.cli.options import (
    AccessOptions,
    ConfigFile,
    FleetOptions,
    ModelOptions,
    ServerOptions,
    StoreFlags,
)
from rorqual.cli.server_setup import set_up_server
from rorqual.core.errors import StartupError


def fleet(
    model: str,
    /,
    *,
    workers: FleetOptions = FleetOptions(),  # noqa: B008 (it is frozen)
    server: ServerOptions = ServerOptions(),  # noqa: B008
    options: ModelOptions = ModelOptions(),  # noqa: B008
    storing: StoreFlags = StoreFlags(),  # noqa: B008
    access: AccessOptions = AccessOptions(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Serve a model from many workers, with the routes and the bits of one.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file.
    """
    engine_options, layout = options.for_engine(server.max_queue), workers.layout()
    needed = [
        *(["ray", "zmq"] if layout.ray_address else []),
        *(["valkey"] if layout.index else []),
    ]
    if not all(map(find_spec, needed)):
        raise StartupError("--ray-address and --index need the extra `fleet`: run `make install`")
    import uvloop

    from rorqual.loading import ModelFrontend, open_fleet_pipeline, read_store_options

    store_options = read_store_options(**asdict(storing))

    async def run() -> None:
        opened = open_fleet_pipeline(front, layout, engine_options, store_options)
        async with opened as (pipeline, others):
            http = server_setup.server(pipeline, others, asyncio.get_running_loop())
            await http.serve_until_stopped()

    with set_up_server(server, access) as server_setup, contextlib.suppress(KeyboardInterrupt):
        front = ModelFrontend.open(
            model, options.chat_template, options.disable_rule, server.image_host
        )
        uvloop.run(run())
