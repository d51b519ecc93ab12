"""A model's name as people type or paste it: a path, a repository on the hub, or a URL there."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from rorqual.core.errors import StartupError

_URL = re.compile(r"(\w+://|(www\.)?(hf|huggingface)\.co/)", re.IGNORECASE)
_PAGE = re.compile(r"/(blob|resolve|raw|tree)/")


@dataclass(frozen=True)
class LocalName:
    path: Path
    choice: str = ""  # Among a folder's GGUF files.


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None
    choice: str = ""  # Among its GGUF files: a quantisation, a file or a folder.

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo + revision + (f":{self.choice}" if self.choice else "")


def parse(name: str) -> LocalName | HubName:
    """Read a name. A file or folder that is there wins over the hub."""
    if not name.strip() or not name.isprintable():
        raise StartupError(f"{name!r:.100} is neither a folder nor the name of a model")
    if _URL.match(name.strip()):
        return _checked(_parse_url(name.strip()), name)
    if local := _parse_local(name):
        return local
    place, _, choice = name.strip().partition(":")
    repo, _, revision = place.partition("@")
    if repo.lower().endswith(".gguf"):
        raise StartupError(f"there is no file {name}; one on the hub is named owner/repo:file")
    if repo.startswith((".", "/", "~")) or repo.endswith("/") or repo.count("/") > 1:
        raise StartupError(f"there is no folder {name}")
    if not revision and not choice.lower().endswith(".gguf"):
        choice, _, revision = choice.partition("@")
    return _checked(HubName(repo, revision or None, choice), name)


def _parse_local(name: str) -> LocalName | None:
    folder, _, choice = name.rpartition(":")
    try:
        if (path := Path(name).expanduser()).exists():
            return LocalName(path.absolute())
        if folder and (path := Path(folder).expanduser()).is_dir():
            return LocalName(path.absolute(), choice)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot open {name:.200}: {error}") from None
    return None


def _parse_url(url: str) -> HubName:
    from huggingface_hub import constants, errors, parse_hf_uri

    address, _, query = url.partition("#")[0].partition("?")
    choice = parse_qs(query).get("show_file_info", [""])[0]
    try:
        if not _PAGE.search(address) and ":" in urlsplit(address).path:
            address, _, choice = address.rpartition(":")
        if not address.startswith("hf://"):  # The client reads a revision only in its own scheme.
            address = re.sub(r"^(.*?//[^/]+|[^/]+)(/[^/]+/[^/@]+)@", r"\1\2/tree/", address)
        uri = parse_hf_uri(address, endpoint=constants.ENDPOINT)
    except (errors.HfUriError, ValueError):
        uri = None
    if not uri or uri.type != "model":
        raise StartupError(f"{url:.200} is not the address of a model on the Hugging Face hub")
    # The page of a config, a shard or the model card stands for the whole repository.
    is_other_file = re.search(r"^[^/]+\.(json|safetensors|md|jinja|model)$", uri.path_in_repo)
    revision = None if uri.revision == "main" else uri.revision
    return HubName(uri.id, revision, choice or ("" if is_other_file else uri.path_in_repo))


def _checked(name: HubName, given: str) -> HubName:
    if name.revision and {"", ".", ".."} & set(name.revision.split("/")):
        raise StartupError(f"{given:.200}: after the @, give a branch, a tag or a commit")
    if name.choice.startswith("/") or ".." in name.choice.split("/"):
        raise StartupError(f"{given:.200}: after the colon, give a quantisation or a .gguf file")
    # Ollama's name for no choice.
    return HubName(name.repo, name.revision) if name.choice == "latest" else name
