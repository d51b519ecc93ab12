"""A real S3 service for the tests, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from itertools import cycle, islice, product
from pathlib import Path

import pytest

KEY, SECRET = "test-key", "test-secret"
_SERVERS = ("master", "volume", "filer", "s3")

# Above those of Ray's workers. Runs that share a machine begin at different places.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4  # Each has ports of its own.
_PORTS = islice(cycle(range(20_000 + _WORKER, 32_000, 4)), os.getpid() * 101 % 3000, None)


def installed(package, program):
    """A program that `make test` or `.ci/run` installs. Without it a test skips, but not in CI."""
    folder = Path(sys.prefix) / package / "bin"
    if not (path := shutil.which(program, path=f"{folder}{os.pathsep}{os.environ['PATH']}")):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{program} is absent: `.ci/run` installs it, with micromamba on the PATH")
    return path


def free_ports(count):
    """They lie below those that the system hands out, so they stay free until they are used."""

    def is_free(port):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    return list(islice(filter(is_free, _PORTS), count))


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


@contextmanager
def running_seaweedfs(folder, ports=None, host="127.0.0.1", bucket="store"):
    """Gives the endpoint, which has that bucket. It takes eight ports."""
    weed = installed("seaweedfs", "weed")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{s}.port{g}" for s in _SERVERS for g in ("", ".grpc")]
    ports = dict(zip(names, ports or free_ports(len(names)), strict=True))
    command = [
        *(weed, "server", "-s3", "-dir=.", "-s3.config=s3.json", "-master.telemetry=false"),
        *(f"-ip={host}", f"-ip.bind={host}", "-s3.port.iceberg=0", "-master.peers=none"),
        *(
            "-filer.localSocket=filer.sock",
            "-s3.localSocket=s3.sock",
            "-volume.minFreeSpace=100MiB",
        ),
        *("-master.volumeSizeLimitMB=256", "-volume.max=64"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_for_bucket(process, host, ports, folder, bucket)
            _write_once(endpoint := f"http://{host}:{ports['s3.port']}", bucket)
            yield endpoint
        finally:
            process.kill()
            for name, port in product(_SERVERS, ports.values()):  # No option moves these.
                Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink(missing_ok=True)


def _write_once(endpoint, bucket):
    """A new service may hold its first S3 write for 15 seconds, which looks like a hung tier."""
    from obstore.store import S3Store

    options = {"allow_http": True, "timeout": "120s"}
    S3Store(bucket, config=environment(endpoint), client_options=options).put("warm", b"warm")


def _wait_for_bucket(process, host, ports, folder, bucket):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://{host}:{ports['filer.port']}/buckets/{bucket}/ready"
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            direct.open(urllib.request.Request(url, b"ready", method="PUT"), timeout=30).close()
            return socket.create_connection((host, ports["s3.port"])).close()
        except OSError:
            time.sleep(0.2)
    pytest.fail(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-2000:]}")
