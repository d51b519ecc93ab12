"""Where the files that a name stands for are, or will be once they are downloaded."""

import logging
import math
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from rorqual.backends.blocks import Array
from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders import gguf_names, hub, names
from rorqual.models.loaders.arrays import FLOAT_TYPES
from rorqual.models.loaders.gguf.file import GgufFile, Head, MoreNeededError
from rorqual.models.loaders.names import HubName, LocalName

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
_MOST_READ_AHEAD = 1 << 20  # Values of a tensor that is read before its file is downloaded.


@dataclass(frozen=True)
class Source:
    """A source is a local folder or a commit on the hub, and the GGUF file chosen there, if any."""

    folder: Path
    gguf: str | None = None  # Its first part, within the folder.
    on_hub: HubName | None = None
    projector: Path | None = None  # The GGUF file's mmproj, once that is known to fit.

    @property
    def repo(self) -> str | None:
        return self.on_hub.repo if self.on_hub else None

    @property
    def exact_name(self) -> str:
        """A name that leaves no choice of file open, as workers on other machines need."""
        if self.on_hub:
            return str(replace(self.on_hub, choice=self.gguf or ""))
        return str(self.folder / (self.gguf or ""))

    def fetch(self, file: str) -> Path | None:
        """Give the path of a file, once it is downloaded, or None if there is no such file."""
        path = self.folder / file
        is_here = path.exists() or (self.repo and hub.fetch_file(self.repo, self.folder, file))
        return path if is_here else None

    def fetch_gguf(self) -> None:
        if self.gguf and self.repo:
            for part in gguf_names.parts(self.gguf):
                self._require(part)
            if self.projector:
                self._require(str(self.projector.relative_to(self.folder)))

    def find_projector(self) -> Path | None:
        """Give the path that the GGUF file's mmproj has or will have, if there is one."""
        assert self.gguf
        here = _files_in(self.folder)
        listed = self.repo and hub.cached_listing(self.repo, self.folder)
        if self.repo and not listed and not gguf_names.projectors(here):
            with suppress(StartupError):  # Another program downloaded the model.
                listed = hub.fetch_listing(self.repo, self.folder.name)[1]
        files = listed or here
        file = gguf_names.projector(self.gguf, files)
        if self.repo:  # A repository has one subject, so any projector will do, and first one here.
            known = gguf_names.projector(self.gguf, here)
            file = known or file or next(iter(gguf_names.projectors(files)), None)
        return self.folder / file if file else None

    def open_gguf(self, path: Path) -> GgufFile:
        """Open a GGUF file, or only its header while it is still on the hub."""
        if self.repo and not path.exists():
            if file := self._peek(path):
                file.tensors = {
                    name: replace(tensor, read=partial(self._read_ahead, tensor))
                    for name, tensor in file.tensors.items()
                }
                return file
            self._require(str(path.relative_to(self.folder)))
        return GgufFile(path)

    def _peek(self, path: Path) -> GgufFile | None:
        assert self.repo
        needed, parsed = 0, []

        def is_enough(start: bytearray, size: int) -> bool:
            nonlocal needed
            if len(start) >= min(needed, size):
                try:
                    parsed.append(GgufFile(path, Head(start, size)))
                except MoreNeededError:
                    needed = 2 * len(start)  # So that all attempts cost no more than two.
            return bool(parsed)

        hub.peek(self.repo, self.folder, str(path.relative_to(self.folder)), is_enough)
        return parsed[0] if parsed else None

    def _read_ahead(self, tensor: Tensor) -> Array:
        """Read a tensor whose file may not be here yet. Some small ones are really settings."""
        assert self.repo
        file, count = str(tensor.file.relative_to(self.folder)), math.prod(tensor.shape)
        dtype = FLOAT_TYPES.get(tensor.dtype)
        if not tensor.file.exists() and dtype is not None and count <= _MOST_READ_AHEAD:
            stretch = range(tensor.offset, tensor.offset + count * dtype.itemsize)
            if data := hub.read_range(self.repo, self.folder, file, stretch):
                return np.frombuffer(bytearray(data), dtype).reshape(tensor.shape)
        self._require(file)
        return tensor.read()

    def _require(self, file: str) -> None:
        if not self.fetch(file):
            raise StartupError(f"the hub has no file {file} in {self.repo}")


def locate(name: str, config: str = "config.json") -> Source:
    """Find a model, whose settings are in the file `config`. Once cached, it needs no network."""
    parsed = names.parse(name)
    return (
        _locate_hub(parsed, config)
        if isinstance(parsed, HubName)
        else _locate_local(parsed, config)
    )


def _locate_local(name: LocalName, config: str) -> Source:
    if not name.path.is_dir():
        return Source(name.path.parent, name.path.name)
    return Source(name.path, _choose(str(name.path), _files_in(name.path), name.choice, config))


def _locate_hub(name: HubName, config: str) -> Source:
    current = hub.cached_snapshot(name.repo, name.revision)
    if current and (source := _downloaded(name, current, config)):
        return source
    try:
        folder, files = hub.fetch_listing(name.repo, name.revision)
    except StartupError:
        # A later download from the repository may have moved it on from the commit of this one.
        for older in [] if name.revision else hub.cached_snapshots(name.repo):
            if (source := _downloaded(name, older, config)) and source.gguf:
                return source
        raise
    file = _choose(name.repo, files, name.choice, config)
    if not file and config not in files:
        raise StartupError(f"{name.repo} has no {config}")
    hub.point_at(folder, name.revision)
    return Source(folder, file, name)


def _downloaded(name: HubName, folder: Path, config: str) -> Source | None:
    """Find a model in a cached commit, where other programs too leave only what they need."""
    here = _files_in(folder)
    files = hub.cached_listing(name.repo, folder) or here
    if not name.choice and not _is_gguf(files, config):
        return Source(folder, None, name) if config in here else None
    named = gguf_names.matching(files, name.choice)
    whole = [file for file in named if set(gguf_names.parts(file)) <= set(here)]
    if not whole or (name.choice and len(named) > 1):
        return None
    if not name.choice:
        _say_which(name.repo, whole[0], files)
    return Source(folder, whole[0], name)


def _choose(place: str, files: Collection[str], choice: str, config: str) -> str | None:
    """Give the GGUF file that a choice names, or None for a folder as transformers saves one."""
    if ADAPTER_CONFIG in files and config not in files and not gguf_names.models(files):
        raise StartupError(f"{place} is an adapter; name its base model, and give it as --lora")
    if not choice and not _is_gguf(files, config):
        return None
    if not (named := gguf_names.matching(files, choice)):
        others = _labels(gguf_names.models(files), files) or "no GGUF file"
        raise StartupError(f"{place} has no {choice:.200}; it has {others}")
    if choice and len(named) > 1:
        raise StartupError(f"{place} has more than one {choice}; name {_labels(named, files)}")
    if not choice:
        _say_which(place, named[0], files)
    return named[0]


def _is_gguf(files: Collection[str], config: str) -> bool:
    """Say whether the weights are in GGUF files, beside which there may be a config.json too."""
    has_shards = any(file.endswith(".safetensors") and "/" not in file for file in files)
    return bool(gguf_names.models(files)) and not (has_shards and config in files)


def _say_which(place: str, file: str, files: Collection[str]) -> None:
    if others := [each for each in gguf_names.models(files) if each != file]:
        log.warning(
            "using %s; for another, add to %s one of %s", file, place, _labels(others, files)
        )


def _labels(some: Collection[str], files: Collection[str]) -> str:
    return ", ".join(f":{gguf_names.label(file, files)}" for file in some)


def _files_in(folder: Path) -> list[str]:
    """List the files of a folder and of those in it. In the hub's cache, list them at any depth."""
    patterns = ["**/*"] if folder.parent.name == "snapshots" else ["*", "*/*"]
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [str(path.relative_to(folder)) for path in paths if os.path.isfile(path)]  # noqa: PTH113
