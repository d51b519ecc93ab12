"""`rorqual serve`"""

import gc
import logging
from dataclasses import asdict

from rorqual.cli.options import ConfigFile, ModelOptions, ServerOptions, StoreFlags


def serve(
    model: str,
    /,
    *,
    server: ServerOptions = ServerOptions(),  # noqa: B008 (it is frozen)
    options: ModelOptions = ModelOptions(),  # noqa: B008
    storing: StoreFlags = StoreFlags(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Serve a model over an OpenAI-compatible API.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, or a folder.
    """
    from rorqual.api.listener import Listener

    engine_options = options.for_engine(server.max_queue)
    listener = Listener.open(server.host, server.port, server.tls_cert, server.tls_key)

    from rorqual.api.app import create_app
    from rorqual.api.server import Server
    from rorqual.loading import open_pipeline, read_store_options

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rorqual").setLevel(logging.INFO)
    with (
        listener.socket,
        open_pipeline(
            model, engine_options, options.chat_template, read_store_options(**asdict(storing))
        ) as pipeline,
    ):

        def announce() -> None:
            gc.freeze()  # Full collections pause every stream; spare them what start-up made.
            summary = pipeline.service.info.summary
            print(f"Serving {pipeline.model_name} at {listener.url} with {summary}", flush=True)

        Server(create_app(pipeline), listener, announce).run_until_stopped()
