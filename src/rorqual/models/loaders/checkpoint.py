"""Opens a model's settings and weights, from a folder, a GGUF file or the hub."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

from rorqual.backends.integrity import MappedFile
from rorqual.backends.ops import Matrix, Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders import hub
from rorqual.models.loaders.arrays import stored_bytes
from rorqual.models.loaders.gguf.opening import Gguf
from rorqual.models.loaders.quantised import Joiner
from rorqual.models.loaders.safetensors import Shards, read_json

M = TypeVar("M")

# The settings of a multimodal config that hold for its text model too.
_SHARED = ("tie_word_embeddings", "quantization_config", "quantization", "compression_config")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A checkpoint is a model's files.

    Safetensors are fetched last, so a refused config or tensor costs no download.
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

    @classmethod
    def open(cls, name: str) -> Self:
        path = _local_path(name)
        if path and not path.is_dir():
            return cls._of_gguf(name, Gguf(path, lambda _: None))
        if not path and ":" in name:
            repo, _, file = name.partition(":")
            sibling = PurePosixPath(file).with_name
            path = hub.fetch_named_file(repo, file)
            gguf = Gguf(path, lambda part: hub.fetch_named_file(repo, str(sibling(part))))
            return cls._of_gguf(name, gguf)
        folder = path or hub.fetch_description(name)
        config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
        shards = Shards(name, folder, from_hub=path is None)
        return cls(
            name=name,
            folder=folder,
            config=config,
            generation_config=read_json(generation) if generation.exists() else {},
            find=Joiner(shards.get, config.get("quantization_config")).find,
            find_stored=shards.get,
            shards=shards,
        )

    @classmethod
    def _of_gguf(cls, name: str, gguf: Gguf) -> Self:
        return cls(
            name, gguf.folder, gguf.config, gguf.generation_config, gguf.tensors.get, "its header"
        )

    def load(self, describe: Callable[[Self], M]) -> M:
        """Have a model look its weights up, refuse any that it overlooks, and fetch them."""
        with self.shards.refusing_unused() if self.shards else nullcontext():
            model = describe(self)
        self.fetch()
        return model

    def fetch(self) -> None:
        """Download the weights if need be. Until then, a tensor has only a type and a shape."""
        if self.shards:
            self.shards.fetch()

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


def _local_path(name: str) -> Path | None:
    """Give the folder or file that `name` means, or None if it can only be on the hub."""
    if not name.strip() or not name.isprintable():
        raise StartupError(f"{name!r:.100} is neither a folder nor the name of a model")
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            if (files := sorted(path.glob("*.gguf"))) and not (path / "config.json").exists():
                raise StartupError(f"{name} has no config.json; name a GGUF file, as in {files[0]}")
            return path.absolute()
        if path.is_file():
            return path.absolute()
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot open {name:.200}: {error}") from None
    repo, colon, file = name.partition(":")
    if repo.lower().endswith(".gguf"):
        raise StartupError(f"there is no file {name}; one on the hub is named owner/repo:file")
    if repo.startswith((".", "/", "~")) or repo.endswith("/") or repo.count("/") > 1:
        raise StartupError(f"there is no folder {name}")
    if colon and (not file.lower().endswith(".gguf") or {"", ".."} & set(file.split("/"))):
        raise StartupError(f"{name}: after the colon, give the whole name of a .gguf file")
    return None
