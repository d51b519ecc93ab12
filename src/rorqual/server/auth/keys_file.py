"""The keys file is versioned JSON, private to its owner and only ever replaced whole."""

import fcntl
import json
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path

import msgspec

from rorqual.core.errors import StartupError
from rorqual.server.auth.key import Key

VERSION = 2  # A file is of version 1, which older releases read too, until a key has models.
_MAX_BYTES = 16 * 2**20


class KeyFile:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._parsed: tuple[bytes, Sequence[Key]] | None = None

    def read(self) -> Sequence[Key]:
        """Read the keys as they are now, revoked ones too. It is cheap enough for each request."""
        # Content is compared, since time stamps are too coarse to show every change.
        data = self._content()
        if not self._parsed or self._parsed[0] != data:
            try:
                self._parsed = data, _parse(data)
            except (StartupError, msgspec.ValidationError) as error:
                raise StartupError(f"cannot use the keys file {self.path}: {error}") from None
        return self._parsed[1]

    @contextmanager
    def edit(self, *, create: bool = False) -> Iterator[list[Key]]:
        """Give the keys to change in place, and save them unless the block raises."""
        target = Path(os.path.realpath(self.path))  # A link stays a link.
        try:
            if create:
                target.parent.mkdir(0o700, parents=True, exist_ok=True)
            # The file is replaced, so it is the folder that can hold a lock.
            folder = os.open(target.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                is_new = create and not (target.exists() and self._content())
                keys = [] if is_new else list(self.read())
                yield keys
                _replace(target, keys)
                os.fsync(folder)  # Or a power cut could bring a revoked key back.
            finally:
                os.close(folder)
        except OSError as error:
            raise StartupError(
                f"cannot write the keys file {self.path}: {error.strerror}"
            ) from None

    def _content(self) -> bytes:
        try:
            status = self.path.stat()
            if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_BYTES:
                return self.path.read_bytes()
            reason = "it is too large" if stat.S_ISREG(status.st_mode) else "it is not a plain file"
        except OSError as error:
            reason = str(error.strerror)
        raise StartupError(f"cannot read the keys file {self.path}: {reason}")


def _parse(data: bytes) -> list[Key]:
    if not data.strip():
        raise StartupError("it is empty")
    try:
        content = json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise StartupError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise StartupError("it is not JSON text") from None
    match content:
        case {"version": int(version)} if version > VERSION:
            raise StartupError(f"it has version {version}, which needs a newer Rorqual")
        case {"version": 1 | 2, "keys": list(entries)} if len(content) == 2:
            keys = msgspec.convert(entries, list[Key])
        case _:
            raise StartupError("expected a version and a list of keys, as `rorqual keys` writes")
    # A misspelt "revoked" must not leave the key working.
    known = [field.name for field in fields(Key)]
    for key, entry in zip(keys, entries, strict=True):
        if entry.keys() - known:
            raise StartupError(f"{key.name} has a field other than {', '.join(known)}")
    for field in ("name", "sha256"):
        if len({getattr(key, field) for key in keys}) < len(keys):
            raise StartupError(f"two keys have the same {field}")
    return keys


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(table := dict(pairs)) < len(pairs):
        raise StartupError("a field is given twice")
    return table


def _content_of(keys: Sequence[Key]) -> dict[str, object]:
    entries = [asdict(key) for key in keys]
    for entry in entries:
        if entry["models"] is None:
            del entry["models"]
    return {"version": VERSION if any(key.models for key in keys) else 1, "keys": entries}


def _replace(target: Path, keys: Sequence[Key]) -> None:
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")  # 0600.
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            # After an edit by root, the server's own user must still be able to read it.
            with suppress(FileNotFoundError, PermissionError):
                os.fchown(descriptor, target.stat().st_uid, -1)
            json.dump(_content_of(keys), file, indent=2)
            file.write("\n")
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(target)
    finally:
        Path(draft).unlink(missing_ok=True)
