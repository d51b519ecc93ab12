"""`rorqual serve`"""

import gc
import logging
from dataclasses import asdict
from typing import TYPE_CHECKING

from rorqual.cli.options import AccessOptions, ConfigFile, ModelOptions, ServerOptions, StoreFlags

if TYPE_CHECKING:
    from rorqual.api.gates import Gate


def serve(
    model: str,
    /,
    *,
    server: ServerOptions = ServerOptions(),  # noqa: B008 (it is frozen)
    options: ModelOptions = ModelOptions(),  # noqa: B008
    storing: StoreFlags = StoreFlags(),  # noqa: B008
    access: AccessOptions = AccessOptions(),  # noqa: B008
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
    gate = _gate(access, server.host)
    listener = Listener.open(
        server.host,
        server.port,
        server.tls_cert,
        server.tls_key,
        loopback_only=not (access.has_keys or access.allow_anonymous),
    )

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
            gate.describe()
            summary = pipeline.service.info.summary
            print(f"Serving {pipeline.model_name} at {listener.url} with {summary}", flush=True)

        Server(create_app(pipeline, gate), listener, announce).run_until_stopped()


def _gate(access: AccessOptions, host: str) -> "Gate":
    from rorqual.access.keyring import Keyring
    from rorqual.api.gates import KeyGate, KeylessGate

    if access.has_keys:
        return KeyGate(Keyring(access.api_key or (), access.keys))
    # The URL that the server announces must work.
    names = [*(access.allow_host or ()), *([host] if host and ":" not in host else [])]
    return KeylessGate(names, networked=access.allow_anonymous)
