"""This host's knowledge of a tier's records. Every method may raise `DatabaseError`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from rorqual.store.catalog.database import Database
from rorqual.store.faults import Faults
from rorqual.store.keys import KEY_BYTES, record_name

SCHEMA_VERSION = 1
_SCHEMA = (
    """CREATE TABLE records (
        id BLOB PRIMARY KEY, size INT, depth INT, uses INT, used REAL, expires REAL, rank REAL,
        untold INT, stuck_until REAL DEFAULT 0
    ) WITHOUT ROWID""",
    "CREATE INDEX by_rank ON records (rank, depth DESC)",
    "CREATE INDEX by_expiry ON records (expires, depth DESC)",
    "CREATE INDEX untold ON records (id) WHERE untold > 0",
    "CREATE TABLE untold_deletions (id BLOB PRIMARY KEY, at REAL) WITHOUT ROWID",
    "CREATE TABLE journals (name TEXT PRIMARY KEY, folded INT DEFAULT 0) WITHOUT ROWID",
    "CREATE TABLE state (owner BLOB, records INT, bytes INT, scanned REAL, day INT, written INT)",
    "INSERT INTO state VALUES (randomblob(16), 0, 0, NULL, 0, 0)",
    """CREATE TRIGGER added AFTER INSERT ON records BEGIN
        UPDATE state SET records = records + 1, bytes = bytes + new.size; END""",
    """CREATE TRIGGER removed AFTER DELETE ON records BEGIN
        UPDATE state SET records = records - 1, bytes = bytes - old.size; END""",
    """CREATE TRIGGER resized AFTER UPDATE ON records WHEN new.size != old.size BEGIN
        UPDATE state SET bytes = bytes + new.size - old.size; END""",
)
_ROW = "id, size, depth, uses, used, expires, rank"
# Taking the greater of each lets news arrive twice, or in any order.
_MERGE = f"""INSERT INTO records ({_ROW}, untold) VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET
        size = CASE WHEN excluded.used >= used THEN excluded.size ELSE size END,
        uses = max(uses, excluded.uses), used = max(used, excluded.used),
        expires = max(expires, excluded.expires), rank = max(rank, excluded.rank),
        untold = untold + excluded.untold"""


class Row(NamedTuple):
    id: bytes
    size: int
    depth: int
    uses: int  # Finished requests.
    used: float  # When the last of them ended, or else when the record was written.
    expires: float
    rank: float  # The lowest goes first, and among equals the deepest.


class Deletion(NamedTuple):
    id: bytes
    at: float


class IndexState(NamedTuple):
    owner: bytes  # Tells this index from all others.
    records: int
    bytes: int
    scanned: float | None  # None until it has been built from the tier.


def id_of(name: str) -> bytes:
    _, tenant, _, key = name.split("/")
    return bytes.fromhex(tenant + key)


def name_of(record: bytes) -> str:
    return record_name(record[:KEY_BYTES], record[KEY_BYTES:])


class Index:
    def __init__(self, path: Path | None, faults: Faults) -> None:
        self._database = Database(path, _SCHEMA, SCHEMA_VERSION, faults)
        self.state = IndexState(b"", 0, 0, None)  # As of the last transaction, so it never waits.
        self.learned = 0  # Rows from journals and scans.

    def refresh(self) -> IndexState:
        with self._transaction(write=False):
            pass
        return self.state

    def close(self) -> None:
        self._database.close()

    # What this host does. It is `untold` until it is in a journal.

    def get(self, record: bytes) -> Row | None:
        return next(iter(self._rows("WHERE id = ?", record)), None)

    def renew(self, chain: Sequence[Row]) -> None:
        """Renew records, adding each row's `uses`. A row with none leaves the last use alone."""
        with self._transaction() as db:
            # No rank or expiry ever falls, and none is left below a descendant's.
            rows, expires, rank = [], 0.0, 0.0
            for row in reversed(chain):
                select = "SELECT expires, rank FROM records WHERE id = ?"
                old = db.execute(select, (row.id,)).fetchone() or (0, 0)
                expires, rank = max(expires, row.expires, old[0]), max(rank, row.rank, old[1])
                rows.append((*row[:-2], expires, rank))
            db.executemany(
                f"""INSERT INTO records ({_ROW}, untold) VALUES (?, ?, ?, ?, ?, ?, ?, 1)
                ON CONFLICT (id) DO UPDATE SET
                    size = excluded.size, uses = uses + excluded.uses,
                    used = CASE WHEN excluded.uses THEN excluded.used ELSE used END,
                    expires = excluded.expires, rank = excluded.rank, untold = untold + 1""",
                rows,
            )

    def remove(self, deletions: Sequence[Deletion]) -> None:
        with self._transaction() as db:
            db.executemany("DELETE FROM records WHERE id = ?", [(d.id,) for d in deletions])
            db.executemany("REPLACE INTO untold_deletions VALUES (?, ?)", deletions)

    def spend(self, size: int, day: int, allowance: int) -> bool:
        with self._transaction() as db:
            db.execute("UPDATE state SET day = ?1, written = 0 WHERE day != ?1", (day,))
            spend = "UPDATE state SET written = written + ?1 WHERE written + ?1 <= ?2"
            return db.execute(spend, (size, min(allowance, 2**62))).rowcount > 0

    # Collecting.

    def expired(self, now: float, limit: int) -> list[Row]:
        order = "ORDER BY expires, depth DESC LIMIT ?2"
        return self._rows(f"WHERE expires <= ?1 AND stuck_until <= ?1 {order}", now, limit)

    def lowest(self, now: float, limit: int) -> list[Row]:
        return self._rows("WHERE stuck_until <= ? ORDER BY rank, depth DESC LIMIT ?", now, limit)

    def demote(self, above: float, allowance: float, seconds: float) -> None:
        """Lower the ranks above a level, for each tenant that has too many bytes up there."""
        tenant = f"substr(id, 1, {KEY_BYTES})"
        greedy = f"SELECT {tenant} FROM records WHERE rank > ?1 GROUP BY 1 HAVING sum(size) > ?2"
        with self._transaction() as db:
            update = (
                f"UPDATE records SET rank = rank - ?3 WHERE rank > ?1 AND {tenant} IN ({greedy})"
            )
            db.execute(update, (above, allowance, seconds))

    def next_expiry(self, now: float) -> float:
        rows = self._rows("WHERE stuck_until <= ? ORDER BY expires LIMIT 1", now)
        return rows[0].expires if rows else float("inf")

    def pass_over(self, records: Sequence[bytes], until: float) -> None:
        with self._transaction() as db:
            update = "UPDATE records SET stuck_until = ? WHERE id = ?"
            db.executemany(update, [(until, record) for record in records])

    # Journals.

    def page(self, after: bytes, limit: int) -> list[Row]:
        return self._rows("WHERE id > ? ORDER BY id LIMIT ?", after, limit)

    def untold(self, limit: int) -> tuple[dict[Row, int], list[Deletion]]:
        """Give the rows that no journal has yet, each with the count that `mark_told` takes."""
        with self._transaction(write=False) as db:
            deletions = db.execute("SELECT * FROM untold_deletions LIMIT ?", (limit,)).fetchall()
            select = f"SELECT {_ROW}, untold FROM records WHERE untold > 0 LIMIT ?"
            rows = db.execute(select, (limit - len(deletions),)).fetchall()
        return {Row(*row[:-1]): row[-1] for row in rows}, [Deletion(*d) for d in deletions]

    def mark_told(self, journal: str, rows: dict[Row, int], deletions: Sequence[Deletion]) -> None:
        with self._transaction() as db:
            update = "UPDATE records SET untold = 0 WHERE id = ? AND untold = ?"
            db.executemany(update, [(row.id, changes) for row, changes in rows.items()])
            db.executemany("DELETE FROM untold_deletions WHERE id = ? AND at = ?", deletions)
            db.execute("REPLACE INTO journals (name) VALUES (?)", (journal,))

    def ingest(self, journal: str, rows: Sequence[Row], deletions: Sequence[Deletion]) -> None:
        with self._transaction() as db:
            insert = "INSERT OR IGNORE INTO journals (name) VALUES (?)"
            if not db.execute(insert, (journal,)).rowcount:
                return  # Read twice, it would bring back what later ones deleted.
            # One that was used after its deletion has been written again.
            db.executemany("DELETE FROM records WHERE id = ? AND used <= ?", deletions)
            self.learned += db.executemany(_MERGE, [(*row, 0) for row in rows]).rowcount

    def journals(self) -> dict[str, bool]:
        """Give the journals that were read or written here, and whether each has been folded."""
        with self._transaction(write=False) as db:
            return dict(db.execute("SELECT name, folded FROM journals"))

    def mark_folded(self, journal: str) -> None:
        with self._transaction() as db:
            db.execute("UPDATE journals SET folded = 1 WHERE name = ?", (journal,))

    def drop_journals(self, names: set[str]) -> None:
        with self._transaction() as db:
            db.executemany("DELETE FROM journals WHERE name = ?", [(name,) for name in names])

    # Scanning. What a scan has seen is in a temporary file, so that memory stays level.

    def begin_scan(self) -> None:
        with self._transaction(write=False) as db:
            db.execute("DROP TABLE IF EXISTS temp.seen")

    def see(self, records: Sequence[bytes]) -> set[bytes]:
        """Note that these exist, and give those of them that the index lacks."""
        with self._scanning() as db:
            db.executemany("REPLACE INTO seen VALUES (?)", [(record,) for record in records])
            select = "SELECT 1 FROM records WHERE id = ?"
            return {record for record in records if not db.execute(select, (record,)).fetchone()}

    def unseen(self, records: Sequence[bytes]) -> list[bytes]:
        with self._scanning() as db:
            select = "SELECT 1 FROM seen WHERE id = ?"
            return [record for record in records if not db.execute(select, (record,)).fetchone()]

    def adopt(self, rows: Sequence[Row]) -> None:
        with self._transaction() as db:
            self.learned += db.executemany(_MERGE, [(*row, 0) for row in rows]).rowcount

    def drop(self, records: Sequence[bytes]) -> None:
        with self._transaction() as db:
            db.executemany("DELETE FROM records WHERE id = ?", [(record,) for record in records])

    def end_scan(self, owner: bytes, now: float) -> None:
        """Record a finished scan, unless the index was replaced since `owner` began it."""
        with self._transaction() as db:
            db.execute("DROP TABLE IF EXISTS temp.seen")
            db.execute("UPDATE state SET scanned = ? WHERE owner = ?", (now, owner))

    @contextmanager
    def _scanning(self) -> Iterator[Connection]:
        with self._transaction(write=False) as db:
            db.execute("CREATE TEMP TABLE IF NOT EXISTS seen (id BLOB PRIMARY KEY) WITHOUT ROWID")
            yield db

    def _rows(self, clauses: str, *values: object) -> list[Row]:
        with self._transaction(write=False) as db:
            return list(map(Row._make, db.execute(f"SELECT {_ROW} FROM records {clauses}", values)))

    @contextmanager
    def _transaction(self, *, write: bool = True) -> Iterator[Connection]:
        with self._database.transaction(write=write) as db:
            yield db
            state = db.execute("SELECT owner, records, bytes, scanned FROM state").fetchone()
            self.state = IndexState(*state)
