"""`rorqual serve`"""

from dataclasses import asdict

from rorqual.cli.door import open_door
from rorqual.cli.options import AccessOptions, ConfigFile, ModelOptions, ServerOptions, StoreFlags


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
    with open_door(server, access) as door:
        from rorqual.loading import open_pipeline, read_store_options

        with open_pipeline(
            model,
            engine_options,
            options.chat_template,
            read_store_options(**asdict(storing)),
            options.disable_rule,
            server.image_host,
        ) as pipeline:
            door.server(pipeline).run_until_stopped()
