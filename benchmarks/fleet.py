"""What a fleet costs and gains beside plain servers, with one core for each worker."""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.server import Server, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.errors import RorqualError
from rorqual.distributed.policies.decode import DecodeBalancer
from rorqual.distributed.policies.prefill import PrefillBalancer
from rorqual.distributed.policies.work import Costs, Job, Load, LoadTable
from rorqual.tools.bench.workloads import Workload
from rorqual.util.host import cache_folder

LONG = Workload(2048, generated=1)
STREAM, STREAMS = Workload(16, generated=200), 4
MIXED, CLIENTS, TURNS = Workload(128, generated=64), 8, 2
WORKERS = 1000
CORES = sorted(os.sched_getaffinity(0))
OPTIONS = ["--threads", "1", "--memory", "1G", "--store", "none", "--draft", "off"]


def pin(pid: int, core: int) -> None:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), {CORES[core]})


@contextmanager
def single(model: str, core: int) -> Iterator[Server]:
    with serve(model, OPTIONS, cache_folder()) as server:
        pin(server.process.pid, core)
        server.run(MIXED)
        yield server


@contextmanager
def fleet(model: str, *roles: str) -> Iterator[Server]:
    """The gateway and this client have no core of their own."""
    with serve(model, [*OPTIONS, *roles], cache_folder(), "fleet") as server:
        workers = json.loads(server.get("/fleet"))["workers"]
        for core, worker in enumerate(reversed(workers)):  # Prefill gets the first.
            pin(worker["pid"], core)
        server.run(Workload(128, generated=64, streams=2))
        yield server


def compared(name: str, base: Sequence[float], ours: Sequence[float], style: str) -> Row:
    ratios = [b / a for a, b in zip(base, ours, strict=True)]
    row: Row = {"Figure": name, "Without": Runs([*base], style), "With": Runs([*ours], style)}
    progress(" ".join(map(str, (row := row | {"Ratio": Runs(ratios, ".3f")}).values())))
    return row


def handoff(model: str, pairs: int) -> Iterator[Row]:
    def seconds(server: Server) -> tuple[float, float]:
        word = server.post("/tokenize", {"prompt": " the"})["tokens"][-1]
        sent, reply = time.perf_counter(), asyncio.run(server.stream(LONG, logit_bias={word: 100}))
        return reply[0][0] - sent, reply[-1][0] - sent

    with single(model, 0) as one, fleet(model, "--prefill", "1", "--decode", "1") as split:
        seconds(one), seconds(split)  # Their memory is touched for the first time.
        base, ours = np.array([[seconds(one), seconds(split)] for _ in range(pairs)]).swapaxes(0, 1)
        if split.metric('rorqual_moves_total{cause="handoff"}') <= pairs:
            raise BenchmarkError("the prompts were not handed off")
    yield compared("Handoff: first token, s", base[:, 0], ours[:, 0], ".2f")
    yield compared("Handoff: second token, s", base[:, 1], ours[:, 1], ".2f")


def gaps(model: str, pairs: int) -> Iterator[Row]:
    async def percentile(server: Server, disturbed: bool) -> float:
        async def prompts() -> None:
            while disturbed and not streams.done():
                await server.stream(LONG)

        # Half a character is held back for the next token, and would look like a double gap.
        bias = {server.post("/tokenize", {"prompt": " the"})["tokens"][-1]: 100}
        streams = asyncio.gather(*(server.stream(STREAM, logit_bias=bias) for _ in range(STREAMS)))
        await asyncio.sleep(0.5)
        await prompts()
        replies = await streams
        begun = max(reply[0][0] for reply in replies)
        times = [[at for at, _ in reply if at >= begun] for reply in replies]
        return 1000 * float(np.percentile([b - a for t in times for a, b in pairwise(t)], 99))

    def measure(name: str, server: Server, pairs: int) -> Row:
        runs = [[asyncio.run(percentile(server, d)) for d in (False, True)] for _ in range(pairs)]
        return compared(name, *zip(*runs, strict=True), ".1f")

    with fleet(model, "--prefill", "1", "--decode", "1") as split:
        yield measure("Long prompts: 99th-percentile gap, ms", split, pairs)


def throughput(model: str, pairs: int) -> Iterator[Row]:
    async def speed(*servers: Server) -> float:
        async def client(server: Server) -> None:
            for _ in range(TURNS):
                await server.stream(MIXED)

        began = time.perf_counter()
        await asyncio.gather(*(client(servers[n % len(servers)]) for n in range(CLIENTS)))
        return CLIENTS * TURNS * (MIXED.prompt + MIXED.generated) / (time.perf_counter() - began)

    with single(model, 0) as one, single(model, 1) as other, fleet(model, "--all", "2") as both:
        runs = [[asyncio.run(speed(one, other)), asyncio.run(speed(both))] for _ in range(pairs)]
    yield compared("Gateway: tokens a second", *zip(*runs, strict=True), ".0f")


def decisions(balancer: PrefillBalancer | DecodeBalancer, count: int = 20_000) -> float:
    """A second, with most workers busy and every prefix in the memory of 16."""
    draw, pool, costs = random.Random(0), LoadTable(), Costs(1e-5, 1e-10, 1e-7, 0.02)
    for number in range(WORKERS):
        pool.add(str(number), 1e8)
    jobs = []
    for _ in range(count):
        found = int((tokens := int(2 ** draw.uniform(10, 19))) * draw.uniform(0.5, 1))
        held = {name: draw.randint(1, found) for name in draw.sample(pool.names, 16)}
        jobs.append(Job(str(draw.randrange(50)), tokens, found, held))
    made, began = 0, time.perf_counter()
    for job in jobs:
        balancer.add(job, costs)
        for chosen, name in balancer.assign(pool, costs):
            seconds = chosen.seconds(costs, name)
            pool.set(name, pool.load(name).plus(Load(seconds, seconds, 1, chosen.tokens)))
            made += 1
        pool.set(draw.choice(pool.names), Load())
    return made / (time.perf_counter() - began)


def main() -> None:
    parts = {part.__name__: part for part in (handoff, gaps, throughput)}
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    if len(CORES) < 2:
        raise BenchmarkError("this needs two cores")
    rates: Row = {
        name: Figure(decisions(kind()), ",.0f")
        for name, kind in (("Prefill", PrefillBalancer), ("Decode", DecodeBalancer))
    }
    print(markdown("Balancers", f"Decisions a second over {WORKERS:,} workers.", [rates]))
    rows = [
        row for part in arguments.parts for row in parts[part](arguments.model, arguments.pairs)
    ]
    if rows:
        print(markdown("Fleet", "Medians, ± half the range. Ratios are of the pairs.", rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(str(error))
