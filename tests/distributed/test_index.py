"""The index, on a real Valkey."""

from contextlib import asynccontextmanager

import pytest

from rorqual.core.errors import StartupError
from rorqual.core.request import Scope
from rorqual.distributed.index.index import Index
from rorqual.distributed.index.prefix import Prefixes
from rorqual.store.erasure import Selection
from rorqual.store.keys import tenant_id
from tests.distributed.fleets import CONTEXT, Fleet, Reply, until
from tests.distributed.processes import valkey
from tests.driving import random_tokens, request_for
from tests.engine.fake_backend import expected_ids
from tests.seaweedfs import free_ports

pytestmark = pytest.mark.slow

PROMPT = random_tokens(1000)


@asynccontextmanager
async def indexes(url, names=("fleet", "fleet")):
    opened = [Index(url, name, timeout=5, period=0.05) for name in names]
    try:
        for index in opened:
            await index.shared.start()
        yield opened
    finally:
        for index in opened:
            await index.shared.close()


def prefixes(tokens=PROMPT, numerics_id="id", secret=b"s" * 32, **fields):
    return Prefixes(request_for(tokens, **fields), numerics_id, secret)


async def held(index, *details, **more):
    found = await index.find(prefixes(*details, **more).sought())
    return {worker: each.tokens for worker, each in found.items()}


async def answers(question, expected):
    return await question == expected


async def test_a_prefix_is_found_by_other_gateways_of_its_fleet_scope_and_numerics(tmp_path):
    with valkey(tmp_path) as url:
        async with indexes(url, ("a", "a", "b")) as (one, other, foreign):
            one.note(prefixes().noted(0, 700), "long")
            one.note(prefixes().noted(0, 100), "short")
            await one.settle()
            assert await held(other) == {"long": 672, "short": 96}
            assert await held(other, PROMPT[:600] + [0] * 50) == {"long": 512, "short": 96}
            assert await held(foreign) == {}
            assert await held(other, scope=Scope("other")) == {}
            assert await held(other, numerics_id="other") == {}
            assert await held(other, secret=b"t" * 32) == {}


async def test_a_fleet_serves_while_its_index_is_away_and_then_rebuilds_it(tmp_path):
    [port], request = free_ports(1), request_for(PROMPT, 5)
    async with Fleet("prefill", "decode") as fleet:
        with valkey(tmp_path, port) as url:
            opened = indexes(url)
            one, other = await opened.__aenter__()
        gateway = await fleet.add_gateway(one)
        for cached in (0, 999):
            reply = await Reply(gateway, request)
            assert (reply.ids, reply.cached) == (expected_ids(request, CONTEXT), cached)
        keys = ("fake", fleet.secret.key("index"))
        assert await held(other, PROMPT, *keys) == {}
        with valkey(tmp_path, port):
            everywhere = {post.worker.rpc_server.address: 992 for post in fleet.posts}
            await until(lambda: answers(held(other, PROMPT, *keys), everywhere))
            await opened.__aexit__(None, None, None)


async def test_counts_add_up_over_gateways_and_survive_a_restart(tmp_path):
    [port] = free_ports(1)
    async with indexes(f"valkey://:test@127.0.0.1:{port}") as (one, other):
        assert await one.shared.count("key", 2, limit=3)
        assert await other.shared.count("key", 2, limit=3)  # Each knows only its own.
        await other.shared.count("key", 0)
        for _ in range(2):
            with valkey(tmp_path, port):
                await until(lambda: answers(other.shared.count("key", 2, limit=3), False))
                assert await other.shared.count("key", 1, limit=3)
                assert await other.shared.count("another", 3, limit=3)


async def test_a_wrong_password_is_refused_and_never_shown(tmp_path):
    with valkey(tmp_path) as url, pytest.raises(StartupError, match="password") as raised:
        async with indexes(url.replace(":test@", ":hunter2@")):
            pass
    assert "hunter2" not in str(raised.value)


async def test_an_erased_tenant_leaves_both_indexes_whoever_noted_it(tmp_path):
    ann, bob = ({"scope": Scope(name)} for name in ("ann", "bob"))
    selection = Selection(frozenset([tenant_id("ann")]))
    with valkey(tmp_path) as url:
        async with indexes(url) as (one, other):
            for index, worker in ((one, "here"), (other, "there")):
                for scope in (ann, bob):
                    index.note(prefixes(**scope).noted(0, 700), worker)
            await other.settle()
            await one.erase(selection)
            assert await held(one, **ann) == {}
            assert await held(one, **bob) == {"here": 672, "there": 672}
    async with indexes(url) as (one, _):
        with pytest.raises(OSError, match="does not answer"):
            await one.erase(selection)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--cluster-enabled", "yes"], "cluster mode"),
        (["--rename-command", "EVAL", ""], "unknown command"),
        (["--min-replicas-to-write", "1"], "replicas"),
    ],
)
async def test_a_server_that_would_refuse_the_work_stops_the_start(tmp_path, options, complaint):
    port, bus = free_ports(2)
    with (
        valkey(tmp_path, port, options=[*options, "--cluster-port", bus]) as url,
        pytest.raises(StartupError, match=f"cannot be used: .*{complaint}"),
    ):
        async with indexes(url):
            pass
