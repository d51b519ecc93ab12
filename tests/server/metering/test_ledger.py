import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from rorqual.core.errors import StartupError
from rorqual.server.metering import ledger as ledger_module
from rorqual.server.metering.ledger import Entry, Ledger, Tally
from rorqual.server.metering.meter import Meter
from tests.waiting import eventually

ONE = Tally(1, 900, 100, 7)

# Adds to two keys at once until it is killed, and says when each addition is safe.
WRITER = """
import sys, time
from pathlib import Path
from rorqual.server.metering.ledger import Entry, Ledger, Tally
sys.modules[Ledger.__module__]._BUSY_SECONDS = 300  # SQLite's lock is not fair to those that wait.
ledger, own = Ledger(Path(sys.argv[1])), sys.argv[2]
while True:
    ledger.add({Entry(0, key, "t", "m"): Tally(1, 9, 1, 2) for key in ("all", own)})
    print(flush=True)
    time.sleep(0.002)
"""


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "new" / "usage.db")


def test_usage_adds_up_by_quarter_hour_across_restarts(ledger):
    for now in (900, 1799.9, 1800):
        with closing(Meter(ledger, lambda now=now: now)) as meter:
            meter.count("ada", "lab", "m", ONE)
            meter.count("ada", "lab", "m", ONE)
    assert ledger.read() == [
        (Entry(900, "ada", "lab", "m"), Tally(4, 3600, 400, 28)),
        (Entry(1800, "ada", "lab", "m"), Tally(2, 1800, 200, 14)),
    ]
    assert ledger.read(since=1800) + ledger.read(until=1800) == ledger.read()[::-1]
    assert ledger.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_processes_that_share_a_file_and_are_killed_lose_nothing_that_was_written(ledger):
    command = [sys.executable, "-c", WRITER, ledger.path]
    writers = {name: subprocess.Popen([*command, name], stdout=subprocess.PIPE) for name in "abc"}
    written = {}
    try:
        for writer in writers.values():
            assert writer.stdout.read(10) == b"\n" * 10
    finally:
        for name, writer in writers.items():
            writer.kill()
            written[name] = 10 + len(writer.stdout.read())
            writer.communicate()
    found = {entry.key: tally for entry, tally in ledger.read()}
    assert found["all"] == found["a"] + found["b"] + found["c"]
    assert all(found[name].requests - count in (0, 1) for name, count in written.items())


def test_counting_goes_on_while_the_file_is_locked(ledger, monkeypatch, caplog):
    monkeypatch.setattr(ledger_module, "_BUSY_SECONDS", 0.01)
    with closing(Meter(ledger, lambda: 0)) as meter:
        with closing(sqlite3.connect(ledger.path)) as other:
            other.execute("BEGIN EXCLUSIVE")
            meter.count("ada", "lab", "m", ONE)
            eventually(lambda: "held in memory" in caplog.text)
            meter.count("ada", "lab", "m", ONE)
        monkeypatch.undo()
        eventually(lambda: ledger.read() == [(Entry(0, "ada", "lab", "m"), ONE + ONE)])


def test_a_file_that_is_moved_away_is_begun_again(ledger, tmp_path):
    with closing(Meter(ledger, lambda: 0)) as meter:
        meter.count("ada", "lab", "m", ONE)
        eventually(ledger.read)
        moved = Ledger(ledger.path.rename(tmp_path / "december.db"))
        meter.count("ada", "lab", "m", ONE)
    assert moved.read() == ledger.read() == [(Entry(0, "ada", "lab", "m"), ONE)]


def test_what_could_never_be_written_is_logged(ledger, caplog):
    with closing(Meter(ledger)) as meter:
        ledger.path.write_text("damaged" * 100)
        meter.count("ada", "lab", "m", ONE)
    assert "hit=900, miss=100, output=7" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("PRAGMA user_version = 3", "needs a newer Rorqual"),
        ("PRAGMA application_id = 7", "another program's database"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_left_alone(ledger, change, complaint):
    ledger.add({})
    with closing(sqlite3.connect(ledger.path)) as connection:
        connection.execute(change)
    before = ledger.path.read_bytes()
    for use in (ledger.read, lambda: Meter(ledger)):
        with pytest.raises(StartupError, match=complaint):
            use()
    assert ledger.path.read_bytes() == before


def test_version_1_as_it_is_documented(tmp_path):
    with closing(sqlite3.connect(tmp_path / "usage.db")) as connection:
        connection.executescript(
            "PRAGMA application_id = 1381061971; PRAGMA user_version = 1;"
            "CREATE TABLE usage (period, key, tenant, requests, hit, miss, output,"
            " PRIMARY KEY (period, key, tenant));"
            "INSERT INTO usage VALUES (900, 'ada', 'lab', 1, 900, 100, 7);"
        )
    ledger, old = Ledger(tmp_path / "usage.db"), (Entry(900, "ada", "lab", ""), ONE)
    before = ledger.path.read_bytes()
    assert ledger.read() == [old]
    assert ledger.path.read_bytes() == before
    ledger.add({Entry(900, "ada", "lab", model): ONE for model in "ab"})
    assert ledger.read() == [old, *((Entry(900, "ada", "lab", model), ONE) for model in "ab")]
