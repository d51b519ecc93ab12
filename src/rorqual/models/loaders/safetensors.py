"""Reads a folder's safetensors files. Unlike the format's own library, it keeps nothing mapped."""

import io
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders import hub
from rorqual.models.loaders.arrays import PLAIN_TYPES, stored, stored_bytes

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_HEADER = 100_000_000  # The format's own limit.
# Tables of positions, which the config implies, and what rounds activations and KV, as we do not.
_HARMLESS = (
    *(".inv_freq", ".cos_cached", ".sin_cached", "._extra_state", ".position_ids"),
    *(
        f".{rounded}_{each}"
        for rounded in ("activation", "input", "output", "q", "k", "v", "kv", "prob")
        for each in ("scale", "global_scale", "zero_point")
    ),
    *(".input_scale_ub", ".k_proj.k_bias", ".v_proj.v_bias"),
)
_LAYER = re.compile(r".*?\.[0-9]+\.")
_PEEKERS = 8

Size = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


class Shard:
    """One file: the length of a JSON header, that header, then the tensors' bytes."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path = path
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise StartupError(f"{path} is a Git LFS pointer; run `git lfs pull` there")
        if length > min(MAX_HEADER, size - 8):
            raise StartupError(f"{path} is truncated or damaged: it has no whole header")
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, Any])
            header.pop("__metadata__", None)
            self.entries = msgspec.convert(header, dict[str, Entry])
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise StartupError(f"{path} has a damaged header: {error}") from None
        self._start = 8 + length
        self._check_layout(size)

    def tensor(self, name: str) -> Tensor:
        if (entry := self.entries.get(name)) is None:
            raise StartupError(f"{self._path} lacks tensor {name}, which the index places there")
        if entry.dtype not in PLAIN_TYPES:
            raise StartupError(
                f"{self._path}: tensor {name} is {entry.dtype!r:.20}, but only "
                f"{', '.join(PLAIN_TYPES)} are supported"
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


class Shards:
    """Finds tensors in a folder's files. Until `fetch`, the hub gives only their headers."""

    def __init__(
        self, name: str, folder: Path, *, from_hub: bool, alias: str | None = None
    ) -> None:
        """`alias` is another name that the one file of weights may have."""
        self._name, self._folder, self._from_hub = name, folder, from_hub
        self._first_files = (WEIGHTS, INDEX, *filter(None, [alias]))
        self._remote: set[str] = set()  # The files that only their headers stand for.
        self._used: set[str] = set()

    def get(self, name: str) -> Tensor | None:
        if name not in self._shards:
            return None
        self._used.add(name)
        return self._shards[name].tensor(name)

    def fetch(self) -> None:
        for file in sorted(self._remote):
            if not self._fetch(file):
                raise StartupError(f"{self._name}: shard {file} is missing")
            self._remote.remove(file)

    @contextmanager
    def refusing_unused(self) -> Iterator[None]:
        """Refuse a tensor that is not looked up, though others of its layer or module are."""
        self._used.clear()
        yield
        in_use = set(map(_owner, self._used)) - {""}
        for name in self._shards:
            if name not in self._used and _owner(name) in in_use and not name.endswith(_HARMLESS):
                raise StartupError(
                    f"{self._name}: tensor {name!r:.200} is not supported: the model that "
                    "config.json describes has no use for it"
                )

    @cached_property
    def _shards(self) -> dict[str, Shard]:
        """The shard of each tensor."""
        # Whichever is here already spares a question to the hub.
        for file in sorted(self._first_files, key=lambda file: not self._is_here(file)):
            if file == INDEX and self._fetch(INDEX):
                return self._read_index()
            if file != INDEX and (shard := self._peek(file) or self._open(file)):
                return dict.fromkeys(shard.entries, shard)
        if self._from_hub or any(self._folder.glob("*.bin")):
            raise StartupError(
                f"{self._name} has no {WEIGHTS}; weights in other formats, such as PyTorch's .bin "
                "files, must first be converted to safetensors"
            )
        raise StartupError(f"{self._name} has no weights: neither {WEIGHTS} nor {INDEX} is there")

    def _read_index(self) -> dict[str, Shard]:
        index = self._folder / INDEX
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise StartupError(f"{index} is damaged: its weight_map must map tensors to files")
        names, shards = sorted(set(files.values())), {}
        for file in names:
            if Path(file).is_absolute() or ".." in Path(file).parts or not file.isprintable():
                raise StartupError(f"{index} names a shard outside its folder: {file!r:.100}")
        with ThreadPoolExecutor(_PEEKERS) as peekers:
            peeked = list(peekers.map(self._peek, names))
        for file, header in zip(names, peeked, strict=True):
            if not (shard := header or self._open(file)):
                raise StartupError(f"{self._name}: shard {file} is missing")
            shards[file] = shard
        return {name: shards[file] for name, file in files.items()}

    def _peek(self, file: str) -> Shard | None:
        """Read the header of a file that is only on the hub, if that gives a sound one."""
        is_remote = self._from_hub and not self._is_here(file)
        if is_remote and (found := hub.peek(self._name, self._folder, file, _holds_header)):
            with suppress(StartupError):
                shard = Shard(self._folder / file, io.BytesIO(found[0]), found[1])
                self._remote.add(file)
                return shard
        return None

    def _open(self, file: str) -> Shard | None:
        if not self._fetch(file):
            return None
        path = self._folder / file
        try:
            with path.open("rb") as stream:
                return Shard(path, stream, path.stat().st_size)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None

    def _fetch(self, file: str) -> bool:
        """Say whether the checkpoint has this file, which is then in the folder."""
        return self._is_here(file) or (
            self._from_hub and hub.fetch_file(self._name, self._folder, file)
        )

    def _is_here(self, file: str) -> bool:
        try:
            return (self._folder / file).exists()
        except OSError as error:
            raise StartupError(f"{self._name}: cannot read {file:.100}: {error.strerror}") from None


def _holds_header(start: bytearray, _size: int) -> bool:
    return len(start) >= 8 + int.from_bytes(start[:8], "little")


def _owner(tensor: str) -> str:
    """Name the numbered layer that a tensor lies in, or else its module."""
    return layer[0] if (layer := _LAYER.match(tensor)) else tensor.rpartition(".")[0]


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
