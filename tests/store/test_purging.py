"""A purge and the processes that use the store, each of which is a `Store` here."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import pytest

from rorqual.cli import main
from rorqual.core.errors import OverloadedError
from rorqual.core.options import StoreOptions
from rorqual.core.request import Scope
from rorqual.store import store as store_module
from rorqual.store.keys import tenant_id
from rorqual.store.purging import log, purge, registry, watcher
from rorqual.store.store import Store
from rorqual.store.tiers import open_tier
from tests.store.serving import Wrapped
from tests.waiting import eventually

ANN, BOB, DAY = Scope("ann"), Scope("bob"), 24 * 3600


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Polls are frequent, and no wait ends early on a busy machine."""
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(watcher, "_HURRIED_POLL_SECONDS", 0.02)
    monkeypatch.setattr(watcher, "_DOUBT_SECONDS", 60)
    monkeypatch.setattr(purge, "SILENCE_SECONDS", 60)
    monkeypatch.setattr("rorqual.store.metadata.PATIENCE", 60)


@pytest.fixture
def impatient(monkeypatch):
    """For a purge that is to give up."""

    def set_limits():
        monkeypatch.setattr(purge, "LEASE_SECONDS", 0.3)
        monkeypatch.setattr(purge, "SILENCE_SECONDS", 0.4)

    return set_limits


@pytest.fixture
def start(monkeypatch):
    """Opens a store that has one note of Ann's and one of Bob's. `calls` replace its tiers'."""
    with ExitStack() as stack:

        def start(*places, notes=True, **calls):
            with monkeypatch.context() as patch:
                patch.setattr(store_module, "open_tier", lambda at: Wrapped(open_tier(at), **calls))
                store = Store.open(StoreOptions(locations=tuple(map(str, places))))
            store.close = cache(store.close)  # A test may close it early.
            stack.callback(store.close)
            for scope in (ANN, BOB) if notes else ():
                keep(store, scope)
            return store

        yield start


def keep(store, scope, name=b"name"):
    store.metadata.put(scope, name, b"value", DAY)
    for write in store.flush():
        write.result()


def has(store, scope):
    return store.metadata.get(scope, b"name", DAY, priority="vital") is not None


def stored(place, tenant="ann"):
    return list(open_tier(str(place)).list(f"records/{tenant_id(tenant).hex()}/"))


def purge_ann(*places):
    return purge.purge([open_tier(str(place)) for place in places], tenant_id("ann"))


class Outage:
    def __init__(self):
        self.on = False

    def __call__(self, real, *arguments):
        if self.on:
            raise OSError(errno.EHOSTUNREACH, "no route")
        return real(*arguments)

    @property
    def calls(self):
        return dict.fromkeys(("get", "put", "list", "delete"), self)


@pytest.mark.parametrize("kind", ["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def test_every_server_confirms_and_keeps_only_other_tenants(start, kind, tmp_path, request):
    place = tmp_path if kind == "folder" else request.getfixturevalue("bucket")
    servers = [start(place), start(place)]
    [result] = purge_ann(place)
    assert (result.records, result.confirmed, result.unconfirmed) == (1, 2, [])
    assert [(has(each, ANN), has(each, BOB)) for each in servers] == [(False, True)] * 2
    assert (len(stored(place)), len(stored(place, "bob"))) == (0, 1)
    eventually(lambda: not registry.open_calls(open_tier(str(place))))
    keep(servers[0], ANN)
    assert has(servers[1], ANN)
    assert has(start(place, notes=False), ANN)


def test_a_record_from_before_a_purge_is_never_found_again(start, tmp_path):
    start(tmp_path).close()
    [path] = (tmp_path / each.name for each in stored(tmp_path))
    content = path.read_bytes()
    purge_ann(tmp_path)
    path.write_bytes(content)
    assert not has(start(tmp_path, notes=False), ANN)


def test_servers_purge_their_own_nearer_tiers_now_or_at_their_next_start(start, tmp_path):
    far, running, stopped = (tmp_path / name for name in ("far", "running", "stopped"))
    server = start(running, far)
    start(stopped, far).close()
    assert purge_ann(far)[0].confirmed == 1
    assert (stored(running), has(server, ANN), has(server, BOB)) == ([], False, True)
    assert not has(start(stopped, far, notes=False), ANN)
    eventually(lambda: not stored(stopped))
    assert stored(stopped, "bob")


def test_a_purge_of_a_near_tier_alone_fails_and_names_the_far_one(start, tmp_path, capsys):
    start(near := tmp_path / "near", far := tmp_path / "far")
    with pytest.raises(SystemExit):
        main(["cache", "purge", "--tenant", "ann", "--store", str(near)])
    assert f"also stores in {far}:" in capsys.readouterr().err
    main(["cache", "purge", "--tenant", "ann", "--store", str(near), "--store", str(far)])
    assert stored(near) == stored(far) == []


def test_a_tenant_that_is_only_in_memory_can_be_purged(start, tmp_path):
    server = start(tmp_path, notes=False)
    server.metadata.put(ANN, b"name", b"value", 0)
    eventually(lambda: purge.knows(open_tier(str(tmp_path)), tenant_id("ann")))
    main(["cache", "purge", "--tenant", "ann", "--store", str(tmp_path)])
    assert not has(server, ANN)


def test_a_write_that_was_under_way_does_not_outlast_the_purge(start, tmp_path):
    began, released = threading.Event(), threading.Event()

    def put(real, name, parts):
        if name.startswith("records/"):
            began.set()
            assert released.wait(60)
        return real(name, parts)

    server = start(tmp_path, notes=False, put=put)
    permit = server.erasures.permit("ann")
    for name in (b"begun", b"queued"):
        server.metadata.put(ANN, name, b"value", DAY)
    assert began.wait(60)
    with ThreadPoolExecutor() as threads:
        purging = threads.submit(purge_ann, tmp_path)
        eventually(lambda: not permit.valid)
        released.set()
        [result] = purging.result()
    assert (result.confirmed, result.records, stored(tmp_path)) == (1, 0, [])


@pytest.mark.slow
def test_a_server_that_was_cut_off_is_named_and_serves_nothing_erased(start, impatient, tmp_path):
    outage = Outage()
    server = start(tmp_path, **outage.calls)
    outage.on = True
    impatient()
    for _ in range(2):
        [name] = purge_ann(tmp_path)[0].unconfirmed
        assert name.startswith(f"process {os.getpid()} on ")
    with pytest.raises(OverloadedError, match="the store does not answer"):
        has(server, ANN)
    server.metadata.put(ANN, b"late", b"value", DAY)
    outage.on = False
    eventually(lambda: server.erasures.sources[0].is_current)
    server.erasures.admit("ann")
    assert (has(server, ANN), has(server, BOB)) == (False, True)
    server.close()
    assert not stored(tmp_path)


def test_a_silent_server_of_another_machine_fails_only_one_purge(start, impatient, tmp_path):
    start(tmp_path).close()
    registry.Server("0" * 16, 77, 0, "0" * 8).register(open_tier(str(tmp_path)), None)
    impatient()
    assert [len(purge_ann(tmp_path)[0].unconfirmed) for _ in range(2)] == [1, 0]


def test_a_server_that_crashed_on_this_machine_fails_none(start, tmp_path):
    crash = (
        "import os, sys; from rorqual.store.store import Store, StoreOptions;"
        "Store.open(StoreOptions(locations=(sys.argv[1],))); os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", crash, tmp_path], check=False)
    [crashed] = registry.registered(tier := open_tier(str(tmp_path)))
    [result] = purge_ann(tmp_path)
    assert (result.confirmed, result.unconfirmed) == (0, [])
    start(tmp_path)
    assert crashed not in registry.registered(tier)


def test_a_server_that_cannot_erase_everything_does_not_confirm(start, impatient, tmp_path):
    def fail(selection):
        raise OSError("the index does not answer")

    server = start(tmp_path)
    server.erasures.subscribe(fail)
    impatient()
    assert purge_ann(tmp_path)[0].unconfirmed
    eventually(lambda: server.stats()[0].faults.get("purge"))
    assert not has(server, ANN)


def test_what_one_server_hands_to_another_during_a_purge_is_erased_too(start, tmp_path):
    gateway, worker = start(tmp_path), start(tmp_path)
    permits = [worker.erasures.permit("ann")]

    def hand_over(selection):
        if permits:
            eventually(lambda: not permits[0].valid)
            permits.clear()
            worker.erasures.admit("ann")
            keep(worker, ANN)

    gateway.erasures.subscribe(hand_over)
    purge_ann(tmp_path)
    assert not has(worker, ANN)


def test_a_server_whose_store_was_deleted_registers_again(start, tmp_path):
    server = start(tmp_path)
    [registration] = (tmp_path / "servers").iterdir()
    registration.unlink()
    eventually(registration.exists)
    assert (purge_ann(tmp_path)[0].confirmed, has(server, ANN)) == (1, False)


def test_a_server_with_a_read_only_store_follows_the_log(start, tmp_path):
    def refuse(real, *arguments):
        raise OSError(errno.EROFS, "read-only")

    server = start(tmp_path, put=refuse)
    purge_ann(tmp_path)
    eventually(lambda: not has(server, ANN))


def test_half_written_records_go_too(start, tmp_path):
    start(tmp_path).close()
    for tenant in ("ann", "bob"):
        [record] = stored(tmp_path, tenant)
        (tmp_path / "partial" / tenant).write_bytes((tmp_path / record.name).read_bytes()[:-1])
    purge_ann(tmp_path)
    assert [path.name for path in (tmp_path / "partial").iterdir()] == ["bob"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_root_writes_belongs_to_the_owner_of_the_store(tmp_path):
    os.chown(tmp_path, 12345, -1)
    purge_ann(tmp_path)
    assert log.read_orders(open_tier(str(tmp_path)))
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {12345}


def test_a_request_makes_no_call_to_look_for_purges(start, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 600)
    monkeypatch.setattr(purge, "LEASE_SECONDS", 600)
    threads = set()

    def note_thread(real, *arguments):
        threads.add(threading.current_thread())
        return real(*arguments)

    server = start(tmp_path, get=note_thread, list=note_thread)
    threads.clear()
    server.erasures.admit("ann")
    assert has(server, ANN)
    assert threading.current_thread() not in threads
