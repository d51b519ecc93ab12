"""From a model's name to a running pipeline. The commands and `LLM` both start here."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rorqual.engine import Engine
from rorqual.models import load_model
from rorqual.models.checkpoint import Checkpoint
from rorqual.options import EngineOptions, StoreOptions
from rorqual.prompt.codec import Codec
from rorqual.prompt.pipeline import Pipeline
from rorqual.store.store import Store


@contextmanager
def open_pipeline(
    model: str,
    options: EngineOptions,
    chat_template: Path | None = None,
    store_options: StoreOptions = StoreOptions(),  # noqa: B008 (it is frozen)
) -> Iterator[Pipeline]:
    checkpoint = Checkpoint.open(model)
    # The quick steps come first, so that their errors do not wait for the weights to be packed.
    network = load_model(checkpoint)
    codec = Codec.load(
        checkpoint.folder, checkpoint.config, checkpoint.generation_config, chat_template
    )
    store = Store.open(store_options)
    try:
        engine = Engine.open(network, options, store)
    except BaseException:
        store.close()
        raise
    with closing(engine):
        yield Pipeline(checkpoint.name, codec, engine)
