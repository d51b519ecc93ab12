"""Downloads from the Hugging Face hub into its usual cache, which other programs share.

The client is imported late: a model in a folder should not pay for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rorqual.errors import StartupError

# The last of these marks a finished download, also of one made by transformers.
DESCRIPTION = (
    "generation_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "tokenizer.json",
)


def fetch_description(repo: str) -> Path:
    """The folder with the model's config and tokenizer. Once cached, this needs no network."""
    with _hub_errors(repo):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        config = try_to_load_from_cache(repo, "config.json")
        if not isinstance(config, str):
            config = hf_hub_download(repo, "config.json")
    folder = Path(config).parent
    if not all((folder / file).exists() for file in DESCRIPTION[-2:]):
        for file in DESCRIPTION:
            fetch_file(repo, folder, file)
    return folder


def fetch_file(repo: str, folder: Path, file: str) -> bool:
    """Add a file of the same commit to the folder. False if the repository has none."""
    with _hub_errors(repo):
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if known := try_to_load_from_cache(repo, file, revision=folder.name):
            return isinstance(known, str)
        try:
            hf_hub_download(repo, file, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            return False
        return True


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except errors.GatedRepoError:
        raise StartupError(
            f"{repo} is gated: ask for access on its hub page, then set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{repo} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # The client has no common base for its errors.
        raise StartupError(f"cannot download {repo}: {' '.join(str(error).split())}") from None
