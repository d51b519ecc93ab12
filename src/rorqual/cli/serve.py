"""`rorqual serve`"""

from concurrent.futures import Future
from dataclasses import asdict

from rorqual.cli.options import AccessOptions, ConfigFile, ModelOptions, ServerOptions, StoreFlags
from rorqual.cli.server_setup import set_up_server
from rorqual.core.errors import EngineError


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
    engine_options = options.for_engine(server.max_queue)
    with set_up_server(server, access) as server_setup:
        from rorqual.engine import Engine
        from rorqual.loading import open_pipeline, read_store_options

        with open_pipeline(
            model,
            engine_options,
            options.chat_template,
            read_store_options(**asdict(storing)),
            options.disable_rule,
            server.image_host,
        ) as pipeline:
            http, service = server_setup.server(pipeline), pipeline.service
            # A group of ranks has no such end: it restarts its own processes.
            failure = service.failure if isinstance(service, Engine) else Future[str]()
            http.exit_on(failure)
            http.run_until_stopped()
            if failure.done():
                raise EngineError(failure.result())
