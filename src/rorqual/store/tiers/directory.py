"""A folder on a local disk or a network file system. It takes no lock."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from rorqual.store.tiers import direct
from rorqual.store.tiers.tier import Bytes, Listed

PARTIAL = "partial/"  # Objects being written. Those of killed writers are for the collector.


class DirectoryTier:
    kind = "directory"

    def __init__(self, folder: str | Path) -> None:
        self._root = Path(folder).expanduser().resolve()
        self.location = str(self._root)

    def get(self, name: str, limit: int | None = None, start: int = 0) -> Bytes | None:
        try:
            # Without O_NONBLOCK, a pipe in a record's place would hold the reader for ever.
            descriptor = os.open(f"{self.location}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            size = os.fstat(descriptor).st_size if limit is None else limit
            is_large = size >= direct.LARGE or start > 0  # Only large files are read in parts.
            return (direct.read if is_large else os.pread)(descriptor, size, start)
        finally:
            os.close(descriptor)

    def put(self, name: str, parts: Sequence[Bytes]) -> bool:
        path, partial = self._root / name, self._root / PARTIAL / secrets.token_hex(16)
        self._make_folder(partial.parent)
        try:
            with os.fdopen(
                os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                if sum(map(len, parts)) >= direct.LARGE:
                    direct.write(file.fileno(), parts)
                else:
                    file.writelines(parts)
                file.flush()
                _give_to_folders_owner(partial)
                os.fsync(file.fileno())
            self._make_folder(path.parent)
            created = _publish(partial, path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        _sync_folder(path.parent)
        return created

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def list(self, prefix: str) -> Iterator[Listed]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self.list(f"{prefix}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        yield Listed(prefix + entry.name, status.st_size, status.st_mtime)

    def space(self) -> tuple[int, int]:
        usage = shutil.disk_usage(next(p for p in (self._root, *self._root.parents) if p.exists()))
        return usage.free, usage.total

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(0o700, exist_ok=True)
            if self._root in folder.parents:
                _give_to_folders_owner(folder)
            _sync_folder(folder.parent)


def _publish(partial: Path, path: Path) -> bool:
    try:
        os.link(partial, path)  # Unlike a rename, it fails if the name is taken.
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        if path.exists():  # No hard links here. A lost race then replaces one sound record.
            return False
        partial.rename(path)
    return True


def _give_to_folders_owner(path: Path) -> None:
    """Keep what root writes, as in `sudo rorqual cache purge`, readable for the server's user."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.chown(path, path.parent.stat().st_uid, -1, follow_symlinks=False)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
