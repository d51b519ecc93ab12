"""Downloads from the Hugging Face hub into its usual cache, which other programs share.

The client is imported late: a model in a folder should not pay for it.
"""

import logging
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from rorqual.backends.integrity import sha256_of
from rorqual.core.errors import StartupError
from rorqual.util.progress import progress
from rorqual.util.units import format_size

if TYPE_CHECKING:
    from httpx2 import Response

log = logging.getLogger(__name__)

_GENERATION = "generation_config.json"
_ESSENTIAL = ("config.json", "tokenizer_config.json", "tokenizer.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
_MOST_PEEKED = 1 << 27
_QUANTISATION = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_POOLING = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_OPTIONAL = (_GENERATION, *_TEMPLATES, *_QUANTISATION, *_POOLING, "special_tokens_map.json")
DESCRIPTION = (*_ESSENTIAL, *_OPTIONAL)
SENTENCEPIECE = ("tokenizer.model", "added_tokens.json")  # For want of a tokenizer.json.


def cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """Give the folder of the commit at which a revision was last seen."""
    with _hub_errors(repo):
        storage = _storage(repo)
        ref = storage / "refs" / (revision or "main")
        commit = ref.read_text().strip() if ref.is_file() else revision
    return folder if commit and (folder := storage / "snapshots" / commit).is_dir() else None


def cached_snapshots(repo: str) -> list[Path]:
    """Give the folders of all cached commits, from the one that was last added to."""
    return sorted(_storage(repo).glob("snapshots/*"), key=lambda each: -each.stat().st_mtime)


def cached_listing(repo: str, folder: Path) -> list[str] | None:
    """Name all the files of a commit, downloaded or not, if they were ever listed here."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return [each.path for each in get_cached_repo_tree(repo, revision=folder.name)]
    return None


def fetch_listing(repo: str, revision: str | None) -> tuple[Path, list[str]]:
    """Ask the hub for a revision's commit. Give its folder, and the names of all its files."""
    with _hub_errors(repo):
        from huggingface_hub import constants, model_info

        commit = model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        folder = _download_some(repo, str(commit), ())  # The client keeps the list that it gets.
        folder.parent.mkdir(parents=True, exist_ok=True)
        return folder, cached_listing(repo, folder) or []


def point_at(folder: Path, revision: str | None) -> None:
    """Note the commit that a revision stands for, so that later starts need not ask."""
    ref = folder.parents[1] / "refs" / (revision or "main")
    try:
        folder.mkdir(exist_ok=True)
        if revision != folder.name:
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = folder.parents[1] / f"{uuid.uuid4().hex}.tmp"
            draft.write_text(folder.name)
            draft.replace(ref)
    except OSError as error:
        raise StartupError(f"cannot write to {folder.parents[1]}: {error.strerror}") from None


def fetch_description(repo: str, folder: Path) -> None:
    """Add the model's config and tokenizer to a commit's folder, unless they are there."""
    with _hub_errors(repo):
        from huggingface_hub import errors

        # Other programs fill this cache too, each with only the files that it needs.
        if _unknown(repo, folder):
            with suppress(errors.LocalEntryNotFoundError):
                _download_some(repo, folder.name, DESCRIPTION)
        # Without the hub, the client gives what it has. That must do, if it can be served.
        unknown = _unknown(repo, folder)
        if missing := unknown.intersection(_ESSENTIAL):
            raise OSError(f"the hub is out of reach or offline, and {min(missing)} is missing")
    if not (folder / "tokenizer.json").exists():
        for file in set(SENTENCEPIECE).intersection(cached_listing(repo, folder) or ()):
            fetch_file(repo, folder, file)
    if _GENERATION in unknown:
        log.warning(
            "the hub cannot be asked whether %s has a %s; if it has, its sampling defaults and "
            "stop tokens are missing until a start that reaches the hub",
            repo,
            _GENERATION,
        )


def _storage(repo: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    name = repo_folder_name(repo_id=repo, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / name


def _download_some(repo: str, commit: str, files: Iterable[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        return Path(snapshot_download(repo, revision=commit, allow_patterns=list(files)))


def _unknown(repo: str, folder: Path) -> set[str]:
    """Give the files of the description that are not cached, and that the commit may have."""
    import huggingface_hub as client

    find = partial(client.try_to_load_from_cache, repo, revision=folder.name)
    files = {file for file in DESCRIPTION if not find(file)}
    listed = cached_listing(repo, folder) if files else None
    return files if listed is None else files.intersection(listed)


def fetch_file(repo: str, folder: Path, file: str) -> bool:
    """Add a file of the same commit to the folder. Return False if the repository has none."""
    with _hub_errors(repo):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if known := try_to_load_from_cache(repo, file, revision=folder.name):
            return isinstance(known, str)
        try:
            if file.lower().endswith((".safetensors", ".gguf")):
                _download_resumably(repo, folder, file)
            hf_hub_download(repo, file, revision=folder.name)
        except OSError as error:
            if _status(error) == 404:
                return False
            raise
        return True


def peek(
    repo: str, folder: Path, file: str, is_enough: Callable[[bytearray, int], bool]
) -> tuple[bytearray, int] | None:
    """Give a file's first bytes and its size. After a fault give None, for a download to report."""
    start = bytearray()
    with _request(repo, folder, file, range(_MOST_PEEKED + 1)) as get, get() as reply:
        reply.raise_for_status()
        extent = reply.headers.get("Content-Range") or reply.headers["Content-Length"]
        size = int(extent.rpartition("/")[2])
        for piece in reply.iter_bytes():
            start += piece
            if is_enough(start, size) or len(start) > _MOST_PEEKED:
                return start, size
    return None


def read_range(repo: str, folder: Path, file: str, stretch: range) -> bytes | None:
    """Give some of a file's bytes, or None if the hub does not send just those."""
    with _request(repo, folder, file, stretch) as get, get() as reply:
        if reply.headers["Content-Range"].startswith(f"bytes {stretch[0]}-{stretch[-1]}/"):
            return reply.read()
    return None


@contextmanager
def _request(
    repo: str, folder: Path, file: str, stretch: range
) -> Iterator[Callable[[], AbstractContextManager["Response"]]]:
    """Prepare a request for a range of a file, and pass over the faults of the network."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    try:
        yield lambda: get_session().stream(
            "GET",
            hf_hub_url(repo, file, revision=folder.name),
            headers=build_hf_headers() | {"Range": f"bytes={stretch[0]}-{stretch[-1]}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        )
    except StartupError:
        raise
    except Exception as error:  # The client has no common base for its errors.
        log.debug("cannot read a part of %s: %s", file, error)


def _download_resumably(repo: str, folder: Path, file: str) -> None:
    """Put a large file where the client will find it, and check it against its SHA-256.

    The client's own downloads start over after an interruption, and check only the size.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import WeakFileLock, build_hf_headers

    url = hf_hub_url(repo, file, revision=folder.name)
    remote = get_hf_file_metadata(url)
    digest, size = remote.etag or "", remote.size or 0
    if not re.fullmatch("[0-9a-f]{64}", digest) or size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return  # Without a SHA-256, the joined pieces could not be checked.
    blob = folder.parents[1] / "blobs" / digest
    unfinished = blob.with_suffix(".incomplete")
    blob.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(blob.with_suffix(".lock")):
        if blob.exists():
            return
        with unfinished.open("a+b") as stream:
            if (free := shutil.disk_usage(blob.parent).free) < (rest := size - stream.tell()):
                raise OSError(
                    f"{file} needs {format_size(rest)} in {blob.parents[2]}, where "
                    f"{format_size(free)} is free; HF_HOME names another folder"
                )
            with progress(f"Downloading {file}", size, stream.tell()) as advance:
                bar = SimpleNamespace(update=advance)  # All that the client asks of tqdm here.
                if rest > 0:
                    http_get(
                        url,
                        stream,
                        resume_size=stream.tell(),
                        expected_size=size,
                        headers=build_hf_headers(),
                        tqdm_class=cast(Any, lambda **_: nullcontext(bar)),
                    )
        if sha256_of(unfinished) != digest:
            unfinished.unlink()
            raise OSError(f"{file} arrived damaged; try again")
        unfinished.rename(blob)


def _status(error: Exception) -> int | None:
    """Give an error's HTTP status, since mirrors omit the header that picks its class."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    constants.HF_HUB_DISABLE_TELEMETRY = True
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It warns twice about every retry; we report the outcome.
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise StartupError(
            f"{repo} is gated: ask for access on its hub page, then set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{repo} has no such branch, tag or commit") from None
    except Exception as error:  # The client has no common base for its errors.
        if isinstance(error, errors.HFValidationError) or _status(error) in (401, 404):
            raise StartupError(
                f"{repo} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
            ) from None
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = " ".join(str(cause or error).split()) or type(cause or error).__name__
        raise StartupError(
            f"{repo} is not in the cache, and cannot be fetched from the hub: {reason:.300}"
        ) from None
    finally:
        logger.setLevel(level)
