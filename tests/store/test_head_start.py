"""A turn is computed layer by layer while its hit loads, and nothing that befalls that is seen."""

import errno
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rorqual.engine import loop
from rorqual.engine.connector import head_start, loader
from rorqual.engine.cost import CostModel
from rorqual.engine.scheduler import Scheduler
from rorqual.engine.sequence import ImageEmbedding
from rorqual.store import store
from tests.checkpoints import DENSE, write_tiny
from tests.driving import Driver, alone, open_backend, random_tokens, request_for
from tests.models.test_mtp import open_with_head, write_with_head
from tests.store.serving import PROMPT, STORED, Host, Wrapped
from tests.waiting import eventually

TURN = PROMPT + random_tokens(50, seed=1)
AHEAD = len(TURN) - 1 - STORED


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    model = write_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=4)
    with open_backend(model, threads=1) as one, open_backend(model, threads=1) as other:
        yield one, other


@pytest.fixture(autouse=True)
def by_layer(monkeypatch):
    monkeypatch.setattr(store, "STRIPE_BYTES", 1)
    monkeypatch.setattr(head_start, "FASTEST_LOAD", 1)
    monkeypatch.setattr(loader, "LEAST_PATIENCE", 600)
    monkeypatch.setattr(loader, "NEGLIGIBLE", 600)


@contextmanager
def half_way(host, pictures=(), **options):
    """Give a run that has swept the first half of the layers, the reply, and the way to go on."""
    alone(host.backend, request_for(random_tokens(500, seed=2), 1))  # No page is right by chance.
    release, swept, sweep = threading.Event(), [], host.backend.sweep
    sizes = {path.name: path.stat().st_size for path in host.records()}

    def get(real, name, limit=None, start=0):
        if start and start > sizes[Path(name).name] / 2:
            assert release.wait(60)
        return real(name, limit, start)

    with (
        pytest.MonkeyPatch.context() as patch,
        host.start(wrap=lambda tier: Wrapped(tier, get=get), **options) as run,
    ):
        patch.setattr(host.backend, "sweep", lambda *layers: swept.append(sweep(*layers)))
        reply = run.driver.add(request_for(TURN), pictures)
        while len(swept) < host.backend.limits.swept_layers // 2:
            assert reply.cached is None
            run.driver.step()
            run.driver.woken.wait(0.001)
        try:
            yield run, reply, release.set
        finally:
            release.set()
        assert run.driver.pool.held == 0


def finish(host, run, reply):
    run.driver.run()
    assert reply.tokens == alone(host.reference, reply.sequence.request).tokens


@pytest.mark.parametrize("encrypted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_turn_is_computed_before_its_hit_has_arrived(host, tmp_path, encrypted):
    (key := tmp_path / "key").write_text("a secret of at least thirty-two bytes")
    options = {"key_file": key} if encrypted else {}
    host.hit(start=options)
    with half_way(host, **options) as (run, reply, release):
        release()
        finish(host, run, reply)
        assert reply.cached == run.tier().hit_tokens == STORED
        assert (run.tier("memory").hit_tokens, run.tier().faults) == (0, {})
        assert run.driver.computed == 8  # The prompt's last token, and the reply.
        assert run.driver.loop.stats().computed_tokens == AHEAD + 8
    assert host.hit(TURN, start=options) == 448


@pytest.mark.parametrize("record", [0, 2])
@pytest.mark.parametrize("fault", ["damaged", "cut short", "vanished"])
def test_a_fault_in_the_last_layer_changes_no_bit(host, fault, record):
    host.hit()
    path = host.records()[record]
    with half_way(host) as (run, reply, release):
        data = path.read_bytes()
        path.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if fault == "damaged" else b""))
        if fault == "vanished":
            path.unlink()
        release()
        finish(host, run, reply)
        assert reply.cached == 128 * record
        assert run.tier().faults == {"vanished" if fault == "vanished" else "damaged": 1}
        assert run.driver.loop.loader.computed_tokens == 0


def test_a_layer_that_cannot_be_read_alone_is_read_with_its_record(host):
    host.hit()

    def get(real, name, limit=None, start=0):
        if start:
            raise OSError(errno.EIO, "Input/output error")
        return real(name, limit)

    with host.start(wrap=lambda tier: Wrapped(tier, get=get)) as run:
        assert run.ask(TURN).cached == STORED


def test_a_hit_that_loads_in_less_than_a_step_gets_no_head_start(host):
    host.hit()
    with host.start() as run:
        run.driver.loop.cost.fixed = 1e9
        assert run.ask(TURN, 1).cached == STORED
        assert run.driver.computed == len(TURN) - STORED


def test_another_request_is_served_while_the_store_is_stuck(host):
    host.hit()
    with half_way(host) as (run, reply, release):
        other = run.driver.add(request_for([1], 20))
        while other.reason is None:
            run.driver.step()
        assert reply.cached is None
        release()
        finish(host, run, reply)
        assert other.tokens == alone(host.reference, other.sequence.request).tokens
        assert (reply.cached, run.driver.loop.loader.computed_tokens) == (STORED, 0)


@pytest.mark.parametrize("end", ["cancelled", "erased", "given up"])
def test_a_head_start_that_ends_early_leaves_nothing(host, end):
    host.hit()
    with half_way(host) as (run, reply, release):
        if end == "given up":
            run.driver.loop.loader._loads[0]._deadline = 0
            run.driver.step()
        else:
            run.driver.scheduler.cancel(reply.sequence)
        if end == "erased":
            run.driver.loop.erase(lambda _: True)
        release()
        run.driver.run()
        assert run.driver.loop.loader.computed_tokens == 0
        run.ask(TURN)


def test_an_image_in_the_turn_is_shown(host):
    host.hit()
    rows = np.random.default_rng(0).standard_normal((20, DENSE["hidden_size"]), np.float32)
    pictures = [ImageEmbedding(b"\1" * 32, range(410, 430), rows)]
    cold = (driver := Driver(host.reference)).add(request_for(TURN), pictures)
    driver.run()
    with half_way(host, pictures=pictures) as (run, reply, release):
        release()
        run.driver.run()
        assert (reply.tokens, run.driver.loop.loader.computed_tokens) == (cold.tokens, AHEAD)


@pytest.mark.slow
def test_a_drafters_context_is_computed_too(host, tmp_path):
    with open_with_head(write_with_head(tmp_path / "model", "deepseek_v3")[0]) as backend:
        host = Host(backend, backend, host.location)

        def context(driver):
            hit = driver.pool.match(request_for(TURN).scope, TURN, len(TURN))
            return [bytes(each) for each in backend.export_pages(hit.shared, "draft")]

        (cold := Driver(backend)).run(request_for(TURN))
        expected = context(cold)
        host.hit()
        with half_way(host) as (run, _, release):
            release()
            run.driver.run()
            assert run.driver.loop.loader.computed_tokens == AHEAD
            assert context(run.driver) == expected


def test_a_hit_that_has_arrived_is_still_swept_one_stripe_at_a_time(host):
    host.hit()
    with half_way(host) as (run, reply, release):
        release()
        [load] = run.driver.loop.loader._loads
        eventually(lambda: all(each.done for each in load._stripes["kv"]))
        run.driver.step()
        assert (load._swept, load.computed) == (3, 0)
        finish(host, run, reply)
        assert load.computed == AHEAD


def test_a_head_start_outlasts_one_step_if_the_load_does(host, monkeypatch):
    host.hit()
    monkeypatch.setattr(Scheduler, "lone_seconds", AHEAD / 4)
    monkeypatch.setattr(CostModel, "chunk", lambda _, tokens, *rest: tokens)
    with half_way(host) as (run, reply, release):
        release()
        finish(host, run, reply)
        assert run.driver.loop.loader.computed_tokens == AHEAD


def test_a_start_prepares_all_that_it_has_time_for(host, monkeypatch):
    monkeypatch.setattr(loop, "_PREPARING_AT_START", 600)
    monkeypatch.setattr(loop, "_PREPARED_AT_START", 8 * host.backend.block_bytes["kv"])
    monkeypatch.setattr("rorqual.backends.cpu.cache._SHARE_BYTES", 1)
    cache, prepared = host.backend._opened.cache, []
    pages = SimpleNamespace(bytes=cache.pages.bytes, prepare=lambda *each: prepared.append(each))
    monkeypatch.setattr(cache, "pages", pages)
    monkeypatch.setattr(host.backend, "_threads", 2)
    Driver(host.backend, largest_hit=13)
    assert sorted(prepared) == [(0, 4), (4, 8), (8, 10), (10, 13)]


def test_an_idle_engine_prepares_only_pages_that_were_never_used(host, monkeypatch):
    monkeypatch.setattr(loop, "_PREPARING_AT_START", 0)
    monkeypatch.setattr(loop, "_PREPARED_AT_START", 2 * host.backend.block_bytes["kv"])
    monkeypatch.setattr(loop, "_PREPARED_AT_ONCE", 3 * host.backend.block_bytes["kv"])
    prepared, prepare = [], host.backend.prepare_pages
    monkeypatch.setattr(host.backend, "prepare_pages", lambda *p: prepared.append(p) or prepare(*p))
    driver = Driver(host.backend, largest_hit=20)
    [first] = driver.run(request_for(PROMPT))
    assert prepared == [(0, 2), (13, 16), (16, 19), (19, 20)]
    [again] = driver.run(request_for(PROMPT))
    assert (again.cached, again.tokens) == (len(PROMPT) - 1, first.tokens)
