import json
import os
import shutil
import struct
import sys
import time
from contextlib import nullcontext

import pytest

from rorqual.cli import main
from rorqual.store.keys import tenant_id
from rorqual.store.tiers.directory import DirectoryTier
from tests.store.hosts import RECORD, Clock, Disk, Host, talk


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The default one."""
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.fixture
def server(store):
    """It is still running, with four records of the default tenant and two of Ann's."""
    host = Host(Disk(store), clock=Clock())
    host.wait()
    host.request(talk(0))
    host.request(talk(1))
    host.request(talk(0), tenant="ann")
    yield host
    host.close()


@pytest.fixture
def run(capsys):
    def run(line, fails=None):
        code = 0
        try:
            main(["cache", *line.split()])
        except SystemExit as ending:
            code = ending.code
        out, err = capsys.readouterr()
        if fails:
            assert (bool(code), err.count("\n"), fails in err) == (True, 1, True), err
        else:
            assert (code, err) == (0, "")
        return json.loads(out)["stores"] if "--json" in line else out

    return run


def test_stats_counts_by_tenant(server, store, run):
    (found,) = run("stats --json")
    assert (found["location"], found["records"], found["bytes"]) == (str(store), 6, 6 * RECORD)
    assert found["tenants"][tenant_id("ann").hex()] == {"records": 2, "bytes": 2 * RECORD}
    assert f"{store}: 6 records, 24.5K" in run("stats")


@pytest.mark.parametrize("command", ["stats", "verify", "prune", "purge"])
def test_a_store_that_was_never_used_is_empty(store, run, command):
    assert run(f"{command} --json")[0]["records"] == 0
    assert not store.exists()


def test_stores_come_from_flags_or_the_environment(server, store, run, monkeypatch):
    (store.parent / "other").mkdir()
    monkeypatch.setenv("RORQUAL_STORE", "other")
    assert [each["records"] for each in run("stats --json")] == [0]
    assert [each["records"] for each in run("stats --json --store store --store other")] == [6, 0]


def test_verify_finds_damage_and_deletes_it_only_when_asked(server, store, run):
    assert "sound: 6 records" in run("verify")
    flipped, cut, newer, foreign, *_ = paths = sorted(store / name for name in server.names())
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\1")
    cut.write_bytes(cut.read_bytes()[:-1])
    newer.write_bytes(newer.read_bytes()[:8] + struct.pack("<H", 9) + newer.read_bytes()[10:])
    foreign.write_text("somebody else's")
    (result,) = run("verify --json", fails="2 records damaged")
    kinds = {store / problem["name"]: problem["kind"] for problem in result["problems"]}
    assert kinds == {flipped: "damaged", cut: "damaged", newer: "newer", foreign: "foreign"}
    assert all(path.exists() for path in paths)
    assert run("verify --delete-damaged").count("damaged, deleted") == 2
    assert [path.exists() for path in paths] == [False, False, True, True, True, True]
    assert "sound: 2 records" in run("verify")


def test_prune_deletes_the_idle_and_then_down_to_a_size(server, store, run):
    past = Host(server.tier, clock=(clock := Clock()))
    clock.now -= 1000
    past.request(talk(2), retention=100)
    past.close()
    assert run("prune --json")[0]["deleted_records"] == 2
    assert "deleted 3 records, 12.2K; kept 3 records" in run("prune --store-size 14K")
    assert [server.held(talk(0)), server.held(talk(1)), server.held(talk(0), "ann")] == [0, 4, 8]


def test_prune_says_when_another_is_collecting(server, store, run):
    (store / "leases").mkdir()
    for period in range(3):
        (store / f"leases/{int(time.time() // 30) + period:012d}").write_bytes(b"RORQLSE\0other")
    run("prune --store-size 1K", fails="another process")
    assert len(server.names()) == 6


def test_purge_takes_one_tenant_or_all_and_the_server_carries_on(server, store, run):
    (note := store / "records/note.txt").write_text("")
    assert "deleted 2 records" in run("purge --tenant ann")
    assert (server.held(talk(0)), server.held(talk(0), "ann")) == (8, 0)
    assert "deleted 4 records" in run("purge")
    assert (server.names(), note.exists()) == ({"records/note.txt"}, True)
    server.request(talk(0))
    assert (server.held(talk(0)), server.catalog.stored_bytes) == (8, 2 * RECORD)


@pytest.mark.parametrize("dry", ["", "--dry-run"])
def test_a_misaimed_purge_fails_and_names_the_store(server, store, run, dry):
    (other := store.parent / "other").mkdir()
    run(f"purge --tenant anne {dry}", fails=f"no tenant 'anne' in {store}")
    run(f"purge --tenant {'0' * 32} {dry}", fails=f"in {store}")
    run(f"purge --store store --store other {dry}", fails=f"no server has used {other}")
    assert (len(server.names()), server.names("purges/")) == (6, set())


def test_purge_takes_the_id_that_stats_shows_and_may_be_repeated(server, store, run, capsys):
    ann = tenant_id("ann").hex()
    assert f"tenant {ann}: 2 records" in run("stats")
    main(["keys", "add", "ann", "--keys", "keys.json"])
    capsys.readouterr()
    assert f"tenant {ann} (ann): 2 records" in run("stats --keys keys.json")
    assert run("stats --keys keys.json --json")[0]["names"][ann] == "ann"
    assert "deleted 2 records" in run(f"purge --tenant {ann}")
    assert "deleted 0 records" in run("purge --tenant ann")


def test_a_dry_run_changes_nothing(server, store, run):
    before = set(store.rglob("*"))
    assert "would delete 2 records" in run("purge --tenant ann --dry-run")
    assert "would delete 6 records" in run("purge --dry-run")
    assert set(store.rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "typed", "asks", "left"),
    [([], "\n", True, 6), ([], "\x04", True, 6), ([], "y\n", True, 0), (["--yes"], "", False, 0)],
)
def test_at_a_terminal_a_bare_purge_asks(server, monkeypatch, capsys, options, typed, asks, left):
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(typed.encode())
        with pytest.raises(SystemExit) if left else nullcontext():
            main(["cache", "purge", *options])
    assert ("[y/N]" in capsys.readouterr().err, len(server.names())) == (asks, left)


def test_purge_trusts_no_index_and_spares_foreign_files(server, store, run):
    server.close()
    shutil.rmtree(store.parent / "index")
    shutil.rmtree(store / "journals")
    (foreign := store / server.extents(talk(0))[0].name).write_text("somebody else's")
    assert "deleted 3 records" in run("purge --tenant default")
    assert foreign.exists()


def test_purge_goes_on_past_an_undeletable_record_and_fails(server, run, monkeypatch):
    stuck, delete = min(server.names()), DirectoryTier.delete

    def refuse(tier, name):
        if name == stuck:
            raise PermissionError(1, "Operation not permitted")
        delete(tier, name)

    monkeypatch.setattr(DirectoryTier, "delete", refuse)
    assert stuck in run("purge", fails="1 record could not be deleted")
    assert server.names() == {stuck}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("purge --store typo", "no folder"),
        ("stats --store none", "nothing to work on"),
        ("stats --store ftp://x", "must be a folder"),
        ("prune --store-size lots", "store-size must be a size"),
        ("prune --store-size 1G --store-size 2G", "one for each"),
        ("purge ann", "ann"),
        ("verify --store broken", "Not a directory"),
    ],
)
def test_a_failure_is_one_line(store, run, line, message):
    (store.parent / "broken").mkdir()
    (store.parent / "broken/records").write_text("")
    run(line, fails=message)
