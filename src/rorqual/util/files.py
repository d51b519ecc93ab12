"""Reading small files: those beside a checkpoint's weights, and those that users name."""

import json
from pathlib import Path
from typing import Any

from rorqual.core.errors import StartupError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"cannot read {path}: it is not UTF-8 text") from None


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is absent."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} is damaged: it holds no JSON object")
    return value


def read_users_text(path: Path) -> str:
    """In any Unicode encoding, and with any line endings."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
