"""Reads a folder's safetensors files. Unlike the format's own library, it keeps nothing mapped."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders import hub
from rorqual.models.loaders.arrays import BYTE_TYPES, FLOAT_TYPES, stored, stored_bytes

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_HEADER = 100_000_000  # The format's own limit.
# How the names of tensors end in ModelOpt, compressed-tensors, GPTQ and AWQ. A checkpoint of the
# first may say nothing of it in config.json.
_OTHER_QUANTISATIONS = (".weight_scale", ".weight_packed", ".qweight")

Size = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


class Shard:
    """One file: the length of a JSON header, that header, then the tensors' bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            size = path.stat().st_size
            with path.open("rb") as file:
                prefix = file.read(8)
                length = int.from_bytes(prefix, "little")
                if prefix == b"version ":
                    raise StartupError(f"{path} is a Git LFS pointer; run `git lfs pull` there")
                if length > min(MAX_HEADER, size - 8):
                    raise StartupError(f"{path} is truncated or damaged: it has no whole header")
                header = msgspec.json.decode(file.read(length), type=dict[str, Any])
            header.pop("__metadata__", None)
            self.entries = msgspec.convert(header, dict[str, Entry])
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise StartupError(f"{path} has a damaged header: {error}") from None
        self._start = 8 + length
        self._check_layout(size)

    def tensor(self, name: str) -> Tensor:
        if (entry := self.entries.get(name)) is None:
            raise StartupError(f"{self._path} lacks tensor {name}, which the index places there")
        if entry.dtype not in (*FLOAT_TYPES, *BYTE_TYPES):
            raise StartupError(
                f"{self._path}: tensor {name} is {entry.dtype!r:.20}, but only "
                f"{', '.join(FLOAT_TYPES)}, FP8 (E4M3) and MXFP4 are supported"
            )
        begin, end = entry.data_offsets
        if end - begin != stored_bytes(entry.dtype, entry.shape):
            raise StartupError(f"{self._path} is damaged: {name} has the wrong size for its shape")
        return stored(name, entry.shape, entry.dtype, self._path, self._start + begin)

    def _check_layout(self, size: int) -> None:
        """Check that the tensors fill the file end to end."""
        filled = 0
        for begin, end in sorted(entry.data_offsets for entry in self.entries.values()):
            if begin != filled or end < begin:
                raise StartupError(f"{self._path} is damaged: its tensors overlap or leave gaps")
            filled = end
        if (expected := self._start + filled) != size:
            fault = "truncated" if size < expected else "damaged"
            raise StartupError(f"{self._path} is {fault}: it has {size} bytes, not {expected}")


@dataclass(frozen=True, eq=False)
class Shards:
    """Finds tensors in a folder's files, which are fetched from the hub when first needed."""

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
        return dict.fromkeys(shard.entries, shard)

    def _read_index(self) -> dict[str, Shard]:
        index = self.folder / INDEX
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise StartupError(f"{index} is damaged: its weight_map must map tensors to files")
        matrices = (name for name in files if ".ngram_embedding." not in name)
        if other := next((name for name in matrices if name.endswith(_OTHER_QUANTISATIONS)), None):
            raise StartupError(
                f"{self.name}: tensor {other:.200} belongs to a quantisation that is not "
                "supported; use an unquantised checkpoint"
            )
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
