"""The usage file is an SQLite table of sums that only grow, which several servers may share."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rorqual.core.errors import StartupError
from rorqual.util.host import state_folder

VERSION = 2
# Every time zone is a whole number of these from UTC, so any zone's peak hours can be priced later.
PERIOD_SECONDS = 900

_APPLICATION_ID = 0x52515553  # "RQUS", so that no other program's database is taken for ours.
_BUSY_SECONDS = 5
_SCHEMA = """
CREATE TABLE usage (
    period INTEGER NOT NULL, key TEXT NOT NULL, tenant TEXT NOT NULL, model TEXT NOT NULL,
    requests INTEGER NOT NULL, hit INTEGER NOT NULL, miss INTEGER NOT NULL, output INTEGER NOT NULL,
    PRIMARY KEY (period, key, tenant, model)
) WITHOUT ROWID"""
_ADD = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (period, key, tenant, model) DO UPDATE SET
    requests = requests + excluded.requests, hit = hit + excluded.hit,
    miss = miss + excluded.miss, output = output + excluded.output"""
_COLUMNS_OF_1 = "period, key, tenant, '', requests, hit, miss, output"  # It knew no models.
_UPGRADE = (
    "ALTER TABLE usage RENAME TO usage_1",
    _SCHEMA,
    f"INSERT INTO usage SELECT {_COLUMNS_OF_1} FROM usage_1",
    "DROP TABLE usage_1",
)


class Entry(NamedTuple):
    period: int  # Its start, in Unix time.
    key: str  # The key's name.
    tenant: str
    model: str  # Empty for what version 1 counted.


@dataclass(frozen=True, slots=True)
class Tally:
    requests: int = 0
    hit: int = 0
    miss: int = 0
    output: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.requests + other.requests,
            self.hit + other.hit,
            self.miss + other.miss,
            self.output + other.output,
        )


class Ledger:
    """A ledger reads and adds to the usage file. It never replaces one that it cannot use."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or state_folder() / "usage.db").expanduser()

    def add(self, tallies: Mapping[Entry, Tally]) -> None:
        """Add all the tallies or none. They are on the disk when this returns."""
        rows = [(*entry, t.requests, t.hit, t.miss, t.output) for entry, t in tallies.items()]
        with self._connect(create=True) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            if (version := self._version(connection)) != VERSION:
                for statement in _UPGRADE if version else [_SCHEMA]:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {VERSION}")
            connection.executemany(_ADD, rows)

    def read(self, since: float = 0, until: float = float("inf")) -> list[tuple[Entry, Tally]]:
        """Read the periods that begin from `since` and before `until`."""
        with self._connect(create=False) as connection:
            connection.execute("BEGIN")  # Or a server could upgrade it between the two queries.
            version = self._version(connection)
            columns = _COLUMNS_OF_1 if version == 1 else "*"
            query = f"SELECT {columns} FROM usage WHERE period >= ? AND period < ?"
            rows = connection.execute(query, (since, until)).fetchall() if version else []
        return [(Entry(*row[:4]), Tally(*row[4:])) for row in rows]

    @contextmanager
    def _connect(self, *, create: bool) -> Iterator[sqlite3.Connection]:
        """Connect for one use, so that the file may be moved away at any time."""
        try:
            if create:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
            self.path.stat()  # SQLite would make the file, or not say why it cannot.
            with closing(sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None)) as opened:
                yield opened
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(getattr(error, "strerror", None) or error) from None

    def _version(self, connection: sqlite3.Connection) -> int:
        """Give the file's version, or 0 if it is new."""
        owner, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and owner != _APPLICATION_ID:
            raise self._unusable("it is another program's database")
        if version > VERSION:
            raise self._unusable(f"it has version {version}, which needs a newer Rorqual")
        return version if tables else 0

    def _unusable(self, reason: object) -> StartupError:
        return StartupError(f"cannot use the usage file {self.path} (see --usage): {reason}")
