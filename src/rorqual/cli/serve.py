"""`rorqual serve`"""

import gc
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

from rorqual.cli.options import AccessOptions, ConfigFile, ModelOptions, ServerOptions, StoreFlags
from rorqual.errors import StartupError

if TYPE_CHECKING:
    from rorqual.api.accounts import Accounts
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
    """Serve a model over OpenAI's and Anthropic's APIs.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file.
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
        _accounts(access) as accounts,
        open_pipeline(
            model,
            engine_options,
            options.chat_template,
            read_store_options(**asdict(storing)),
            options.disable_rule,
            server.image_host,
        ) as pipeline,
    ):

        def announce() -> None:
            gc.freeze()  # Full collections pause every stream; spare them what start-up made.
            gate.describe()
            summary = pipeline.service.info.summary
            print(f"Serving {pipeline.model_name} at {listener.url} with {summary}", flush=True)

        Server(create_app(pipeline, gate, accounts), listener, announce).run_until_stopped()


@contextmanager
def _accounts(access: AccessOptions) -> Iterator["Accounts"]:
    from rorqual.access.metering.ledger import Ledger
    from rorqual.access.metering.meter import Meter
    from rorqual.api.accounts import Accounts

    if access.max_concurrent is not None and access.max_concurrent < 1:
        raise StartupError(f"max-concurrent must be 1 or more, not {access.max_concurrent}")
    if str(access.usage) == "none" or not (access.usage or access.has_keys):
        yield Accounts(None, access.max_concurrent)
        return
    with closing(Meter(Ledger(access.usage))) as meter:
        yield Accounts(meter, access.max_concurrent)


def _gate(access: AccessOptions, host: str) -> "Gate":
    from rorqual.access.keyring import Keyring
    from rorqual.api.gates import KeyGate, KeylessGate

    if access.has_keys:
        return KeyGate(Keyring(access.api_key or (), access.keys))
    # The URL that the server announces must work.
    names = [*(access.allow_host or ()), *([host] if host and ":" not in host else [])]
    return KeylessGate(names, networked=access.allow_anonymous)
