"""Whatever happens to the store costs only time. `Host` compares each reply with a cold run's."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rorqual.core.errors import StartupError
from rorqual.core.request import Scope
from rorqual.store import keys
from rorqual.store.store import Store
from rorqual.store.tiers.directory import DirectoryTier
from tests.checkpoints import write_tiny
from tests.driving import open_backend, random_tokens
from tests.store.serving import PROMPT, STORED, Host, Wrapped, header_of
from tests.waiting import eventually

OTHER = random_tokens(400, seed=1)

# Serves prompts in a process of its own. With a count, it dies half way through that write.
CHILD = """
import os, signal, sys, threading
from rorqual.store import store, tiers
from tests.driving import open_backend, random_tokens
from tests.store.serving import SEGMENT, Host

model, location, seeds, writes = sys.argv[1:]
left, real_put = int(writes), tiers.DirectoryTier.put
one_at_a_time = threading.Lock()  # Or the death would cut other writes short too.

def die(descriptor):
    os.kill(os.getpid(), signal.SIGKILL)

def put(self, name, parts):
    global left
    with one_at_a_time:
        left -= name.startswith("records/")
        if not left:
            parts, os.fsync = parts[:-1], die
        return real_put(self, name, parts)

tiers.DirectoryTier.put = put
with open_backend(model, threads=1) as one, open_backend(model, threads=1) as other:
    store.RECORD_BYTES = SEGMENT * one.block_bytes["kv"]
    with Host(one, other, location).start(pages=16) as run:
        for seed in seeds.split():
            print(run.ask(random_tokens(400, int(seed))).cached)
"""


@pytest.fixture
def child(host, tiny_dense):
    def start(seeds="0", dies_in_write=-1, **environment):
        command = [
            sys.executable,
            "-c",
            CHILD,
            tiny_dense,
            host.location,
            seeds,
            str(dies_in_write),
        ]
        root, environment = Path(__file__).parents[2], os.environ | environment
        return subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE)

    return start


def stored_bytes(host):
    return sum(found.size for found in DirectoryTier(host.location).list("records/"))


@pytest.mark.slow
def test_a_write_that_is_killed_half_way_is_never_found(host, child):
    with child(dies_in_write=2) as process:
        assert process.wait() == -signal.SIGKILL
    [partial] = Path(host.location).glob("partial/*")
    assert 0 < partial.stat().st_size < host.records()[0].stat().st_size
    assert (host.hit(), host.hit()) == (128, STORED)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "a bit of the content": (lambda data: flip(data, len(data) - 5), "damaged"),
    "a bit of a key": (lambda data: flip(data, 100), "damaged"),
    "cut short": (lambda data: data[:-1], "damaged"),
    "cut in the header": (lambda data: data[:40], "damaged"),
    "empty": (lambda data: b"", "damaged"),
    "too long": (lambda data: data + b"\0", "damaged"),
    "zeroed": (lambda data: bytes(len(data)), "foreign"),
    "a newer version": (lambda data: data[:8] + b"\2" + data[9:], "newer"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_load_that_fails_part_way_recomputes_the_rest_and_heals(host, damage, caplog):
    host.hit()
    (spoil, kind), record = DAMAGE[damage], host.records()[1]
    record.write_bytes(spoil(record.read_bytes()))
    with host.start() as run:
        assert run.ask().cached == 128
        assert run.tier().faults == {kind: 1}
    assert f"{kind}: records/" in caplog.text
    assert host.hit() == STORED


def test_a_damaged_record_is_replaced_from_the_next_tier(host, tmp_path):
    both = {"locations": (host.location, str(tmp_path / "far"))}
    host.hit(start=both)
    record = host.records()[1]
    record.write_bytes(flip(record.read_bytes(), 5000))
    assert (host.hit(start=both), host.hit()) == (STORED, STORED)


def test_another_conversations_record_under_this_name_is_not_used(host):
    host.hit(PROMPT[:130])
    [mine] = host.records()
    host.hit(OTHER[:130])
    [theirs] = set(host.records()) - {mine}
    shutil.copy(theirs, mine)
    with host.start() as run:
        assert (run.ask().cached, run.tier().faults) == (0, {"damaged": 1})


def test_another_format_version_has_other_keys(host, monkeypatch):
    host.hit()
    monkeypatch.setattr(keys, "FORMAT_VERSION", 2)
    assert (host.hit(), len(host.records())) == (0, 6)


def test_other_weights_under_the_same_name_miss(host, tmp_path):
    def hit(seed):
        folder = write_tiny(tmp_path / "model", seed=seed)
        with open_backend(folder) as one, open_backend(folder) as other:
            return Host(one, other, host.location).hit()

    assert [hit(seed) for seed in (1, 2, 1)] == [0, 0, STORED]


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_records_are_hit_without_the_index_and_it_is_rebuilt(host, loss, tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "cache"))
    host.hit(), host.hit(OTHER)
    for path in (tmp_path / "cache" / "index").iterdir():
        path.unlink() if loss == "deleted" else path.write_bytes(b"nonsense" * 999)
    shutil.rmtree(Path(host.location) / "journals")
    with host.start() as run:
        assert run.ask().cached == STORED
        eventually(lambda: run.tier().stored_bytes == stored_bytes(host))


@pytest.fixture
def small_disk(host):
    """Mounts a real file system of 1 MiB on the store's folder, and can remount it."""

    def mount(options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", host.location])

    Path(host.location).mkdir()
    if not shutil.which("mount") or mount("size=1M").returncode:
        pytest.skip("mounting a file system needs root")
    yield lambda options: mount(f"remount,{options}").check_returncode()
    subprocess.run(["umount", "--lazy", host.location], check=True)


def test_a_full_disk_stops_writes_and_not_serving(host, small_disk):
    (Path(host.location) / "someone's file").write_bytes(bytes(1 << 20))
    with host.start(sizes=(1 << 30,)) as run:
        run.ask()
        assert ("full" in run.tier().faults, host.records()) == (True, [])
        small_disk("size=20G")
        run.ask()
    assert host.hit() == STORED


def test_a_read_only_disk_still_gives_hits(host, small_disk):
    small_disk("size=20G")
    host.hit()
    small_disk("ro")
    with host.start() as run:
        assert (run.ask().cached, run.ask(OTHER).cached) == (STORED, 0)
        assert "read_only" in run.tier().faults


def test_a_store_that_vanishes_or_is_blocked_comes_back(host):
    root = Path(host.location)
    with host.start(pages=14) as run:
        run.ask(), run.ask(OTHER)
        shutil.rmtree(root)
        root.write_text("in the way")
        assert run.ask().cached < 64
        assert "unavailable" in run.tier().faults
        root.unlink()
        run.ask()
    assert host.hit() == STORED


def test_look_ups_list_nothing_and_folders_are_sharded(host):
    with host.start() as run:
        for seed in range(20):
            run.ask(random_tokens(400, seed), max_tokens=1)
    assert len({record.parent for record in host.records()}) > 40
    gets = []

    def get(real, name, limit=None):
        gets.append(name)
        return real(name, limit)

    with host.start(wrap=lambda tier: Wrapped(tier, get=get, list=pytest.fail)) as run:
        assert run.ask().cached == STORED
    assert len(set(gets)) == 3


@pytest.fixture
def immutable():
    paths = []

    def make(path):
        if not shutil.which("chattr") or subprocess.run(["chattr", "+i", path]).returncode:
            pytest.skip("making a file undeletable needs root and a file system that can")
        paths.append(path)

    yield make
    for path in paths:
        subprocess.run(["chattr", "-i", path], check=True)


def test_an_undeletable_record_does_not_stop_eviction(host, immutable):
    host.hit()
    size, stuck = stored_bytes(host), host.records()[-1]
    immutable(stuck)
    with host.start(sizes=(3 * size,)) as run:
        for seed in range(1, 9):
            run.ask(random_tokens(400, seed))
            eventually(lambda: stored_bytes(host) <= 3 * size)
        assert run.tier().faults
    assert stuck.exists()
    assert host.hit(random_tokens(400, 8)) == STORED


def test_eviction_takes_leaves_and_a_hit_in_memory_renews_a_chain(host):
    host.hit()
    cap = int(2.5 * stored_bytes(host))
    with host.start(sizes=(cap,)) as run:
        run.ask(), run.ask(OTHER)
        assert run.ask().cached == len(PROMPT) - 1
        run.ask(random_tokens(400, seed=2))
        eventually(lambda: stored_bytes(host) <= cap)
    assert [header_of(record).depth for record in host.records()] == [0, 0, 0, 4, 4, 8, 8]
    assert (host.hit(), host.hit(OTHER)) == (STORED, 128)


@pytest.mark.slow
def test_processes_share_a_folder_and_survive_each_others_death(host, child, tmp_path):
    seeds = " ".join(map(str, range(12)))
    hosts = [{"RORQUAL_CACHE": str(tmp_path / name)} for name in "aab"]
    processes = [child(seeds, -1, **hosts[0]), child(seeds, 2, **hosts[1])]
    processes.append(child(seeds, -1, **hosts[2]))
    for process in processes:
        process.communicate()
    assert (processes[0].returncode, processes[2].returncode) == (0, 0)
    with host.start() as run:
        assert {run.ask(random_tokens(400, seed)).cached for seed in range(12)} == {STORED}
        assert (run.tier().faults.keys() - {"index"}, len(host.records())) == (set(), 36)


@pytest.mark.slow
def test_keys_are_the_same_in_every_process(host, child):
    with child(PYTHONHASHSEED="1") as first:
        assert first.communicate()[0].split() == [b"0"]
    with child(PYTHONHASHSEED="2") as second:
        assert second.communicate()[0].split() == [b"%d" % STORED]


@pytest.mark.slow
def test_tenants_and_salts_share_nothing_in_any_tier(host, bucket):
    scopes = [Scope("a"), Scope("b"), Scope("a", "b"), Scope("ab"), Scope("../a")]
    for location in (host.location, bucket):
        with host.start(locations=(location,)) as run:
            assert {run.ask(scope=scope).cached for scope in scopes} == {0}
        with host.start(locations=(location,)) as run:
            assert {run.ask(scope=scope).cached for scope in scopes} == {STORED}
    assert len({record.parents[1] for record in host.records()}) == 4


@pytest.fixture
def key_file(tmp_path):
    def write(content):
        (path := tmp_path / "key").write_bytes(content)
        return {"key_file": path}

    return write


def test_encrypted_records_open_with_their_key_alone(host, key_file):
    host.hit()
    plain = {record.name: record.read_bytes()[-64:] for record in host.records()}
    assert host.hit(start=key_file(b"a" * 64)) == 0
    sealed = b"".join(r.read_bytes() for r in host.records() if r.name not in plain)
    assert sealed
    assert not any(tail in sealed for tail in plain.values())
    assert host.hit(start=key_file(b"\xef\xbb\xbf" + b"a" * 64 + b"\r\n")) == STORED
    assert host.hit(start=key_file(b"b" * 64)) == 0
    with pytest.raises(StartupError, match="has 6 bytes, but needs 32"):
        host.hit(start=key_file(b"secret"))


def test_a_forged_record_with_sound_checksums_is_refused(host, key_file, monkeypatch):
    options = key_file(b"a" * 64)
    real_open = Store.open.__func__

    def open_without_cipher(cls, options):
        store = real_open(cls, options)
        store.tier_ios[0]._cipher = None
        return store

    with monkeypatch.context() as patch:
        patch.setattr(Store, "open", classmethod(open_without_cipher))
        host.hit(start=options)
    with host.start(**options) as run:
        assert (run.ask().cached, list(run.tier().faults)) == (0, ["damaged"])
