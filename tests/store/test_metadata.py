import threading
import time
from contextlib import closing

import pytest

from rorqual.core.errors import OverloadedError
from rorqual.core.metadata import MemoryMetadata
from rorqual.core.options import StoreOptions
from rorqual.core.request import Scope
from rorqual.store import metadata
from rorqual.store.catalog import Catalog, upkeep
from rorqual.store.faults import Faults
from rorqual.store.keys import tenant_id
from rorqual.store.purging.purge import purge
from rorqual.store.store import Store
from rorqual.store.tiers import open_tier
from tests.store.serving import Wrapped

ANN, DAY = Scope("ann"), 24 * 3600


def started(*places, **options):
    return closing(Store.open(StoreOptions(locations=tuple(map(str, places)), **options)))


def put(place, scope=ANN, name=b"name", value=b"a secret value", retention=DAY, **options):
    with started(place, **options) as store:
        store.metadata.put(scope, name, value, retention)


def get(*places, scope=ANN, name=b"name", retention=DAY, **options):
    with started(*places, **options) as store:
        return store.metadata.get(scope, name, retention)


def files(folder):
    return list(folder.glob("records/*/*/*"))


def collect_after(folder, seconds):
    tier, later = open_tier(str(folder)), time.time() + seconds
    limits = {"size": None, "daily_writes": None}
    catalog = Catalog(tier, Faults(""), **limits, clock=lambda: later, background=False)
    with closing(catalog):
        assert catalog.prune()


def test_memory_keeps_the_first_value_and_drops_the_least_recently_used():
    memory = MemoryMetadata(size=25_000)
    for name in (b"a", b"b"):
        memory.put(ANN, name, name * 10_000, DAY)
    memory.put(ANN, b"a", b"changed", DAY)
    memory.put(ANN, b"huge", bytes(25_000), DAY)
    memory.put(ANN, b"c", b"c" * 10_000, DAY)
    found = [memory.get(ANN, name, DAY) for name in (b"a", b"b", b"c", b"huge")]
    assert found == [b"a" * 10_000, None, b"c" * 10_000, None]


def test_memory_forgets_what_has_been_idle():
    now = 0
    memory = MemoryMetadata(clock=lambda: now)
    memory.put(ANN, b"name", b"", 10)
    for now, expected in ((9, b""), (18, b""), (28, None)):
        assert memory.get(ANN, b"name", 10) == expected, now


@pytest.mark.parametrize("retention", [0, DAY])
def test_without_a_store_a_note_lasts_for_the_process(retention):
    with started() as store:
        store.metadata.put(ANN, b"name", b"value", retention)
        assert store.metadata.get(ANN, b"name", retention) == b"value"
        assert store.metadata.get(Scope("bob"), b"name", retention) is None


def test_a_note_outlives_its_process_within_its_scope(tmp_path):
    put(tmp_path)
    assert get(tmp_path) == b"a secret value"
    assert get(tmp_path, name=b"other") is None
    assert get(tmp_path, scope=Scope("bob")) is None
    assert get(tmp_path, scope=Scope("ann", "salt")) is None


@pytest.mark.slow
def test_a_note_in_a_bucket_fills_the_nearer_tier(tmp_path, bucket):
    put(bucket)
    assert get(tmp_path, bucket) == get(tmp_path) == b"a secret value"


def test_a_store_key_hides_the_value_and_the_name(tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    put(tmp_path / "sealed", key_file=key)
    put(tmp_path / "plain")
    [sealed], [plain] = files(tmp_path / "sealed"), files(tmp_path / "plain")
    assert (b"secret" in sealed.read_bytes(), b"secret" in plain.read_bytes()) == (False, True)
    assert sealed.name != plain.name
    assert get(tmp_path / "sealed", key_file=key) == b"a secret value"


def test_a_damaged_note_is_a_miss_and_can_be_put_again(tmp_path):
    put(tmp_path)
    [path] = files(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"secret", b"public"))
    [problem] = upkeep.verify(open_tier(str(tmp_path)), delete=False).problems
    with started(tmp_path) as store:
        assert store.metadata.get(ANN, b"name", DAY) is None
        assert store.stats()[0].faults[problem.kind] == 1
        store.metadata.put(ANN, b"name", b"again", DAY)
    assert get(tmp_path) == b"again"


def test_a_purge_takes_one_tenants_notes(tmp_path):
    put(tmp_path)
    put(tmp_path, Scope("bob"))
    assert purge([open_tier(str(tmp_path))], tenant_id("ann"))[0].records == 1
    assert (get(tmp_path), get(tmp_path, scope=Scope("bob"))) == (None, b"a secret value")


def test_notes_expire_unless_they_are_read(tmp_path):
    for name, retention in ((b"read", 600), (b"idle", 600), (b"unstored", 0)):
        put(tmp_path, name=name, retention=retention)
    assert len(files(tmp_path)) == 2
    assert get(tmp_path, name=b"read", retention=DAY)
    collect_after(tmp_path, 700)
    assert (get(tmp_path, name=b"idle"), len(files(tmp_path))) == (None, 1)
    collect_after(tmp_path, DAY + 100)
    assert not files(tmp_path)


def test_notes_keep_within_the_size_cap(tmp_path):
    with started(tmp_path, sizes=(100_000,)) as store:
        for number in range(30):
            store.metadata.put(ANN, b"%d" % number, bytes(10_000), DAY)
    assert 50_000 < sum(path.stat().st_size for path in files(tmp_path)) <= 105_000
    assert get(tmp_path, name=b"29")


def test_reading_a_note_again_leaves_the_tier_alone(tmp_path):
    put(tmp_path)
    asked = []
    with started(tmp_path) as store:
        [tier_io] = store.tier_ios
        tier_io.tier = Wrapped(
            tier_io.tier, get=lambda real, *args: asked.append(args) or real(*args)
        )
        assert all(store.metadata.get(ANN, b"name", DAY) for _ in range(100))
    assert len(asked) == 2  # To read it, and to renew it.


def test_a_tier_that_hangs_costs_only_a_miss(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "PATIENCE", 0.05)
    put(tmp_path)
    released = threading.Event()
    with started(tmp_path) as store:
        [tier_io] = store.tier_ios
        tier_io.tier = Wrapped(
            tier_io.tier, get=lambda real, *args: released.wait() and real(*args)
        )
        assert [store.metadata.get(ANN, b"name", DAY) for _ in range(3)] == [None] * 3
        assert store.stats()[0].faults["slow"] == 3
        released.set()


def test_a_vital_note_that_a_tier_cannot_give_is_not_called_missing(tmp_path):
    def fail(real, *arguments):
        raise OSError("no route")

    with started(tmp_path) as store:
        assert store.metadata.get(ANN, b"name", DAY, priority="vital") is None
        [tier_io] = store.tier_ios
        tier_io.tier = Wrapped(tier_io.tier, get=fail)
        assert store.metadata.get(ANN, b"name", DAY) is None
        with pytest.raises(OverloadedError, match="does not answer"):
            store.metadata.get(ANN, b"name", DAY, priority="vital")


@pytest.mark.parametrize("priority", ["usual", "vital"])
def test_a_busy_tenant_does_not_push_out_a_vital_note(tmp_path, priority):
    with started(tmp_path, sizes=(100_000,)) as store:
        store.metadata.put(ANN, b"name", b"value", DAY, priority="vital")
        for number in range(30):
            store.metadata.put(Scope("bob"), b"%d" % number, bytes(10_000), DAY, priority)
    assert get(tmp_path) == b"value"


def test_a_note_whose_write_failed_is_written_at_its_next_use(tmp_path):
    def fail(real, *arguments):
        raise OSError("no route")

    with started(tmp_path) as store:
        [tier_io] = store.tier_ios
        tier, tier_io.tier = tier_io.tier, Wrapped(tier_io.tier, put=fail)
        store.metadata.put(ANN, b"name", b"value", DAY)
        store.flush()[0].result()
        tier_io.tier = tier
        assert store.metadata.get(ANN, b"name", DAY)
    assert get(tmp_path) == b"value"


def test_a_corpus_of_results_holds_up_no_other_write_and_is_all_written(tmp_path):
    def slow_put(real, name, parts):
        if name.startswith("records/"):
            gate.wait()
            written.append(b"".join(parts).count(b"a reply"))
        return real(name, parts)

    gate, written = threading.Event(), []
    with started(tmp_path) as store:
        store.erasures.admit(ANN.tenant)
        store.tier_ios[0].tier = Wrapped(store.tier_ios[0].tier, put=slow_put)
        for index in range(20):
            store.metadata.put(ANN, bytes([index]), b"a vector", DAY, "bulk")
        store.metadata.put(ANN, b"name", b"a reply", DAY)
        gate.set()
    assert written == [0, 1] + [0] * 19
