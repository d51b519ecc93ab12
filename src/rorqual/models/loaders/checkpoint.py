"""Opens a model's settings and weights, from a folder, a GGUF file or the hub."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from blake3 import blake3

from rorqual.backends.integrity import MappedFile
from rorqual.backends.ops import Matrix, Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders import hub
from rorqual.models.loaders.arrays import stored_bytes
from rorqual.models.loaders.gguf.opening import Gguf
from rorqual.models.loaders.quantised import Joiner
from rorqual.models.loaders.quantised.config import autogptq_file, with_quantisation
from rorqual.models.loaders.safetensors import Shards, read_json
from rorqual.models.loaders.sources import Source, locate

M = TypeVar("M")

# The settings of a multimodal config that hold for its text model too.
_SHARED = ("tie_word_embeddings", "quantization_config", "quantization", "compression_config")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A checkpoint is a model's files.

    Weights are fetched last, so a refused config or tensor costs no download.
    """

    name: str  # As the user gave it.
    folder: Path  # It holds the tokenizer and the chat template.
    config: dict[str, Any]
    generation_config: dict[str, Any]
    find: Callable[[str], Tensor | None]
    config_name: str = "config.json"  # For errors.
    find_stored: Callable[[str], Tensor | None] = lambda name: None  # Values apart from scales.
    stored_name: Callable[[str], str] = str  # Of a tensor that `find` lacks, for errors.
    shards: Shards | None = None
    source: Source | None = None
    check: Callable[[Any], None] = lambda model: None  # It may refuse one before the download.

    @classmethod
    def open(cls, name: str) -> Self:
        source = locate(name)
        if source.gguf:
            gguf = Gguf(source.folder / source.gguf, source.open_gguf, source.find_projector)
            source = replace(source, projector=gguf.projector)
            settings, find = (gguf.config, gguf.generation_config), gguf.tensors.get
            return cls(name, gguf.folder, *settings, find, "its header", find, source=source)
        folder = source.folder
        if source.repo:
            hub.fetch_description(source.repo, folder)
        config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
        config = with_quantisation(config, folder)
        alias = autogptq_file(config.get("quantization_config"))
        shards = Shards(source.repo or name, folder, from_hub=bool(source.repo), alias=alias)
        quantisation = config.get("quantization_config")
        return cls(
            name=name,
            folder=folder,
            config=config,
            generation_config=read_json(generation) if generation.exists() else {},
            find=_with_recipe(Joiner(shards.get, quantisation).find, quantisation),
            find_stored=shards.get,
            shards=shards,
            source=source,
        )

    @property
    def exact_name(self) -> str:
        return self.source.exact_name if self.source else self.name

    def load(self, describe: Callable[[Self], M]) -> M:
        """Have a model look its weights up, refuse any that it overlooks, and fetch them."""
        with self.shards.refusing_unused() if self.shards else nullcontext():
            model = describe(self)
        self.check(model)
        self.fetch()
        return model

    def fetch(self) -> None:
        """Download the weights if need be. Until then, a tensor has only a type and a shape."""
        if self.shards:
            self.shards.fetch()
        elif self.source:
            self.source.fetch_gguf()

    def beside(self, file: str) -> Path | None:
        """Give a file that lies beside the config, if there is one. It is fetched if need be."""
        if self.source and not self.source.gguf:
            return self.source.fetch(file)
        return path if (path := self.folder / file).exists() else None

    def ignore(self, *modules: str) -> None:
        """Let the checkpoint hold modules that the model does without."""
        for module in modules:
            self.find(f"{module}.weight")
            self.find(f"{module}.bias")

    def text_model(self) -> Self:
        """View a multimodal checkpoint's text model."""
        outer, text = self.config, self.config.get("text_config") or {}
        if not isinstance(text, dict):
            raise StartupError(f"{self.name}: config.json: text_config must be an object")
        text = text | {name: outer[name] for name in _SHARED if outer.get(name) is not None}
        return replace(self.text_weights(), config=text, config_name="config.json's text_config")

    def text_weights(self) -> Self:
        """Find a text model's tensors under any of the names that multimodal models give them."""

        def look(find: Callable[[str], Tensor | None], name: str) -> Tensor | None:
            inner = name.removeprefix("model.")
            names = (f"language_model.{name}", f"model.language_model.{inner}", name)
            return next(filter(None, map(find, names)), None)

        stored = partial(look, self.find_stored)
        return replace(self, find=partial(look, self.find), find_stored=stored)

    def renamed(self, parts: dict[str, str]) -> Self:
        """View a family's tensors under the usual names, whose `parts` it spells otherwise."""

        def stored_name(name: str) -> str:
            for usual, own in parts.items():
                name = name.replace(usual, own)
            return name

        return replace(
            self, find=lambda name: self.find(stored_name(name)), stored_name=stored_name
        )

    def tensor(self, name: str, *shape: int) -> Tensor:
        if not (tensor := self.find(name)):
            raise StartupError(f"{self.name}: the weights lack tensor {self.stored_name(name)}")
        if tensor.shape != shape:
            raise StartupError(
                f"{self.name}: tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but {self.config_name} implies {list(shape)}"
            )
        return tensor

    def bytes(self, name: str, kind: str, *shape: int) -> MappedFile:
        """Give the place of a tensor that stays in its file."""
        tensor = replace(self, find=self.find_stored).tensor(name, *shape)
        if str(tensor.dtype) != kind:
            raise StartupError(
                f"{tensor.file}: tensor {name} is {tensor.dtype}, but must be {kind}"
            )
        return MappedFile(tensor.file, tensor.offset, stored_bytes(kind, shape))

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> Matrix:
        """Stack the linear modules that `outputs` names, which all read the same input."""
        return Matrix(
            tuple(self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()),
            tuple(self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias),
        )


def _with_recipe(
    find: Callable[[str], Tensor | None], settings: object
) -> Callable[[str], Tensor | None]:
    recipe = blake3(repr(settings).encode()).hexdigest(16)  # They may name every module.
    return lambda name: (tensor := find(name)) and replace(tensor, recipe=recipe)
