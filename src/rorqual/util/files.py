"""Reads text files: those that users name, and those beside a checkpoint's weights."""

import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rorqual.core.errors import StartupError


def read_text(path: Path, name: str | None = None) -> str:
    """Read a file in any Unicode encoding, with any line endings. Errors call it `name`."""
    try:
        data = Path(os.path.expanduser(path)).read_bytes()  # noqa: PTH111 (Path's may raise)
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read {name or path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{name or path}: line {line} is not UTF-8; save the file as UTF-8"
        raise StartupError(message) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """Read a file as `read_text` does, a line at a time."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111
            yield from io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        if path.is_file():
            read_text(path)  # Its error names the line.
        raise StartupError(f"{path} is not UTF-8; save the file as UTF-8") from None


def read_object(path: Path) -> dict[str, Any]:
    """Read a JSON object. An absent file gives an empty one."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} is damaged: it holds no JSON object")
    return value
