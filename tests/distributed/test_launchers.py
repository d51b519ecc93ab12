"""What each worker is given: on this machine, and by a stand-in for Ray whose nodes are dicts."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import chain, repeat
from unittest.mock import AsyncMock, Mock

import pytest

from rorqual.cli.options import FleetOptions
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.distributed.fleet import deployments_of, portions_of
from rorqual.distributed.group.supervisor import RankSupervisor
from rorqual.distributed.launch import local, ray_driver, reconciler
from rorqual.distributed.launch.local import LocalLauncher
from rorqual.distributed.launch.ray_driver import RayDriver
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.spec import Orders, WorkerName, WorkerStatus
from rorqual.util import host
from tests.distributed.fleets import SPEC, until

GPU = {"backend": "torch"}


def orders(*roles, generation=1, **options):
    specs = (replace(SPEC, role=role, engine=EngineOptions(**options)) for role in roles)
    return Orders(
        start={str(WorkerName(s.role, generation, n, "test")): s for n, s in enumerate(specs)}
    )


@pytest.fixture
def processes(monkeypatch):
    """The local workers that have been started. None is a real process."""

    def start(spec, gpus):
        state = {"has_ended": False, "status": WorkerStatus(len(started) + 1)}
        started.append(Mock(gpus=gpus, ended=AsyncMock(), **state))
        return started[-1]

    started = []
    monkeypatch.setattr(local, "LocalWorker", start)
    return started


async def test_a_local_fleet_refuses_first_workers_that_its_gpus_cannot_hold(processes):
    launcher = LocalLauncher(["4", "5", "6"])
    with pytest.raises(StartupError, match="the workers need 4 GPUs, but there are 3"):
        await launcher.apply(orders("prefill", "decode", expert_parallel=2, **GPU))
    [first, *_] = await launcher.apply(orders("prefill", "decode", "decode", **GPU))
    assert [each.gpus for each in processes] == [["4"], ["5"], ["6"]]

    later = orders(*["all"] * 4, generation=2, **GPU)  # These wait for room.
    statuses = await launcher.apply(later)
    assert [statuses[name] for name in later.start] == [WorkerStatus()] * 4
    await launcher.apply(Orders(stop=[first]))
    assert [each.gpus for each in processes[3:]] == [["4"]]


@pytest.mark.parametrize(
    ("gpus", "options"),
    [
        ([], GPU),  # Not every kind of device can be counted.
        (["0"], {}),
        (["0"], GPU | {"device": "cpu"}),
        (["0"], GPU | {"device": "interpreter"}),
    ],
)
async def test_gpus_are_counted_only_where_they_limit(processes, gpus, options):
    await LocalLauncher(gpus).apply(orders("all", "all", **options))
    assert [each.gpus for each in processes] == [[], []]


async def test_a_local_worker_that_ends_is_unlisted_unless_it_has_a_fault_to_tell(processes):
    launcher = LocalLauncher()
    _, faulty = await launcher.apply(orders("all", "all"))
    processes[0].has_ended = processes[1].has_ended = True
    processes[1].status = WorkerStatus(2, fault="bad")
    assert await launcher.apply(Orders()) == {faulty: processes[1].status}
    assert await launcher.apply(Orders(restart=[faulty])) == {faulty: WorkerStatus(3)}


def test_threads_and_memory_are_a_worker_s_and_its_ranks_share_them(monkeypatch):
    def each_rank_s(**options):
        spec = replace(SPEC, engine=EngineOptions(**options))
        specs = [each.spec for each in deployments_of(layout, spec).values()]
        shares = [each.share(each.engine.expert_parallel) for each in specs]
        return [(each.threads, each.memory) for each in shares]

    monkeypatch.setattr(host, "usable_cores", lambda: 10)
    monkeypatch.setattr(host, "available_memory", lambda: 1500)
    layout = FleetOptions(prefill=1, decode=1, decode_expert_parallel=4).layout()
    assert each_rank_s(threads=8, memory=400) == [(8, 400), (2, 100)]
    assert each_rank_s() == [(2, 100), (2, 100)]


def test_several_models_divide_one_machine(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 12)
    monkeypatch.setattr(host, "available_memory", lambda: 1800)
    one, scaling = FleetOptions(all=1).layout(), FleetOptions(all=1, max_all=4).layout()
    cpu, gpu = EngineOptions(), EngineOptions(backend="torch")
    portions = portions_of([(scaling, gpu), (one, cpu), (one, gpu)])
    assert ["abcdef"[each.gpus] for each in portions] == ["abcd", "", "e"]
    engine = deployments_of(one, replace(SPEC, engine=cpu), portions[1])["all"].spec.engine
    assert (engine.threads, engine.memory) == (2, 100)


def cluster(monkeypatch, *nodes, dead=()):
    """Gives a function that starts workers, and gives what each process asked Ray for."""
    ray, worker = Mock(), Mock()
    ray.nodes.return_value = [{"Resources": n, "Alive": n in nodes} for n in (*nodes, *dead)]
    ray.util.list_named_actors.return_value = []
    ray.wait.return_value = [], []
    monkeypatch.setattr(ray_driver, "ray", ray)
    monkeypatch.setattr(ray_driver, "_Worker", worker)

    def start(*roles, **options):
        worker.reset_mock()
        RayDriver().apply(orders(*roles, **options))
        asked = [each.kwargs for each in worker.options.call_args_list]
        if options.get("expert_parallel"):  # The worker asks for its ranks itself.
            asked = [each.args[1] for each in worker.options().remote.call_args_list]
        return [(each["num_cpus"], each["num_gpus"], each["resources"]) for each in asked]

    return start


def test_workers_may_ask_a_cluster_for_more_gpus_than_it_has_yet(monkeypatch):
    assert cluster(monkeypatch, {"CPU": 8, "GPU": 1})("all", "all", **GPU) == [(1, 1, {})] * 2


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
    assert start("prefill", "decode") == [(64, 0, prefill), (32, 0, decode)]
    assert start("prefill", "decode", **GPU) == [(1, 1, prefill), (32, 0, decode)]
    assert start("decode", threads=4) == [(4, 0, decode)]
    assert start("decode", threads=4, expert_parallel=2) == [(2, 0, decode)]
    assert start("encode") == [(32, 0, {"rorqual-encode": 1})]  # It waits for its node.


def test_no_worker_is_sized_before_a_node_has_come(monkeypatch):
    assert cluster(monkeypatch, {"memory": 1})("all") == []


async def test_only_a_restart_of_a_group_has_a_deadline():
    async def open_slowly():
        await asyncio.sleep(0.01)
        return WorkerStatus(1, "nowhere")  # Nothing is asked of them.

    @asynccontextmanager
    async def start(spec, slots):
        ranks = {
            slot: Mock(opened=open_slowly, stopped=AsyncMock(), ended=AsyncMock(return_value=None))
            for slot in slots
        }
        made.extend(ranks.values())
        yield ranks

    spec, made = replace(SPEC, engine=EngineOptions(expert_parallel=2)), []
    supervisor = RankSupervisor(spec, Mock(start=start), RestartPolicy(reload_seconds=0))
    async with supervisor.start():
        pass
    with pytest.raises(StartupError, match="its ranks did not start in 0 s"):
        async with supervisor.start():
            pass
    assert [each.dismiss.call_count for each in made] == [1] * 4


@pytest.mark.parametrize("error", [KeyError("a bug"), OSError("cannot fork")])
async def test_workers_are_still_managed_after_a_round_has_failed(error, monkeypatch, caplog):
    monkeypatch.setattr(reconciler, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(reconciler, "_AWAY_SECONDS", 0)
    launcher = Mock(apply=AsyncMock(side_effect=chain([{}, error], repeat({}))))
    rounds = reconciler.Reconciler(Mock(), Mock(plan=lambda _: Orders()), launcher)
    await rounds.start()
    await until(lambda: launcher.apply.await_count > 3)
    await rounds.stop(dismiss=False)
    assert f"{error}; serving on" in caplog.text
    assert ("Traceback" in caplog.text) == isinstance(error, KeyError)


@pytest.mark.parametrize("error", [KeyError("a bug"), OSError("cannot fork")])
async def test_workers_are_dismissed_even_if_the_last_round_failed(error, monkeypatch, caplog):
    monkeypatch.setattr(reconciler, "_ROUND_SECONDS", 0)
    launcher = Mock(apply=AsyncMock(side_effect=chain([{}, error], repeat({}))))
    manager = Mock(plan=lambda _: Orders(), is_leaving=False)
    rounds = reconciler.Reconciler(Mock(), manager, launcher)
    await rounds.start()
    await until(lambda: "serving on" in caplog.text)
    await rounds.stop(dismiss=True)
    manager.dismiss.assert_called_once()
