"""What one tenant's worst requests cost another, on one server or on a fleet."""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from statistics import mean
from typing import Any

import psutil

from benchmarks.report import Figure, Row, markdown
from benchmarks.server import HOST, TOKEN_IDS, Server, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.errors import RorqualError
from rorqual.util.host import cache_folder
from rorqual.util.units import parse_size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_BYTES = 23_040  # Of its KV.
KV_TOKENS = 24_000  # Three prompts of 7,000 tokens fit, and four do not.
WORKERS = 2
LOADER, BYSTANDER = "benchmark-loader", "benchmark-bystander"  # Their keys.
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"

HEAD_START = 0.3  # Seconds, of the load over the bystander.
BYSTANDER_TOKENS = 16
TIMEOUT = 20  # Seconds for one of the bystander's requests, and for the server to fall idle.
SAMPLE_SECONDS = 0.2
MAPPING = re.compile(r"\nSize: +(\d+)(?:.*\n)+?Anonymous: +(\d+)(?:.*\n)+?VmFlags:(.*)")


@dataclass(frozen=True)
class Load:
    """Calls that are all sent at once."""

    name: str
    path: str
    body: Callable[[], dict[str, Any]]
    calls: int = 1
    gives_up: float | None = None  # Seconds after sending. Otherwise it stays to the end.
    options: tuple[str, ...] = ()


def chat(**fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": "Say something."}], "max_tokens": 200} | fields


def constrained(**constraint: Any) -> dict[str, Any]:
    return chat(structured_outputs=constraint)


def prompt(tokens: int, **fields: Any) -> dict[str, Any]:
    return {"prompt": random.choices(TOKEN_IDS, k=tokens), "ignore_eos": True} | fields


def linked_definitions(count: int, last: dict[str, Any]) -> dict[str, Any]:
    links = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(count - 1)
    }
    return constrained(json={"$defs": links | {f"d{count - 1}": last}, "$ref": "#/$defs/d0"})


def linked_rules(count: int) -> dict[str, Any]:
    rules = [f'r{n}: "a" r{n + 1}?' for n in range(count - 1)]
    return constrained(grammar="\n".join(["start: r0", *rules, f'r{count - 1}: "a"']))


def optional_properties(count: int) -> dict[str, Any]:
    properties = {f"p{n}": {"type": "string"} for n in range(count)}
    return constrained(json={"type": "object", "properties": properties})


AMBIGUOUS = "start: e\ne: e e | e e e | /[a-z ]/"
UNIQUE = {"type": "array", "uniqueItems": True}
LOADS = [
    Load("none", TEXT, dict, calls=0),
    Load("linked-definitions", CHAT, lambda: linked_definitions(1000, {"type": "string"})),
    Load("linked-rules", CHAT, lambda: linked_rules(3000)),
    Load("long-regex", CHAT, lambda: constrained(regex="a?b?" * 30_000)),
    Load("ambiguous-grammar", CHAT, lambda: constrained(grammar=AMBIGUOUS) | {"n": 64}),
    Load("many-choices", TEXT, lambda: prompt(8, n=256, max_tokens=1000)),
    Load("full-cache", TEXT, lambda: prompt(7000, max_tokens=500), calls=4),
    Load("scored-choices", TEXT, lambda: prompt(8000, echo=True, logprobs=20, n=64)),
    Load("scored-within-limit", TEXT, lambda: prompt(250, echo=True, logprobs=20, n=256)),
    Load("unenforced-keyword", CHAT, lambda: linked_definitions(600, UNIQUE), 6, gives_up=1),
    Load("spaces", "/tokenize", lambda: {"prompt": " " * 15_000_000}),
    Load("hang-ups", TEXT, lambda: prompt(8, n=256, max_tokens=1000), 100, gives_up=0),
    Load("optional-properties", CHAT, lambda: optional_properties(500)),
    Load("nested-repeats", CHAT, lambda: constrained(regex=r"((\w+ ?){1,20}\.?){1,20}")),
    Load("malformed-schema", CHAT, lambda: constrained(json={"required": "é" * 70})),
    Load("full-queue", TEXT, lambda: prompt(7000), calls=16, options=("--max-queue", "16")),
]


async def exchange(
    server: Server, key: str, path: str, body: bytes = b"", gives_up: float | None = None
) -> AsyncIterator[bytes]:
    """The answer's bytes as they come, which are not parsed, since the cores are shared."""
    reader, writer = await asyncio.open_connection(HOST, server.port)
    with closing(writer):
        head = (
            f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {HOST}\r\nx-api-key: {key}\r\n"
            f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        await writer.drain()
        async with asyncio.timeout(gives_up):
            while data := await reader.read(2**20):
                yield data


async def metrics(server: Server) -> dict[str, float]:
    text = b"".join([data async for data in exchange(server, BYSTANDER, "/metrics")]).decode()
    return {name: float(value) for name, value in re.findall(r"^rorqual_(\w+) (\S+)", text, re.M)}


@dataclass
class Bystander:
    """It sends one short streamed request after another."""

    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    failures: int = 0

    async def stream(self, server: Server) -> None:
        fields = {"prompt": "The sea is", "max_tokens": BYSTANDER_TOKENS, "ignore_eos": True}
        fields |= {"temperature": 0, "stream": True, "cache_salt": os.urandom(8).hex()}
        times, answer = [time.perf_counter()], b""
        with suppress(OSError):  # A timeout is one too.
            async for data in exchange(
                server, BYSTANDER, TEXT, json.dumps(fields).encode(), TIMEOUT
            ):
                times += [time.perf_counter()] * data.count(b"data: {")
                answer += data
        if b'"finish_reason":"length"' not in answer:
            self.failures += 1
            times.append(time.perf_counter())
            await asyncio.sleep(HEAD_START)
        first, *gaps = (later - earlier for earlier, later in pairwise(times))
        self.first_tokens.append(first)
        self.gaps += gaps


class Memory:
    """What a server's processes hold beside files and KV. Past the cap, they are killed."""

    def __init__(self, server: Server, pool_bytes: int, cap: int) -> None:
        self.peak = 0  # Over what they hold now.
        self.was_capped = False
        self._pool_bytes, self._cap = pool_bytes, cap
        self._root = psutil.Process(server.process.pid)
        self._family = {self._root, *self._root.children(recursive=True)}
        self._engines = {each for each in self._family if self._kv_in(each)}
        if not self._engines:
            raise BenchmarkError("the KV pool was not found in the server's memory")
        self._base = self._held()

    async def watch(self) -> None:
        self.peak = 0
        while self.peak <= self._cap:
            self.peak = max(self.peak, await asyncio.to_thread(self._held) - self._base)
            await asyncio.sleep(SAMPLE_SECONDS)
        self.was_capped = True
        self.kill()

    def kill(self) -> None:
        for process in list(self._family):
            with suppress(psutil.Error):
                process.kill()

    def _held(self) -> int:
        with suppress(psutil.Error):
            self._family.update(self._root.children(recursive=True))
        held = 0
        for process in list(self._family):
            with suppress(OSError):  # Pages that forked processes share count once in all.
                usage = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                held -= self._kv_in(process) if process in self._engines else 0
                held += sum(int(size) << 10 for size in re.findall(r"Pss_Anon: +(\d+)", usage))
        return held

    def _kv_in(self, process: psutil.Process) -> int:
        """The pool takes memory as it is first written. Its mapping is known by its size and flags.

        The kernel may have merged it with a step's buffers, which then count as KV.
        """
        mappings = MAPPING.findall(Path(f"/proc/{process.pid}/smaps").read_text())
        return sum(
            int(held) * 1024
            for size, held, flags in mappings  # In kB.
            if " hg" in flags and 0.99 < int(size) * 1024 / self._pool_bytes < 1.2
        )


async def send(server: Server, load: Load, body: bytes, statuses: Counter[str]) -> None:
    status = "left"
    try:
        async with aclosing(exchange(server, LOADER, load.path, body, load.gives_up)) as answer:
            async for data in answer:
                status = data[9:12].decode() if status == "left" else status
                if status == "200" and b'{"error":' in data:
                    status = "200, then an error"
        status = "dropped" if status == "left" else status
    except TimeoutError:
        pass
    except OSError:
        status = "dropped"
    finally:
        statuses[status] += 1


async def falls_idle(server: Server) -> bool:
    with suppress(OSError, KeyError):
        async with asyncio.timeout(TIMEOUT):
            while (now := await metrics(server))["requests_running"] + now["requests_waiting"]:
                await asyncio.sleep(SAMPLE_SECONDS)
            return True
    return False


async def measure(server: Server, memory: Memory, load: Load, seconds: float) -> tuple[Row, bool]:
    """The load's figures, and whether the server can go on."""
    bodies = [json.dumps(load.body()).encode() for _ in range(load.calls)]
    bystander, statuses = Bystander(), Counter[str]()
    watching = asyncio.create_task(memory.watch())
    calls = [asyncio.create_task(send(server, load, body, statuses)) for body in bodies]
    ends_at = time.perf_counter() + seconds
    await asyncio.sleep(HEAD_START)
    while not bystander.first_tokens or time.perf_counter() < ends_at:
        await bystander.stream(server)
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    is_well = await falls_idle(server)
    watching.cancel()
    died = server.process.poll() is not None
    fate = "capped" if memory.was_capped else "died" if died else "stuck"
    row: Row = {
        "Load": load.name,
        "Its statuses": ", ".join(f"{s} ({n})" if n > 1 else s for s, n in statuses.items()),
        "First token, s": Figure(max(bystander.first_tokens), ".2f"),
        "Mean gap, ms": Figure(1000 * mean(bystander.gaps or [float("nan")]), ".0f"),
        "Longest gap, ms": Figure(1000 * max(bystander.gaps, default=float("nan")), ".0f"),
        "Failed": Figure(bystander.failures, "d"),
        "Memory, MB": Figure(memory.peak / 1e6, ".0f"),
        "Server": "lives" if is_well else fate,
    }
    progress(" | ".join(map(str, row.values())))
    return row, is_well


@contextmanager
def started(fleet: bool, options: Sequence[str], cap: int) -> Iterator[tuple[Server, Memory]]:
    kv = KV_TOKENS * TOKEN_BYTES // (WORKERS if fleet else 1)
    words = ["--api-key", LOADER, "--api-key", BYSTANDER, "--usage", "none", "--store", "none"]
    words += ["--memory", str(kv), "--draft", "off", *options]
    words += ["--all", str(WORKERS)] if fleet else []
    with serve(MODEL, words, cache_folder(), "fleet" if fleet else "serve") as server:
        asyncio.run((bystander := Bystander()).stream(server))
        if bystander.failures:
            raise BenchmarkError("the bystander's request fails even without a load")
        yield server, Memory(server, kv, cap)


def run(loads: Sequence[Load], fleet: bool, seconds: float, cap: int) -> Iterator[Row]:
    """Loads with the same options share a server, for as long as it lives."""
    for options, group in groupby(loads, lambda load: load.options):
        left = list(group)
        while left:
            with started(fleet, options, cap) as (server, memory):
                is_well = True
                while left and is_well:
                    row, is_well = asyncio.run(measure(server, memory, left.pop(0), seconds))
                    yield row
                if not is_well:
                    memory.kill()


def main() -> None:
    names = [load.name for load in LOADS]
    parser = argparse.ArgumentParser("python -m benchmarks.isolation", description=__doc__)
    parser.add_argument("--fleet", action="store_true", help=f"on {WORKERS} workers")
    parser.add_argument("--loads", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=7, help="for each load")
    parser.add_argument("--cap", default="2G", help="of memory beyond KV and the start's")
    arguments = parser.parse_args()
    loads = [load for load in LOADS if load.name in arguments.loads]
    rows = list(run(loads, arguments.fleet, arguments.seconds, parse_size("cap", arguments.cap)))
    caption = (
        f"A bystander with its own key streams {BYSTANDER_TOKENS} tokens again and again, for "
        f"{arguments.seconds:g} seconds beside each load, which then leaves. The first token is "
        "its slowest. Memory is the peak of all the server's processes over what they held at "
        "the start, beside KV."
    )
    print(markdown(f"Isolation on {'a fleet' if arguments.fleet else 'one server'}", caption, rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(str(error))
