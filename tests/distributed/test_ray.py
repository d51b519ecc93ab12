"""Fleets on a real Ray: placement, restarts, scaling and upgrades."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.checkpoints import write_tiny
from tests.distributed.networks import private_network
from tests.distributed.processes import LOOPBACK_RAY, living, ray_head, rorqual
from tests.distributed.test_command import ASK, SMALL, streaming
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context takes seconds to fill."""
    return write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=16384)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    with (
        private_network() as network,
        ray_head(folder, "--num-cpus", 3, within=network.within) as (address, head),
    ):
        yield network, address, head


@pytest.fixture
def gateway(cluster, tmp_path):
    """Gives a function that starts a gateway of this test's fleet."""
    network, address, _ = cluster

    def start(*options):
        command = ["fleet", *options, "--store", "none", "--ray-address", address]
        command += ["--fleet-name", tmp_path.name]
        running = rorqual(tmp_path / "log", *command, env=LOOPBACK_RAY, network=network)
        stack.callback(stop, fleet := stack.enter_context(running))
        return fleet

    def stop(fleet):
        if fleet.process.poll() is None:  # Its workers must leave the cluster to the next test.
            fleet.interrupt()
            assert fleet.process.wait(120) == 0

    with ExitStack() as stack:
        yield start


def test_a_fleet_outlives_the_head_its_driver_and_a_worker_and_grows(cluster, gateway, model):
    fleet = gateway(model, *SMALL, "--all", 1, "--max-all", 2)
    expected, [before] = fleet.post("/v1/completions", ASK)["choices"], fleet.workers()
    [head] = [each for each in cluster[2].children(recursive=True) if each.name() == "gcs_server"]
    head.suspend()
    try:
        with streaming(fleet, 3000) as finish:
            assert len(finish()) == 3000
        assert fleet.post("/v1/completions", ASK)["choices"] == expected
    finally:
        head.resume()
    assert fleet.workers()[0]["pid"] == before["pid"]

    [driver] = fleet.process.children()
    assert driver.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    driver.kill()
    psutil.Process(before["pid"]).kill()
    eventually(lambda: fleet.http.get("/health").status_code == 503)
    eventually(lambda: [w for w in fleet.workers() if w["pid"] != before["pid"]], 120)
    assert fleet.post("/v1/completions", ASK)["choices"] == expected

    def crowd():
        while not grown.is_set():
            body = {"prompt": [5] * 4000, "max_tokens": 1, "cache_salt": str(next(salts))}
            fleet.post("/v1/completions", body)

    grown, salts = threading.Event(), itertools.count()
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(crowd) for _ in range(4)]
        try:
            eventually(lambda: fleet.http.get("/fleet").json()["wanted"] == {"all": 2}, 120)
        finally:
            grown.set()
    assert not any(each.exception() for each in clients)
    eventually(lambda: len(fleet.workers()) == 2, 120)


def test_a_group_is_placed_and_restarts_on_its_healthy_ranks(gateway, tiny_moe):
    fleet = gateway(tiny_moe, "--threads", 2, "--memory", "64M", "--all", 1, "--expert-parallel", 2)
    expected, [whole] = fleet.post("/v1/completions", ASK)["choices"], fleet.workers()
    assert len(whole["rank_pids"]) == 2
    assert whole["kv_bytes_capacity"] <= 64 << 20
    psutil.Process(whole["rank_pids"][0]).kill()
    [shrunk] = eventually(lambda: [w for w in fleet.workers() if len(w["rank_pids"]) == 1], 120)
    assert fleet.metric("rorqual_expert_restarts_total") == 1
    assert fleet.post("/v1/completions", ASK)["choices"] == expected
    family = [psutil.Process(pid) for pid in (shrunk["pid"], *shrunk["rank_pids"])]
    fleet.interrupt()
    assert fleet.process.wait(60) == 0
    eventually(lambda: not living(family))


def test_workers_outlive_a_gateway_and_are_replaced_by_the_next_upgrade(gateway, model):
    options = [model, *SMALL, "--all", 1]
    first = gateway(*options, "--keep-workers")
    [old], answer = first.workers(), first.post("/v1/completions", ASK)
    first.process.send_signal(signal.SIGTERM)
    assert first.process.wait(60) == 0

    second = gateway(*options)
    assert second.workers()[0]["pid"] == old["pid"]
    assert second.post("/v1/completions", ASK)["usage"]["prompt_cache_hit_tokens"] == 196

    with streaming(second, 16000) as finish:
        third = gateway(*options, "--kv", "q8")
        scores = finish()
    assert len(scores) == 16000
    assert scores[:9] == answer["choices"][0]["logprobs"]["token_logprobs"]
    eventually(lambda: not psutil.pid_exists(old["pid"]), 120)
    [new] = eventually(third.workers, 120)
    assert new["numerics_id"] != old["numerics_id"]
    assert eventually(second.workers)[0]["pid"] == new["pid"]
    assert second.post("/v1/completions", ASK)["system_fingerprint"] == new["numerics_id"]

    second.interrupt()  # It is no longer in charge.
    assert second.process.wait(60) == 0
    assert third.workers()[0]["pid"] == new["pid"]
    third.interrupt()
    assert third.process.wait(60) == 0
    eventually(lambda: not psutil.pid_exists(new["pid"]))
