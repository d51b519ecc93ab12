"""The models on this machine: their downloads in the hub's cache, and their packed weights.

Other programs share the hub's cache. Only the files that Rorqual would itself download for a name
count as that model's, and the hub's client deletes them, since it knows which blobs are shared.
"""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    HFCacheInfo,
    constants,
    errors,
    scan_cache_dir,
)

from rorqual.backends.weight_cache import PackedFile, packed_files
from rorqual.core.errors import RorqualError, StartupError
from rorqual.models import MODEL_TYPES
from rorqual.models.loaders import gguf_names, hub, names
from rorqual.models.loaders.names import HubName, LocalName
from rorqual.util.files import read_object

log = logging.getLogger(__name__)

UNNAMED = "unnamed"  # Stands for packed files whose sources are not known.
_WEIGHTS = re.compile(r"(adapter_|gptq_)?model[^/]*\.safetensors(\.index\.json)?")
_DESCRIPTION = {
    *hub.DESCRIPTION,
    *hub.SENTENCEPIECE,
    *("preprocessor_config.json", "processor_config.json", "chat_template.json"),
    "adapter_config.json",
}


@dataclass
class LocalModel:
    name: str  # As the commands take it.
    repo: CachedRepoInfo | None = None  # If it is from the hub.
    gguf: str | None = None  # Its first part, in that repository.
    downloads: list[CachedFileInfo] = field(default_factory=list)
    unfinished: list[Path] = field(default_factory=list)
    sources: set[str] = field(default_factory=set)  # The paths that its packed files know it by.
    packed: list[PackedFile] = field(default_factory=list)

    @property
    def blobs(self) -> dict[Path, int]:
        """The sizes of its files in the hub's cache. Revisions share those that are equal."""
        sizes = {file.blob_path: file.size_on_disk for file in self.downloads}
        return sizes | {path: path.stat().st_size for path in self.unfinished if path.exists()}


def list_models() -> list[LocalModel]:
    packed = packed_files()
    cache = _scan()
    models = [model for repo in (cache.repos if cache else ()) for model in _models_in(repo)]
    for warning in cache.warnings if cache else ():
        log.warning("passed over in the hub's cache: %s", warning)
    known = {path for model in models for path in model.sources}
    local: dict[str, LocalModel] = {}
    for path in {path for file in packed for path in file.sources} - known:
        name = _local_name(path)
        local.setdefault(name, LocalModel(name)).sources.add(path)
    for model in (models := [*models, *local.values()]):
        model.packed = [file for file in packed if not model.sources.isdisjoint(file.sources)]
    if orphans := [file for file in packed if not file.sources]:
        models.append(LocalModel(UNNAMED, packed=orphans))
    return sorted(filter(_is_ours, models), key=lambda model: model.name.lower())


def find_model(name: str, models: list[LocalModel]) -> LocalModel:
    """Give the one model that a name means, among those listed. A deleted file's path counts."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if exact := [each for each in models if each.name in (name, str(path.absolute()))]:
        return exact[0]
    parsed = names.parse(name)
    found = _at(parsed, models) if isinstance(parsed, LocalName) else _from(parsed, models)
    if len(found) > 1:
        raise StartupError(f"{name} may be {' or '.join(each.name for each in found)}; name which")
    if not found:
        raise StartupError(f"{name} is neither downloaded nor packed; see `rorqual models list`")
    return found[0]


def remove_packed(model: LocalModel) -> int:
    """Delete a model's packed weights, unless a copy of it has them too. Give the bytes freed."""
    files = [file for file in packed_files() if file.path in {each.path for each in model.packed}]
    if any(file.in_use for file in files):
        raise RorqualError(f"{model.name} is in use; stop its server first")
    return sum(file.forget(model.sources) for file in files)


def remove_downloads(model: LocalModel) -> int:
    """Delete a model's files in the hub's cache, but for those that others there need."""
    cache = _scan()
    if not (model.repo and cache):
        return 0
    root = model.repo.repo_path
    files = {
        name: file for repo in cache.repos if repo.repo_path == root for name, file in _of(repo)
    }
    own = {file.file_path for file in model.downloads}
    rest = {place for place, file in files.items() if file.file_path not in own}
    doomed = [file for place, file in files.items() if not _is_needed(place, rest, file, own)]
    plan = cache.delete_files(*doomed)
    # A link in the cache may lead to a file of the user's own.
    blobs = frozenset(blob for blob in plan.blobs if blob.parent == root / "blobs")
    sizes = {file.blob_path: file.size_on_disk for file in doomed}
    freed = plan.expected_freed_size - sum(sizes[blob] for blob in plan.blobs - blobs)
    replace(plan, blobs=blobs).execute()
    freed += sum(map(_remove_unfinished, model.unfinished))
    if len(doomed) == len(files) and all(path.suffix == ".lock" for path in root.glob("blobs/*")):
        shutil.rmtree(root, ignore_errors=True)
    return freed


_Place = tuple[str, str]  # A commit, and a path in it.


def _is_needed(place: _Place, rest: set[_Place], file: CachedFileInfo, own: set[Path]) -> bool:
    """Say whether a file must stay, since it is or serves one of the `rest`."""
    commit, name = place
    if file.file_path not in own:
        return True
    if name in _DESCRIPTION:  # Weights in another format need it too.
        return any(at == commit and _holds_weights(other) for at, other in rest)
    return bool(gguf_names.projectors([name]) and gguf_names.models(other for _, other in rest))


def _holds_weights(name: str) -> bool:
    return name.endswith((".bin", ".onnx", ".safetensors", ".pt", ".pth", ".h5", ".msgpack"))


def _remove_unfinished(path: Path) -> int:
    with suppress(OSError), path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A download under way holds it.
        size = path.stat().st_size
        path.unlink()
        return size
    return 0


def _scan() -> HFCacheInfo | None:
    with suppress(errors.CacheNotFound):
        return scan_cache_dir(constants.HF_HUB_CACHE)
    return None


def _of(repo: CachedRepoInfo) -> Iterator[tuple[_Place, CachedFileInfo]]:
    for revision in repo.revisions:
        for file in revision.files:
            name = file.file_path.relative_to(revision.snapshot_path).as_posix()
            yield (revision.commit_hash, name), file


def _models_in(repo: CachedRepoInfo) -> Iterator[LocalModel]:
    if repo.repo_type != "model":
        return
    listings = (hub.cached_listing(repo.repo_id, each.snapshot_path) for each in repo.revisions)
    listed = {name for listing in listings for name in listing or ()}
    # Any other file is the user's own: llama.cpp's converter writes beside its input.
    files = [(name, f) for (_, name), f in _of(repo) if name in listed or f.file_path.is_symlink()]
    here = {name for name, _ in files}
    listed |= here

    def model(name: str, gguf: str | None, own: set[str]) -> LocalModel:
        downloads = [file for each, file in files if each in own]
        sources = {str(file.file_path) for file in downloads}
        return LocalModel(name, repo, gguf, downloads, sources=sources)

    for first in gguf_names.models(here):
        name = f"{repo.repo_id}:{gguf_names.label(first, listed)}"
        yield model(name, first, {*gguf_names.parts(first), *gguf_names.projectors(here)})
    own = {name for name in here if name in _DESCRIPTION or _WEIGHTS.fullmatch(name)}
    if not gguf_names.models(here):
        own.update(gguf_names.projectors(here))
    whole = model(repo.repo_id, None, own)
    whole.unfinished = list(repo.repo_path.glob(f"blobs/{'?' * 64}.incomplete"))
    yield whole


def _is_ours(model: LocalModel) -> bool:
    """Tell a model that Rorqual can use from those that other programs keep in the same cache."""
    if model.packed or model.gguf or model.unfinished:
        return True
    paths = {file.file_name: file.file_path for file in model.downloads}
    if "adapter_config.json" in paths or gguf_names.projectors(paths):
        return True
    with suppress(KeyError, StartupError):
        return str(read_object(paths["config.json"]).get("model_type")) in MODEL_TYPES
    return False


def _local_name(path: str) -> str:
    is_shard = path.endswith(".safetensors")
    return str(Path(path).parent) if is_shard else gguf_names.first_part(path)


def _at(name: LocalName, models: list[LocalModel]) -> list[LocalModel]:
    place = name.path.resolve()
    local = {Path(each.name).resolve(): each for each in models if Path(each.name).is_absolute()}
    if place in local and not name.choice:
        return [local[place]]
    inside = {str(p.relative_to(place)): each for p, each in local.items() if place in p.parents}
    return [inside[file] for file in gguf_names.matching(inside, name.choice)]


def _from(name: HubName, models: list[LocalModel]) -> list[LocalModel]:
    found = [
        each for each in models if each.repo and each.repo.repo_id.lower() == name.repo.lower()
    ]
    if not (repo := found[0].repo if found else None):
        return []
    if name.choice:
        # Among all that the hub has, or Q2_K would mean UD-Q2_K where only that is downloaded.
        files = {each.gguf for each in found if each.gguf}
        for folder in hub.cached_snapshots(repo.repo_id):
            files.update(hub.cached_listing(repo.repo_id, folder) or ())
        found = [each for each in found if each.gguf in gguf_names.matching(files, name.choice)]
    else:
        found = [each for each in found if not each.gguf] or found
    if name.revision:
        commit = hub.cached_snapshot(repo.repo_id, name.revision)
        found = [at for each in found if (at := _within(each, commit)).downloads]
    return found


def _within(model: LocalModel, commit: Path | None) -> LocalModel:
    downloads = [file for file in model.downloads if commit in file.file_path.parents]
    sources = {str(file.file_path) for file in downloads}
    packed = [file for file in model.packed if not sources.isdisjoint(file.sources)]
    return replace(model, downloads=downloads, unfinished=[], sources=sources, packed=packed)
