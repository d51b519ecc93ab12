"""The interface of a multimodal model's vision tower."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import msgspec

from rorqual.backends.step import Backend, Floats
from rorqual.core.errors import StartupError
from rorqual.core.options import WeightFormat
from rorqual.core.request import Image
from rorqual.images.layout import ImageLayout
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.safetensors import read_json

S = TypeVar("S")


class Placement(NamedTuple):
    """What a language model needs to know of an image's tokens, beside their rows."""

    columns: Callable[[Image], int] | None = None  # For M-RoPE: the width of an image's grid.
    span: int = 0  # If they all see each other: the most tokens that an image has.
    token: int | None = None  # The id that the model reads for each, if not the prompt's.


class LoadedTower(Protocol):
    width: int  # Of a row.
    numerics: str  # It names all that can change a row's bits, given the pixels.
    placement: Placement

    @property
    def layout(self) -> ImageLayout: ...

    def encode(self, image: Image) -> Iterator[Floats]:
        """Yield the image's embeddings in runs, so that the caller may stop between them."""


class Tower(Protocol):
    def load(self, backend: Backend, weights: WeightFormat | None) -> LoadedTower: ...


@runtime_checkable
class Multimodal(Protocol):
    """A model whose `forward` takes the tower's rows through `Ops.input_embeddings`.

    Its class also has `image_layout(checkpoint)`, which reads no weights. For a checkpoint without
    vision that gives None, and the model has no `tower`.
    """

    @property
    def tower(self) -> Tower: ...


def read_beside(checkpoint: Checkpoint, file: str) -> dict[str, Any]:
    """Fetch and read a JSON file that only vision models have. An absent one reads as empty."""
    return read_json(path) if (path := checkpoint.beside(file)) else {}


def convert_settings(given: object, shape: type[S], source: str) -> S:
    """Check a file's settings against a struct. Errors call the file `source`."""
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        raise StartupError(f"{source}: {str(error).replace('`$.', '`'):.300}") from None
