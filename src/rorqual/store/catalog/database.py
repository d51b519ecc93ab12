"""An SQLite file that may be lost at any time. What cannot be used gives way to an empty one."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rorqual.store.faults import Faults

_BUSY_SECONDS = 2
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class DatabaseError(Exception):
    """A transaction was lost, and the fault is reported. The next one may succeed."""


class _NewerError(Exception):
    pass


class Database:
    def __init__(
        self, path: Path | None, schema: Sequence[str], version: int, faults: Faults
    ) -> None:
        """Without a path it is in memory. Nothing is opened before the first transaction."""
        self._path, self._schema, self._version, self._faults = path, schema, version, faults
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._closed = False

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._closed:
                raise DatabaseError
            try:
                with self._connect() as connection:
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield connection
            except (sqlite3.Error, OSError, _NewerError) as error:
                self._recover(error)
                raise DatabaseError from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _connect(self) -> sqlite3.Connection:
        if self._connection and self._inode_at_path() != self._inode:
            self._faults.report("index", f"{self._path} was deleted or replaced")
            self._disconnect()
        if self._connection:
            return self._connection
        if self._path:
            _create_private(self._path)
        self._inode = self._inode_at_path()
        connection = self._connection = sqlite3.connect(
            self._path or ":memory:", _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._prepare(connection)
        except BaseException:
            self._disconnect()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        def version() -> int:
            return int(connection.execute("PRAGMA user_version").fetchone()[0])

        if version() > self._version:
            raise _NewerError(f"its schema version, {version()}, is newer than this program")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")  # A scan finds what a power cut loses.
        if version() != self._version:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if version() != self._version:  # Unless another process has just done it.
                    for statement in self._schema:
                        connection.execute(statement)
                    connection.execute(f"PRAGMA user_version = {self._version}")

    def _recover(self, error: Exception) -> None:
        code, path = getattr(error, "sqlite_errorcode", 0) & 0xFF, self._path
        if code == sqlite3.SQLITE_BUSY:
            self._faults.report("index", f"{path} is held by another process")
            return
        self._disconnect()
        if path and code in _DAMAGE:
            with suppress(OSError):
                if self._inode_at_path() == self._inode:  # Else it is replaced already.
                    for suffix in ("-wal", "-shm", ""):
                        Path(f"{path}{suffix}").unlink(missing_ok=True)
                self._faults.report("index", f"{path} is damaged, and will be rebuilt: {error}")
                return
        self._path = None
        self._faults.report("index", f"{path} will be rebuilt in memory: {error}")

    def _disconnect(self) -> None:
        if self._connection:
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = None

    def _inode_at_path(self) -> int | None:
        try:
            return self._path.stat().st_ino if self._path else None
        except FileNotFoundError:
            return None


def _create_private(path: Path) -> None:
    """Create the file for its owner alone. SQLite gives its other files the same mode."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
    # Closing an existing file would drop the locks that this process holds on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
