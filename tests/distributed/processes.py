"""Real processes: gateways, Ray nodes and Valkey."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.seaweedfs import free_ports, installed
from tests.waiting import eventually

RAY = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test-token", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK_RAY = RAY | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_RAY_COMMAND = (
    "from rorqual.distributed.launch.rays import leave_out_services; leave_out_services();"
    "from ray.scripts.scripts import main; main()"
)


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

    def __init__(self, process, log):
        self.process, self.log = process, log
        ready = re.fullmatch(r"Serving \S+ at (\S+) with .+\n", process.stdout.readline())
        assert ready, log.read_text()
        self.url = ready[1]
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
def rorqual(log, *arguments, env=(), within=()):
    command = [*within, sys.executable, "-m", "rorqual", *arguments, "--port", 0]
    with started(command, log, env, stdout=subprocess.PIPE, text=True) as process:
        served = Served(process, log)
        with served.http, process.stdout:
            yield served


def is_listening(host, port):
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True


@contextmanager
def valkey(folder, port=None, host="127.0.0.1", options=()):
    """Gives its URL. It keeps nothing over a restart."""
    port = port or free_ports(1)[0]
    command = [installed("valkey", "valkey-server"), "--bind", host, "--port", port, "--save", ""]
    with started([*command, *options, "--requirepass", "test"], folder / "valkey.log", cwd=folder):
        eventually(lambda: is_listening(host, port))
        yield f"valkey://:test@{host}:{port}"


@contextmanager
def ray_node(folder, *options, env=LOOPBACK_RAY, within=()):
    log = folder / f"ray-{time.monotonic_ns()}.log"
    command = [*within, sys.executable, "-u", "-c", _RAY_COMMAND, "start", "--block", *options]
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
    """Gives its address."""
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        head = ["--head", "--node-ip-address", host, "--port", port, "--temp-dir", short]
        with ray_node(folder, *head, "--include-dashboard", "false", *options, **how):
            yield f"{host}:{port}"
