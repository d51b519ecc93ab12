import errno
import os
import random
import shutil
import signal
import sqlite3
import struct
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from blake3 import blake3

from benchmarks.memory_tier import MemoryTier
from benchmarks.retention import least_recently_used
from rorqual.store.catalog import catalog, collector, journal, lease, limits
from rorqual.store.catalog.policy import likeliest_reused
from rorqual.store.keys import record_name, tenant_id
from rorqual.store.record import MAGIC
from rorqual.store.tier_io import TierIo
from tests.store.hosts import DAY, RECORD, Clock, Disk, Host, talk
from tests.waiting import eventually

SYNC = catalog.BUSY_SYNC_SECONDS
REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def start(tmp_path, clock, monkeypatch):
    """Start a host on the test's one folder. Those of one name share an index."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    hosts = []

    def start(index="a", tier=None, **options):
        options.setdefault("clock", None if options.get("background") else clock)
        options = {name: value for name, value in options.items() if name != "clock" or value}
        tier = tier or Disk(tmp_path / "store")
        hosts.append(host := Host(tier, index_folder=tmp_path / index, **options))
        if not options.get("background"):
            host.wait()
        return host

    yield start
    for host in hosts:
        host.close()


def fill(host, count, blocks=8, **options):
    for number in range(count):
        host.request(talk(number, blocks), **options)
        host.wait()


def plant(folder, name, content, modified=None):
    path = folder / "store" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if modified:
        os.utime(path, (modified, modified))
    return path


def some_name(number):
    return record_name(tenant_id("default"), bytes([number]) * 16)


def index_file(folder):
    (path,) = (folder / "a").glob("*.sqlite")
    return path


# Limits


def test_the_cap_takes_the_least_recent_and_a_hit_renews_the_whole_chain(start):
    host = start(size=21 * RECORD, policy=least_recently_used)
    fill(host, 10)
    assert host.catalog.stored_bytes == host.true_bytes() == 20 * RECORD
    host.request(talk(0))
    host.request(talk(10))
    host.wait()
    assert [host.held(talk(number)) for number in range(4)] == [8, 0, 4, 8]
    assert host.catalog.stored_bytes == host.true_bytes() <= 21 * RECORD
    assert host.faults.counts() == {}


def test_a_caller_who_came_back_outlasts_later_ones_who_did_not(start):
    def held_in_the_end(policy):
        host = start(tier=MemoryTier(), size=20 * RECORD, policy=policy)
        for blocks in (8, 12):
            host.wait(60)
            host.request(talk(99, blocks))
        fill(host, 20)
        return host.held(talk(99, 12))

    assert (held_in_the_end(least_recently_used), held_in_the_end(likeliest_reused)) == (0, 12)


def test_a_chain_larger_than_the_cap_keeps_its_start_and_never_overshoots(start):
    host, peak = start(size=10 * RECORD), []
    fill(host, 5)
    put = host.tier.put
    host.tier.put = lambda *given: (put(*given), peak.append(host.true_bytes()))[0]
    for _ in range(3):
        host.request(talk(99, 400))
        host.wait()
        assert host.held(talk(99, 400)) >= 36
        assert host.stranded([talk(99, 400)]) == set()
    assert max(peak) <= 10 * RECORD * limits.HIGH_WATER
    assert host.faults.counts() == {"over_size": 3}


def test_the_writer_makes_room_itself_when_the_collector_is_behind(start):
    host = start(size=10 * RECORD)
    for number in range(30):
        host.request(talk(number))
        assert host.held(talk(number)) == 8
        assert host.true_bytes() <= 10 * RECORD * limits.HIGH_WATER


def test_a_record_that_can_never_fit_deletes_nothing(start):
    host = start(size=5 * RECORD)
    fill(host, 2)
    assert not host.catalog.reserve(6 * RECORD)
    assert host.true_bytes() == 4 * RECORD


def test_failed_writes_do_not_use_up_the_room(start):
    host = start(size=10 * RECORD)
    fill(host, 3)
    put = host.tier.put

    def refuse(name, parts):
        raise OSError(errno.EROFS, "Read-only file system")

    host.tier.put = refuse
    for number in range(100, 150):
        host.request(talk(number))
    host.tier.put = put
    host.request(talk(3))
    assert [host.held(talk(number)) for number in range(4)] == [8] * 4
    assert host.faults.counts() == {"read_only": 50}


def test_the_default_cap_follows_the_device(start, tmp_path):
    small = Disk(tmp_path / "store")
    small.capacity = 10**7
    assert start(tier=small, size=None).catalog.size == 10**6
    assert start(size=None).catalog.size == start(tier=MemoryTier(), size=None).catalog.size
    assert start(size=None).catalog.size == 50 * 2**30


def test_the_store_gives_way_to_keep_free_space_in_reserve(start):
    host = start()
    host.tier.capacity, host.tier.others = 200 * RECORD, 170 * RECORD
    for number in range(20):
        host.request(talk(number))
        assert host.held(talk(number)) == 8
        assert host.tier.space()[0] >= 9.9 * RECORD  # A twentieth, but for a journal.
    assert host.held(talk(0)) == 0


def test_a_disk_that_others_filled_stops_writes_but_not_hits(start):
    host = start()
    fill(host, 2)
    host.tier.capacity, host.tier.others = 200 * RECORD, 195 * RECORD
    host.request(talk(2))
    assert [host.held(talk(number)) for number in range(3)] == [8, 8, 0]
    assert host.faults.counts() == {"full": 1}
    host.tier.others = 0
    host.request(talk(2))
    assert host.held(talk(2)) == 8


def test_a_disk_too_full_for_a_lease_is_still_collected(start):
    host = start()
    fill(host, 15)
    host.tier.capacity, host.tier.others = 200 * RECORD, 170 * RECORD
    host.request(talk(99))
    assert host.held(talk(99)) == 8


def test_the_daily_allowance_survives_a_restart_and_returns_the_next_day(start, clock):
    clock.now = (clock.now // DAY + 1) * DAY
    host = start(daily_writes=5 * RECORD)
    fill(host, 2)
    host.close()
    host = start(daily_writes=5 * RECORD)
    host.request(talk(2))
    assert (host.held(talk(2)), host.faults.counts()) == (4, {"daily_writes": 1})
    host.wait(DAY)
    host.request(talk(2))
    assert host.held(talk(2)) == 8


def test_idle_chains_expire_and_a_shorter_time_breaks_no_promise(start):
    host = start()
    host.request(talk(0), retention=1000)
    host.request(talk(0, 16), retention=100)
    host.request(talk(1), retention=100)
    host.wait(90)
    host.request(talk(1), retention=100)
    assert host.held(talk(0, 16)) == 16
    host.wait(60)
    assert (host.held(talk(0, 16)), host.held(talk(1))) == (8, 8)
    host.wait(800)
    assert (host.held(talk(0, 16)), host.held(talk(1))) == (8, 0)
    host.wait(100)
    assert host.catalog.stored_bytes == host.true_bytes() == 0


# Collecting


def test_an_undeletable_record_is_skipped_reported_and_tried_again(start):
    host = start(size=10 * RECORD)
    fill(host, 2)
    host.tier.undeletable = stuck = host.names()
    fill(host, 20)
    assert stuck < host.names()
    assert host.catalog.stored_bytes == host.true_bytes() <= 10 * RECORD
    assert (host.held(talk(19)), host.faults.counts()) == (8, {"undeletable": 4})
    host.tier.undeletable = set()
    host.wait(collector.STUCK_SECONDS + 1)
    for number in (20, 21):
        host.request(talk(number))
        host.wait()
    assert not stuck & host.names()


def test_where_nothing_can_be_deleted_writes_stop_at_the_cap(start):
    host = start(size=10 * RECORD)
    for number in range(20):
        host.tier.undeletable = host.names()
        host.request(talk(number))
    assert host.true_bytes() == 10 * RECORD
    assert set(host.faults.counts()) == {"undeletable", "over_size"}


def test_a_large_deletion_goes_in_batches_and_leaves_the_index_free(start):
    host, left = start(), []
    fill(host, 100, retention=100)
    delete = host.tier.delete

    def watched(name):
        if name.startswith("records/"):
            left.append(host.catalog.stored_records)
            host.catalog.note([], 0, 0)  # It would wait for ever if the index were locked.
        delete(name)

    host.tier.delete = watched
    host.wait(200)
    assert len(left) == 200
    assert max(map(left.count, left)) == collector.BATCH


def test_only_what_the_store_wrote_is_deleted(start, tmp_path, clock):
    old = clock.now - 10 * DAY
    newer = MAGIC + struct.pack("<H", 2) + bytes(200)
    foreign = [
        plant(tmp_path, name, b"somebody else's", old)
        for name in (
            *(some_name(1), "notes.txt", "records/notes.txt", "partial/notes.txt"),
            *("leases/000000000001", "journals/000000000001-0000000000000000", "journals/x"),
        )
    ]
    foreign.append(plant(tmp_path, some_name(2) + ".bak", newer, old))
    litter = [
        plant(tmp_path, "partial/" + "0" * 32, b"half a rec", old),
        plant(tmp_path, "leases/000000000002", lease.MAGIC + bytes(16), old),
        plant(tmp_path, some_name(3), newer, old),
        plant(tmp_path, some_name(4), MAGIC + bytes(200), clock.now),
    ]
    young = [plant(tmp_path, "partial/" + "1" * 32, b"in"), plant(tmp_path, some_name(5), newer)]
    host = start()
    assert not any(path.exists() for path in litter)
    assert all(path.exists() for path in young)
    host.request(talk(0))
    foreign.append(plant(tmp_path, host.extents(talk(0))[1].name, b"in a record's place"))
    for _ in range(5):
        host.wait(DAY + 1)
    assert {path for path in (tmp_path / "store").rglob("*") if path.is_file()} >= set(foreign)
    assert not any(path.exists() for path in young)
    assert host.catalog.stored_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_eviction_never_strands_a_record(start, seed):
    """Branching chains, mixed idle times, two hosts, and indexes that are lost."""
    draw, tier, talks = random.Random(seed), MemoryTier(), [[]]
    hosts = [start(tier=tier, size=10**9) for _ in range(2)]
    deleted = 0
    for _ in range(25):
        for _ in range(6):
            base = draw.choice(talks[-12:])
            talks.append(base[: draw.choice([len(base), draw.randint(0, len(base))])])
            talks[-1] += [draw.randrange(3) for _ in range(draw.randint(1, 10))]
            host = draw.choice(hosts)
            host.tier_io = TierIo(tier, host.catalog, host.faults)  # It remembers no old headers.
            host.request(talks[-1], retention=draw.choice([200, 2000, DAY]))
            host.catalog.flush()
            host.wait(draw.choice([0, 2, 40]))
        before = len(host.names())
        pruner = start(tier=tier, size=draw.randint(1, 20) * RECORD)  # Its index is new.
        deleted += before - len(pruner.names())
        assert pruner.stranded(talks) == set()
        for host in hosts:
            host.wait(catalog.IDLE_SYNC_SECONDS * draw.randrange(2))
        pruner.tier_io = TierIo(tier, pruner.catalog, pruner.faults)
        assert pruner.stranded(talks) == set()
    assert deleted > 50


def test_without_any_history_the_deepest_records_go_first(start, tmp_path):
    host = start()
    fill(host, 3, blocks=20)
    host.close()
    shutil.rmtree(tmp_path / "store/journals")
    host = start("b", size=7 * RECORD)
    assert [host.held(talk(number, 20)) for number in range(3)] == [8, 8, 8]


# The index


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(random.Random(0).randbytes(path.stat().st_size - offset))


def make_newer(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")


def block_folder(path):
    shutil.rmtree(path.parent)
    path.parent.write_text("a file, so not even root can write below it")


HARM = {
    "missing": Path.unlink,
    "not a database": lambda path: overwrite(path, 0),
    "damaged pages": lambda path: overwrite(path, 4096),
    "cut short": lambda path: os.truncate(path, 6000),
    "newer": make_newer,
    "unwritable": block_folder,
}


@pytest.mark.parametrize("harm", HARM)
def test_a_lost_index_is_rebuilt_with_its_renewals(start, tmp_path, harm):
    host = start()
    fill(host, 5, retention=1000)
    host.wait(600)
    host.request(talk(0), retention=1000)
    host.close()
    HARM[harm](path := index_file(tmp_path))
    host = start()
    assert host.catalog.stored_bytes == 10 * RECORD
    assert set(host.faults.counts()) == {"index"}
    host.wait(600)
    assert [host.held(talk(number)) for number in range(5)] == [8, 0, 0, 0, 0]
    if harm == "newer":
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (99,)


def test_an_index_that_is_deleted_while_in_use_is_rebuilt(start, tmp_path):
    host = start()
    fill(host, 5)
    shutil.rmtree(tmp_path / "a")
    host.request(talk(5))
    host.wait()
    assert host.catalog.stored_bytes == 12 * RECORD
    assert set(host.faults.counts()) == {"index"}


def test_damage_that_shows_only_later_is_repaired(start, tmp_path):
    host = start()
    fill(host, 5)
    host.close()
    with closing(sqlite3.connect(path := index_file(tmp_path))) as connection:
        find = "SELECT rootpage FROM sqlite_master WHERE name = 'untold'"
        (page,) = connection.execute(find).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    host = Host(host.tier, index_folder=path.parent, clock=Clock())
    assert (host.catalog.stored_bytes, host.faults.counts()) == (10 * RECORD, {})
    host.request(talk(5))
    assert host.faults.counts() == {"index": 1}
    host.wait()
    assert host.catalog.stored_bytes == 12 * RECORD
    host.close()


def test_a_scan_finds_what_changed_behind_its_back(start, tmp_path, clock):
    host = start()
    fill(host, 3)
    gone = host.extents(talk(0))[1].name
    host.catalog.note = lambda *killed: None
    host.request(talk(3, 12))
    host.close()
    (tmp_path / "store" / gone).unlink()
    host = start()
    assert host.catalog.stored_bytes == 6 * RECORD
    host.wait(catalog.FIRST_SCAN_SECONDS)
    assert host.catalog.stored_bytes == host.true_bytes() == 8 * RECORD


def test_a_damaged_record_leaves_the_count(start, tmp_path):
    host = start()
    fill(host, 1)
    extent = host.extents(talk(0))[1]
    os.truncate(tmp_path / "store" / extent.name, 20)
    assert host.held(talk(0)) == 4
    host.wait()
    assert host.catalog.stored_bytes == RECORD


def test_the_index_is_private(start, tmp_path):
    fill(start("new/index"), 1)
    paths = [tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert sorted(path.stat().st_mode & 0o777 for path in paths) == [0o600] * 3 + [0o700] * 2


def test_work_on_a_request_does_not_grow_with_the_store(start):
    def cost(host, number):
        steps, host.tier.calls = [], []
        host.catalog._index._database._connection.set_progress_handler(lambda: steps.append(1), 1)
        host.request(talk(number))
        host.wait()
        host.catalog._index._database._connection.set_progress_handler(None, 1)
        return [call for call, _ in host.tier.calls], len(steps)

    host = start()
    fill(host, 1)
    small = cost(host, 1000)
    fill(host, 300)
    assert cost(host, 1001) == small
    assert "list" not in small[0]
    host.close()
    host.tier.calls = []
    with closing(Host(host.tier, index_folder=Path(host.tier.location).parent / "a")) as again:
        assert (again.catalog.stored_records, host.tier.calls) == (604, [])


# Sharing


def test_hosts_learn_of_each_others_writes_renewals_and_deletions(start):
    a, b = start("a"), start("b")
    fill(a, 2, retention=1000)
    a.wait(SYNC + 1)
    b.request(talk(2), retention=5000)
    b.request(talk(0), retention=5000)
    b.wait(SYNC + 1)
    assert b.catalog.stored_bytes == 6 * RECORD
    a.wait(2000)
    assert [a.held(talk(number)) for number in range(3)] == [8, 0, 8]
    b.tier.calls = []
    b.wait()
    assert a.catalog.stored_bytes == b.catalog.stored_bytes == 4 * RECORD
    assert "delete" not in dict(b.tier.calls)
    assert a.faults.counts() == b.faults.counts() == {}


def test_a_collector_reads_the_latest_renewals_before_it_deletes(start):
    a, b = start("a", size=8 * RECORD), start("b")
    fill(a, 4)
    b.request(talk(0))
    b.close()
    a.request(talk(4, 4))
    a.wait()
    assert (a.held(talk(0)), a.held(talk(1))) == (8, 0)


def test_renewals_are_batched_and_an_idle_host_is_quiet(start):
    host = start()
    for _ in range(50):
        fill(host, 2)
    host.wait(SYNC)
    assert len(host.names(journal.JOURNALS)) == 1
    host.tier.calls = []
    for _ in range(360):
        host.wait(10)
    assert host.tier.calls == [("list", journal.JOURNALS)] * 4


def resealed(data):
    return data + blake3(data).digest(16)


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: data[:-30],
        lambda data: data[:70] + bytes([data[70] ^ 1]) + data[71:],
        lambda data: b"",
        lambda data: resealed(data[:8] + b"\x02" + data[9:-16]),
        lambda data: resealed(data[:-17]),
    ],
)
def test_a_bad_journal_is_skipped_once(start, tmp_path, harm):
    a, b = start("a"), start("b")
    a.request(talk(0))
    a.catalog.flush()
    (path,) = (tmp_path / "store/journals").iterdir()
    path.write_bytes(harm(path.read_bytes()))
    a.request(talk(1, 4))
    a.close()
    for _ in range(2):
        b.wait(catalog.IDLE_SYNC_SECONDS)
    assert (b.catalog.stored_bytes, b.faults.counts()) == (RECORD, {"journal": 1})


def test_journals_stay_few_and_still_tell_a_new_host_everything(start):
    tier = MemoryTier()
    host, most = start(tier=tier), 0
    host.request(talk(0), retention=100)
    host.request(talk(0), retention=10 * DAY)  # Only a journal says so.
    for _ in range(500):
        host.request(talk(1), retention=1000)
        host.wait(60)
        most = max(most, len(host.names(journal.JOURNALS)))
    assert journal.FOLD_AT <= most <= journal.FOLD_AT + journal.SETTLE_SECONDS // 60 + 1
    host.close()
    newcomer = start(tier=tier)
    newcomer.wait(5 * DAY)
    assert (newcomer.held(talk(0)), newcomer.held(talk(1))) == (8, 0)
    for _ in range(8):
        newcomer.wait(DAY)
    assert newcomer.names("") == set()


def test_a_dead_collectors_lease_holds_others_off_for_one_period(start, clock):
    a, b = start("a"), start("b")
    fill(a, 1, retention=60)
    a.catalog.flush()
    a.wait(SYNC + 1)
    clock.now += 60
    assert lease.Lease(a.tier, clock).hold(b"killed")
    assert not b.catalog.prune()
    assert b.held(talk(0)) == 8
    b.wait(catalog.RETRY_SECONDS)
    assert b.held(talk(0)) == 0


def test_a_lease_outlives_a_restart_with_the_same_index(start, clock):
    a = start()
    fill(a, 4)
    a.close()
    a.tier.undeletable = {f"{lease.LEASES}{int(clock() // lease.PERIOD_SECONDS):012d}"}
    a = start(tier=a.tier, size=6 * RECORD)
    assert (a.true_bytes(), a.names(lease.LEASES)) == (5 * RECORD, a.tier.undeletable)
    a.close()
    assert start("b", size=3 * RECORD).true_bytes() == 5 * RECORD
    assert start("a", size=3 * RECORD).true_bytes() == 2 * RECORD


WRITER = """
import sys
from pathlib import Path
from tests.store.hosts import *
folder, index, first = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
host = Host(DirectoryTier(folder / "store"), index_folder=folder / index, size=200_000,
            background=True)
for number in range(first, first + 10**6):
    host.request(talk(number))
    host.request(talk(number % 5))
    if number == first + 100:
        print(sorted(host.faults.counts()), flush=True)
"""


@pytest.mark.slow
def test_processes_share_a_folder_and_an_index_and_are_killed(start, tmp_path, clock):
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path, index, str(i * 10**7)],
            cwd=REPOSITORY,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i, index in enumerate("aab")
    ]
    try:
        reports = [writer.stdout.readline() for writer in writers]
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL] * 3
    assert not any(kind in report for report in reports for kind in ("damaged", "journal"))
    clock.now = Clock().now + 120
    for index in "ab":
        host = start(index, size=200_000)
        assert host.catalog.prune()
        assert 0 < host.catalog.stored_bytes == host.true_bytes() <= 200_000
        assert host.faults.counts() == {}


# The thread


def test_the_thread_rebuilds_and_collects_by_itself(start):
    host = start()
    fill(host, 10)
    host.close()
    host = start("b", size=30 * RECORD, background=True)
    eventually(lambda: host.faults.counts() == {"index": 1})
    for number in range(10, 15):
        host.request(talk(number))
    host.request(talk(15, 4))  # Over the cap, but not so far that the writer makes room.
    # A collection that meets a write counts its two records as both coming and stored.
    ends = [count * RECORD for count in (26, 27, 28)]
    eventually(lambda: host.catalog.stored_bytes == host.true_bytes() in ends)


def test_a_tier_that_hangs_holds_up_neither_start_nor_notes_nor_close(start, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_WAIT_SECONDS", 0.1)
    entered, released, tier = threading.Event(), threading.Event(), Disk(tmp_path / "store")

    def hang(*arguments):
        entered.set()
        released.wait()
        raise TimeoutError

    tier.get = tier.put = tier.list = tier.space = hang
    host = start(tier=tier, size=None, background=True)
    entered.wait()
    host.catalog.note([catalog.Entry(some_name(1), 123, 0)], DAY, 0)
    assert host.catalog.stored_bytes == 123
    host.close()
    released.set()


def test_a_tier_that_is_not_a_folder_raises_nothing(start, tmp_path):
    (tmp_path / "store").write_text("")
    host = start()
    host.request(talk(0))
    host.wait(DAY)
    assert set(host.faults.counts()) == {"unavailable"}
