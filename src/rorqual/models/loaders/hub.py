"""Downloads from the Hugging Face hub into its usual cache, which other programs share.

The client is imported late: a model in a folder should not pay for it.
"""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from rorqual.core.errors import StartupError

log = logging.getLogger(__name__)

_GENERATION = "generation_config.json"
_ESSENTIAL = ("config.json", "tokenizer_config.json", "tokenizer.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
_MOST_PEEKED = 1 << 27
DESCRIPTION = (*_ESSENTIAL, _GENERATION, *_TEMPLATES, "special_tokens_map.json")


def fetch_description(repo: str) -> Path:
    """Give the folder with the model's config and tokenizer. Once cached, this needs no network."""
    with _hub_errors(repo):
        import huggingface_hub as client

        config = client.try_to_load_from_cache(repo, "config.json")
        folder = Path(config).parent if isinstance(config, str) else None
        # Other programs fill this cache too, each with only the files that it needs.
        if not folder:
            folder = _download_description(repo, None)
        elif _unknown(repo, folder):
            with suppress(client.errors.LocalEntryNotFoundError):
                _download_description(repo, folder.name)
        # Without the hub, the client gives what it has. That must do, if it can be served.
        unknown = _unknown(repo, folder)
        if missing := unknown.intersection(_ESSENTIAL):
            raise OSError(f"the hub is out of reach or offline, and {min(missing)} is missing")
    if not (folder / "config.json").exists():
        message = f"{repo} has no config.json; if it holds GGUF files, name one as {repo}:FILE"
        raise StartupError(message)
    if _GENERATION in unknown:
        log.warning(
            "the hub cannot be asked whether %s has a %s; if it has, its sampling defaults and "
            "stop tokens are missing until a start that reaches the hub",
            repo,
            _GENERATION,
        )
    return folder


def _download_description(repo: str, commit: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        return Path(snapshot_download(repo, revision=commit, allow_patterns=list(DESCRIPTION)))


def _unknown(repo: str, folder: Path) -> set[str]:
    """Give the files of the description that are not cached, and that the commit may have."""
    import huggingface_hub as client

    find = partial(client.try_to_load_from_cache, repo, revision=folder.name)
    files = {file for file in DESCRIPTION if not find(file)}
    if files:
        with suppress(client.errors.CachedRepoTreeNotFoundError):
            files &= {each.path for each in client.get_cached_repo_tree(repo, revision=folder.name)}
    return files


def fetch_named_file(repo: str, file: str) -> Path:
    """Fetch one file of a repository that may hold nothing else, unless it is cached."""
    with _hub_errors(repo):
        import huggingface_hub as client

        if isinstance(known := client.try_to_load_from_cache(repo, file), str):
            return Path(known)
        try:
            commit = client.get_hf_file_metadata(client.hf_hub_url(repo, file)).commit_hash
        except OSError as error:
            if _status(error) != 404:
                raise
        else:
            name = client.file_download.repo_folder_name(repo_id=repo, repo_type="model")
            folder = Path(client.constants.HF_HUB_CACHE, name, "snapshots", commit or "main")
            _download_resumably(repo, folder, file)
            return Path(client.hf_hub_download(repo, file))
    raise StartupError(f"the hub has no file {file} in {repo}")


def fetch_file(repo: str, folder: Path, file: str) -> bool:
    """Add a file of the same commit to the folder. Return False if the repository has none."""
    with _hub_errors(repo):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if known := try_to_load_from_cache(repo, file, revision=folder.name):
            return isinstance(known, str)
        try:
            if file.endswith(".safetensors"):
                _download_resumably(repo, folder, file)
            hf_hub_download(repo, file, revision=folder.name)
        except OSError as error:
            if _status(error) == 404:
                return False
            raise
        return True


def peek(
    repo: str, folder: Path, file: str, is_enough: Callable[[bytearray], bool]
) -> tuple[bytearray, int] | None:
    """Give a file's first bytes and its size. After a fault give None, for a download to report."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    url, start = hf_hub_url(repo, file, revision=folder.name), bytearray()
    headers = build_hf_headers() | {"Range": f"bytes=0-{_MOST_PEEKED}"}
    ask = partial(get_session().stream, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    with suppress(Exception), ask("GET", url, headers=headers, follow_redirects=True) as reply:
        reply.raise_for_status()
        extent = reply.headers.get("Content-Range") or reply.headers["Content-Length"]
        for piece in reply.iter_bytes():
            start += piece
            if is_enough(start) or len(start) > _MOST_PEEKED:
                return start, int(extent.rpartition("/")[2])
    return None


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
            if stream.tell() < size:
                http_get(
                    url,
                    stream,
                    resume_size=stream.tell(),
                    expected_size=size,
                    headers=build_hf_headers(),
                    displayed_filename=file,
                )
            stream.seek(0)
            intact = hashlib.file_digest(stream, "sha256").hexdigest() == digest
        if not intact:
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
    except errors.GatedRepoError:
        raise StartupError(
            f"{repo} is gated: ask for access on its hub page, then set HF_TOKEN"
        ) from None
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
