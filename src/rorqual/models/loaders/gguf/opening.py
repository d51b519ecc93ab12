"""From a GGUF file, which may be the first of several parts, to what a checkpoint holds."""

import atexit
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders.gguf import mmproj, network, ollama, text
from rorqual.models.loaders.gguf.file import GgufFile
from rorqual.util.host import cache_folder

log = logging.getLogger(__name__)

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Gguf:
    def __init__(
        self,
        path: Path,
        open_file: Callable[[Path], GgufFile],
        find_projector: Callable[[], Path | None],
    ) -> None:
        """Only headers are read, so neither the file nor its mmproj need be downloaded yet."""
        file = open_file(path)
        self.projector: Path | None = None  # The mmproj file, if it is used.
        try:
            metadata, tensors = ollama.translated(
                file.metadata, _tensors_of_all_parts(file, open_file)
            )
            self.config = network.read_config(metadata, tensors)
            self.tensors = network.rename_tensors(
                tensors, self.config, metadata["general.architecture"]
            )
            vocabulary = text.GgufTokenizer.read(metadata)
            if len(vocabulary.tokens) > self.config["vocab_size"]:
                raise ValueError("its tokenizer has more tokens than its embedding has rows")
            if vocabulary.model == "gpt2" and not vocabulary.pre:
                log.warning("%s names no pre-tokenizer, so its prompts may be split wrongly", path)
            beside = {}
            if mmproj.may_see(self.config, vocabulary.tokens) and (tower := find_projector()):
                beside = self._add_tower(tower, open_file, metadata)
            name = file.header_digest + json.dumps(beside).encode()
            self.folder = _text_folder(
                name, lambda: vocabulary.files(_templates(metadata)) | beside
            )
        except ValueError as error:
            raise StartupError(f"{path}: {error}") from None
        self.generation_config: dict[str, Any] = {"eos_token_id": vocabulary.end_ids} | {
            name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()
        }

    def _add_tower(
        self, path: Path, open_file: Callable[[Path], GgufFile], metadata: Mapping[str, Any]
    ) -> dict[str, str]:
        """Become a multimodal checkpoint if the mmproj fits, and give the files that one has."""
        try:
            whole = mmproj.with_tower(open_file(path), metadata, self.config, self.tensors)
        except (ValueError, StartupError) as error:
            log.warning("serving text only, and not using %s: %s", path, error)
            return {}
        self.config, self.tensors, self.projector = whole.config, whole.tensors, path
        return {"preprocessor_config.json": json.dumps(whole.processor)}


def _tensors_of_all_parts(
    first: GgufFile, open_file: Callable[[Path], GgufFile]
) -> dict[str, Tensor]:
    tensors, count = dict(first.tensors), first.metadata.get("split.count", 1)
    if count in (0, 1):
        return tensors
    named = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", first.path.name)
    if not named or int(named[2]) != count:
        raise StartupError(
            f"{first.path} is one of {count!r:.20} parts; give the one named *-00001-of-*.gguf"
        )
    for number in range(2, count + 1):
        name = f"{named[1]}-{number:05}-of-{named[2]}.gguf"
        tensors |= open_file(first.path.with_name(name)).tensors
    return tensors


def _text_folder(key: bytes, files: Callable[[], Mapping[str, str]]) -> Path:
    """Give a folder with the converted tokenizer. It is cached, since converting takes seconds."""
    name = blake3(key + b"%d" % text.VERSION).hexdigest(16)
    folder = cache_folder() / "tokenizers" / name
    if _is_sound(folder):
        return folder
    contents = files()
    contents = {**contents, "digest": _digest([contents[each] for each in sorted(contents)])}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = _write(contents, folder.parent)
    except OSError:
        draft = _write(contents, None)
        atexit.register(_remove, draft, os.getpid())
        return draft
    if not _is_sound(folder):  # Another process may have been quicker.
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            return draft.rename(folder)
    if not _is_sound(folder):
        return draft
    shutil.rmtree(draft)
    return folder


def _write(contents: Mapping[str, str], parent: Path | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="rorqual-", dir=parent))
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8")
    return folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not at the exit of a forked child.
        shutil.rmtree(folder, ignore_errors=True)


def _is_sound(folder: Path) -> bool:
    try:
        contents = [path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.json"))]
        return (folder / "digest").read_text() == _digest(contents)
    except (OSError, ValueError):
        return False


def _digest(contents: list[str]) -> str:
    return blake3("\0".join(contents).encode()).hexdigest()


def _templates(metadata: Mapping[str, object]) -> object:
    """Give the chat template, or both by name if there is another for requests with tools."""
    default, for_tools = (
        metadata.get(f"tokenizer.chat_template{end}") for end in ("", ".tool_use")
    )
    return {"default": default, "tool_use": for_tools} if for_tools else default
