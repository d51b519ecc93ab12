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
    if not all(map(find_spec, ("ray", "zmq", "valkey", "psutil"))):
        raise StartupError("a fleet needs the extra `fleet`: run `make install`")
    import uvloop

    from rorqual.distributed.launch.opening import open_fleet
    from rorqual.loading import ModelFrontend, read_store_options

    engine_options, layout = options.for_engine(server.max_queue), workers.layout()
    store_options = read_store_options(**asdict(storing))

    async def run() -> None:
        async with open_fleet(front, layout, engine_options, store_options) as (pipeline, siblings):
            await server_setup.server(
                pipeline, siblings, asyncio.get_running_loop()
            ).serve_until_stopped()

    with set_up_server(server, access) as server_setup, contextlib.suppress(KeyboardInterrupt):
        front = ModelFrontend.open(
            model, options.chat_template, options.disable_rule, server.image_host
        )
        uvloop.run(run())
