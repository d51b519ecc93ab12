"""Rorqual as shipped: `rorqual serve` in a process of its own, timed through HTTP."""

import asyncio
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.tools import BenchmarkError
from rorqual.tools.bench.workloads import Arrivals, Workload, generation_speed

HOST = "127.0.0.1"
TOKEN_IDS = range(100, 30_000)  # Ordinary tokens in any real vocabulary.


@dataclass
class Server:
    process: subprocess.Popen[str]
    port: int
    summary: str = ""
    seconds_to_ready: float = 0

    def speed(self, workload: Workload) -> float:
        """Tokens a second in one run, on random tokens as in the peers' tools."""
        sent, replies = self.run(workload)
        if workload.generated:
            return generation_speed(replies)
        return workload.prompt / (replies[0][0][0] - sent)

    def run(self, workload: Workload) -> tuple[float, list[Arrivals]]:
        """When the requests were sent, and their replies."""

        async def run() -> list[Arrivals]:
            return await asyncio.gather(*(self.stream(workload) for _ in range(workload.streams)))

        return time.perf_counter(), asyncio.run(run())

    def kv_bytes(self) -> float:
        return sum(self.metric(f"rorqual_kv_{kind}_bytes") for kind in ("active", "cached"))

    def metric(self, name: str) -> float:
        return float(re.search(rf"^{name} (\S+)", self.get("/metrics"), re.MULTILINE)[1])

    def peak_resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    def front_cpu_seconds(self) -> float:
        """The CPU time of every thread but the kernels'."""
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        others = [task for task in tasks if "kernels" not in (task / "comm").read_text()]
        return sum(int((task / "schedstat").read_text().split()[0]) for task in others) / 1e9

    def get(self, path: str) -> str:
        return self._call("GET", path)

    def post(self, path: str, body: dict[str, object]) -> Any:
        return json.loads(self._call("POST", path, json.dumps(body)))

    def events(self, path: str, body: dict[str, object]) -> list[Any]:
        lines = self._call("POST", path, json.dumps(body | {"stream": True})).splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def _call(self, method: str, path: str, body: str | None = None) -> str:
        with closing(http.client.HTTPConnection(HOST, self.port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise BenchmarkError(f"{path} gave status {response.status}")
            return response.read().decode()

    async def stream(self, workload: Workload, cached: int = 0, **fields: object) -> Arrivals:
        """The client shares the server's cores, so it parses nothing until the reply has ended."""
        tokens = workload.generated + 1  # The first comes with the prompt.
        body = json.dumps(
            {
                "model": "any",
                "prompt": random.choices(TOKEN_IDS, k=workload.prompt),
                "cache_salt": os.urandom(8).hex(),
                "max_tokens": tokens,
                "ignore_eos": True,
                "temperature": 0,
                "logprobs": 0,  # Makes each event list its tokens, since it may hold several.
                "stream": True,
                "stream_options": {"include_usage": True},
                **fields,
            }
        )
        reader, writer = await asyncio.open_connection(HOST, self.port)
        with closing(writer):
            writer.write(
                f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}:{self.port}\r\n"
                "Connection: close\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            lines = [(time.perf_counter(), line) async for line in reader]
        events = [(at, json.loads(line[6:])) for at, line in lines if line.startswith(b"data: {")]
        if not events or not (usage := events[-1][1].get("usage")):
            raise BenchmarkError(f"the request failed: {[line for _, line in lines[-4:]]}")
        counts = [(at, len(e["choices"][0]["logprobs"]["tokens"])) for at, e in events[:-1]]
        if (
            usage["prompt_tokens"] != workload.prompt
            or usage["prompt_tokens_details"]["cached_tokens"] != cached
            or not usage["completion_tokens"] == sum(count for _, count in counts) == tokens
        ):
            raise BenchmarkError(f"{workload} was not computed as asked: {usage}")
        return [(at, count) for at, count in counts if count]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serve(
    model: str | list[str], options: Sequence[str], cache: Path, how: str = "serve"
) -> Iterator[Server]:
    port, models = free_port(), [model] if isinstance(model, str) else model
    command = [sys.executable, "-m", "rorqual", how, *models, "--host", HOST, "--port", str(port)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("RORQUAL_")}
    env["RORQUAL_CACHE"] = str(cache)
    started = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [*command, *options], env=env, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            server = Server(process, port, summary=process.stdout.readline().strip())
            if not server.summary:
                log.seek(0)
                raise BenchmarkError(f"the server did not start:\n{log.read()}")
            server.get("/health")
            server.seconds_to_ready = time.perf_counter() - started
            yield server
        finally:
            process.terminate()


@contextmanager
def llama_server(command: list[object]) -> Iterator[Server]:
    port = free_port()
    options = ["--host", HOST, "--port", port, "--offline", "--no-webui"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(word) for word in command + options], **quiet) as process:
        try:
            server, ready = Server(process, port), False
            while not ready:
                if process.poll() is not None:
                    raise BenchmarkError("llama-server did not start")
                time.sleep(0.1)
                with suppress(OSError, BenchmarkError):
                    ready = bool(server.get("/health"))
            yield server
        finally:
            process.terminate()
