"""A model's files, from a folder or the hub."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rorqual.backends.ops import Matrix, Tensor
from rorqual.errors import StartupError
from rorqual.models import hub
from rorqual.models.safetensors import Shard

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The weights are fetched at the first look-up, so a refused config costs no download."""

    name: str  # As the user gave it.
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    from_hub: bool = False

    @classmethod
    def open(cls, name_or_folder: str) -> Self:
        folder = _local_folder(name_or_folder)
        from_hub = folder is None
        folder = folder or hub.fetch_description(name_or_folder)
        config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
        return cls(
            name=name_or_folder,
            folder=folder,
            config=config,
            generation_config=read_json(generation) if generation.exists() else {},
            from_hub=from_hub,
        )

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._shards:
            raise StartupError(f"{self.name}: the weights lack tensor {name}")
        tensor = self._shards[name].tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{self.name}: tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> Matrix:
        """Stack the linear modules that `outputs` names, which all read the same input."""
        return Matrix(
            tuple(self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()),
            tuple(self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias),
        )

    @cached_property
    def _shards(self) -> dict[str, Shard]:
        """The shard of each tensor."""
        # Whichever is here already spares a question to the hub.
        for file in sorted((WEIGHTS, INDEX), key=lambda file: not (self.folder / file).exists()):
            if self._fetch(file):
                return self._read_index() if file == INDEX else self._read_single()
        if self.from_hub or any(self.folder.glob("*.bin")):
            raise StartupError(
                f"{self.name} has no {WEIGHTS}; weights in other formats, such as PyTorch's .bin "
                "files, must first be converted to safetensors"
            )
        raise StartupError(f"{self.name} has no weights: neither {WEIGHTS} nor {INDEX} is there")

    def _read_single(self) -> dict[str, Shard]:
        shard = Shard(self.folder / WEIGHTS)
        return dict.fromkeys(shard.names, shard)

    def _read_index(self) -> dict[str, Shard]:
        index = self.folder / INDEX
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise StartupError(f"{index} is damaged: its weight_map must map tensors to files")
        shards = {}
        for file in sorted(set(files.values())):
            if Path(file).is_absolute() or ".." in Path(file).parts or not file.isprintable():
                raise StartupError(f"{index} names a shard outside its folder: {file!r:.100}")
            if not self._fetch(file):
                raise StartupError(f"{self.name}: shard {file} is missing")
            shards[file] = Shard(self.folder / file)
        return {name: shards[file] for name, file in files.items()}

    def _fetch(self, file: str) -> bool:
        """Whether the checkpoint has this file, which is then in the folder."""
        try:
            if (self.folder / file).exists():
                return True
        except OSError as error:
            raise StartupError(f"{self.name}: cannot read {file:.100}: {error.strerror}") from None
        return self.from_hub and hub.fetch_file(self.name, self.folder, file)


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding and with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value


def _local_folder(name: str) -> Path | None:
    """The folder that `name` means, or None if it can only be a name on the hub."""
    if not name.strip() or not name.isprintable():
        raise StartupError(f"{name!r:.100} is neither a folder nor the name of a model")
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path.absolute()
        if path.exists():
            raise StartupError(f"{name} is a file; give the folder that holds config.json")
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot open {name:.200}: {error}") from None
    if name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise StartupError(f"there is no folder {name}")
    return None
