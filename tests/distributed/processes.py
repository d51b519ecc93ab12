"""Real processes: gateways, Ray nodes and Valkey."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.seaweedfs import free_ports, installed
from tests.waiting import eventually

RAY = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test-token", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK_RAY = RAY | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def events_in(stream):
    *lines, last = stream.removesuffix(b"\n\n").split(b"\n\n")
    assert last == b"data: [DONE]"
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]


def living(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))


@contextmanager
def started(command, log, env=(), **options):
    """It ends with all that it has started."""
    with log.open("a") as file:
        options = {"stdout": file, "stderr": file, "env": os.environ | dict(env)} | options
        process = psutil.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        for each in living([process]) and [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


class Served:
    """`rorqual serve` or `rorqual fleet`."""

    def __init__(self, process, log, network=None):
        self.process, self.log = process, log
        ready = re.fullmatch(r"Serving \S+ at (\S+) with .+\n", process.stdout.readline())
        assert ready, log.read_text()
        self.url = ready[1]
        if network:
            self.url = f"http://127.0.0.1:{network.expose(urlsplit(self.url).port)}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=300)

    def workers(self, role=None, state="ready"):
        listed = self.http.get("/fleet").json()["workers"]
        return [each for each in listed if each["state"] == state and role in (None, each["role"])]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def post(self, path, body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def interrupt(self):
        """As a terminal does at Ctrl-C."""
        os.killpg(self.process.pid, signal.SIGINT)


@contextmanager
def rorqual(log, *arguments, env=(), within=(), network=None):
    """In a `PrivateNetwork`, it is reached through a forwarded port."""
    command = [
        *(network.within if network else within),
        sys.executable,
        "-m",
        "rorqual",
        *arguments,
        "--port",
        0,
    ]
    with started(command, log, env, stdout=subprocess.PIPE, text=True) as process:
        served = Served(process, log, network)
        with served.http, process.stdout:
            yield served


@contextmanager
def valkey(folder, port=None, host="127.0.0.1", options=(), within=()):
    """Gives its URL. It keeps nothing over a restart."""
    port = port or free_ports(1)[0]
    command = [*within, installed("valkey", "valkey-server"), "--bind", host, "--port", port]
    (log := folder / "valkey.log").write_text("")
    with started([*command, "--save", "", *options, "--requirepass", "test"], log, cwd=folder):
        eventually(lambda: "Ready to accept connections" in log.read_text())
        yield f"valkey://:test@{host}:{port}"


@contextmanager
def ray_node(folder, *options, within, env=LOOPBACK_RAY):
    """`within` must enter a namespace with no way out: Ray probes cloud metadata addresses."""
    routes = subprocess.check_output([*within, "ip", "route", "show", "default"])
    own = subprocess.check_output([*within, "readlink", "/proc/self/ns/net"], text=True)
    assert not routes
    assert own.strip() != str(Path("/proc/self/ns/net").readlink())
    log = folder / f"ray-{time.monotonic_ns()}.log"
    command = [
        *within,
        sys.executable,
        "-u",
        "-m",
        "ray.scripts.scripts",
        "start",
        "--block",
        *options,
    ]
    command += ["--disable-usage-stats", "--object-store-memory", 80 << 20]
    command += ["--dashboard-agent-listen-port", 0, "--min-worker-port", 0, "--max-worker-port", 0]
    with started(command, log, env | {"RAY_enable_worker_prestart": "0"}) as process:
        eventually(
            lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120
        )
        assert process.poll() is None, log.read_text()
        yield process


@contextmanager
def ray_head(folder, *options, host="127.0.0.1", **how):
    """Gives its address and its process."""
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        head = ["--head", "--node-ip-address", host, "--port", port, "--temp-dir", short]
        with ray_node(folder, *head, "--include-dashboard", "false", *options, **how) as process:
            yield f"{host}:{port}", process
