"""Finds tensors in a folder's safetensors files, which are fetched from the hub when needed."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders import hub
from rorqual.models.loaders.safetensors import Shard

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, eq=False)
class Shards:
    name: str
    folder: Path
    from_hub: bool

    def get(self, name: str) -> Tensor | None:
        return self._shards[name].tensor(name) if name in self._shards else None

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
        """Say whether the checkpoint has this file, which is then in the folder."""
        try:
            if (self.folder / file).exists():
                return True
        except OSError as error:
            raise StartupError(f"{self.name}: cannot read {file:.100}: {error.strerror}") from None
        return self.from_hub and hub.fetch_file(self.name, self.folder, file)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, in any Unicode encoding and with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
