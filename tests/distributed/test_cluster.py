"""What is asked of Ray, with a stand-in for it whose nodes are dictionaries."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.distributed.launch import actors, ranks
from rorqual.distributed.launch.actors import Actors
from rorqual.distributed.launch.orders import Name, Orders
from rorqual.distributed.launch.ranks import PlacedGroup
from rorqual.distributed.secret import Secret, users_secret
from tests.distributed.fleets import SPEC

GPU = {"backend": "torch"}


def cluster(monkeypatch, *nodes, dead=(), local=False):
    """Gives a function that starts workers, and gives the options of those that Ray was given."""
    ray, worker = Mock(), Mock()
    ray.nodes.return_value = [{"Resources": n, "Alive": n in nodes} for n in (*nodes, *dead)]
    ray.cluster_resources.return_value = {"GPU": sum(each.get("GPU", 0) for each in nodes)}
    ray.util.list_named_actors.return_value = []
    ray.wait.return_value = [], []
    monkeypatch.setattr(actors, "ray", ray)
    monkeypatch.setattr(actors, "_Worker", worker)
    carrier = Actors(local)

    def start(*roles, **options):
        worker.reset_mock()
        plans = (replace(SPEC, role=role, engine=EngineOptions(**options)) for role in roles)
        named = {str(Name(plan.role, 1, n, "test")): plan.encode() for n, plan in enumerate(plans)}
        carrier.carry_out(Orders(start=named))
        return [each.kwargs for each in worker.options.call_args_list]

    return start


def shares(started):
    return [(each["num_cpus"], each["num_gpus"], each["resources"]) for each in started]


def test_a_local_ray_refuses_first_workers_that_its_gpus_cannot_hold(monkeypatch):
    start = cluster(monkeypatch, {"CPU": 8, "GPU": 3}, local=True)
    with pytest.raises(StartupError, match="the workers need 4 GPUs, but there are 3"):
        start("prefill", "decode", expert_parallel=2, **GPU)
    assert shares(start("prefill", "decode", "decode", **GPU)) == [(0, 1, {})] * 3
    assert len(start(*["all"] * 4, **GPU)) == 4  # Those of an upgrade wait for room.


@pytest.mark.parametrize(
    ("gpus", "local", "options"),
    [
        (1, False, GPU),  # A node may join.
        (0, True, GPU),  # Ray does not know every kind of device.
        (1, True, {}),
        (1, True, GPU | {"device": "cpu"}),
        (1, True, GPU | {"device": "interpreter"}),
    ],
)
def test_gpus_are_counted_only_where_they_limit(monkeypatch, gpus, local, options):
    start = cluster(monkeypatch, {"CPU": 8} | ({"GPU": gpus} if gpus else {}), local=local)
    started = start("all", "all", **options)
    assert [each["num_gpus"] for each in started] == [int(not local)] * 2


def test_a_worker_is_sized_by_the_nodes_of_its_role(monkeypatch):
    start = cluster(
        monkeypatch,
        {"memory": 1},  # A head that runs no workers.
        {"CPU": 64, "GPU": 8, "rorqual-prefill": 8},
        {"CPU": 48, "rorqual-decode": 1},
        {"CPU": 32, "rorqual-decode": 1},
        dead=[{"CPU": 2, "rorqual-decode": 1}],
    )
    prefill, decode = {"rorqual-prefill": 1}, {"rorqual-decode": 1}
    assert shares(start("prefill", "decode")) == [(64, 0, prefill), (32, 0, decode)]
    assert shares(start("prefill", "decode", **GPU)) == [(1, 1, prefill), (32, 0, decode)]
    assert shares(start("decode", threads=4)) == [(4, 0, decode)]
    assert shares(start("encode")) == [(32, 0, {"rorqual-encode": 1})]  # It waits for its node.


def test_no_worker_is_sized_before_a_node_has_come(monkeypatch):
    assert cluster(monkeypatch, {"memory": 1})("all") == []


async def test_only_a_restart_of_a_group_has_a_deadline(tiny_moe, monkeypatch):
    async def open_slowly():
        await asyncio.sleep(0.2)
        return ["tcp://127.0.0.1:1"] * 2  # Nothing is asked of them.

    def new_actor(bundle):
        answers = SimpleNamespace(remote=AsyncMock())
        made.append(actor := Mock(host=answers, close=answers))
        return actor

    monkeypatch.setattr(ranks, "ray", ray := Mock())
    monkeypatch.setattr(ranks, "RESTART_SECONDS", 0)
    spec = replace(
        SPEC,
        model=str(tiny_moe),
        engine=EngineOptions(expert_parallel=2),
        secret_file=str(users_secret()),
        secret_check=Secret(users_secret()).check,
    )
    needs, made = {"num_cpus": 1, "num_gpus": 0, "resources": {}}, []
    group = PlacedGroup(spec, needs, "127.0.0.1")
    group._open, group._new_actor = open_slowly, new_actor
    async with group.start() as relay:
        relay.broken.set()
    with pytest.raises(StartupError, match="its ranks did not start in 0 s"):
        async with group.start():
            pass
    assert [each.args[0] for each in ray.kill.call_args_list] == made
    assert len(made) == 4
