"""Whether a long prompt disturbs a stream, and how cost grows with context and streams."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np

from benchmarks.bench import (
    MB,
    WARM_UP,
    Bench,
    scratch_folder,
)
from benchmarks.report import Figure, Row, Runs
from benchmarks.server import Server
from benchmarks.tools import BenchmarkError
from rorqual.backends.cpu.startup import lower
from rorqual.backends.tracer import trace
from rorqual.core.options import EngineOptions
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.workloads import Workload, generation_speed

PROMPT = Workload(4096)
CONTEXTS = (3_000, 30_000)
CROWDS = (8, 80)


def interference(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """A running stream's gaps while 4,096 tokens are prefilled, and what it costs the prefill."""

    async def together(server: Server) -> float:
        # Half a character is held back for the next token, and would look like a double gap.
        word = server.post("/tokenize", {"prompt": " the"})["tokens"][-1]
        running = server.stream(Workload(8, generated=400), logit_bias={word: 100})
        stream = asyncio.create_task(running)
        await asyncio.sleep(0.2)
        sent = time.perf_counter()
        [(answered, _)] = await server.stream(PROMPT)
        times = [at for at, _ in await stream]
        if not times[0] < sent < answered < times[-1]:
            raise BenchmarkError("the stream did not run for all of the prefill")
        gaps.extend(b - a for a, b in pairwise(times) if b > sent and a < answered)
        return PROMPT.prompt / (answered - sent)

    gaps: list[float] = []
    alone, beside = [], []
    with scratch_folder() as store, bench.serve(checkpoint, store) as server:
        server.speed(WARM_UP)
        for _ in range(bench.pairs):
            beside.append(asyncio.run(together(server)))
            alone.append(server.speed(PROMPT))
    yield {
        "Gaps": str(len(gaps)),
        "Median ms": Figure(1000 * median(gaps), ".0f"),
        "99th percentile ms": Figure(1000 * np.percentile(gaps, 99), ".0f"),
        "Prefill alone": Runs(alone, ".1f"),
        "Beside the stream": Runs(beside, ".1f"),
        "Ratio": Runs([b / a for a, b in zip(alone, beside, strict=True)], ".2f"),
    }


def scaling(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """One run each. Growth beyond the job's own would show as a falling share or a rising rest."""
    model, options = load_model(checkpoint), EngineOptions(weights="q8")
    jobs = [Workload(16, 64, streams) for streams in CROWDS]
    if model.max_context > max(CONTEXTS):
        jobs += [Workload(context, 64) for context in CONTEXTS]
    graph, _ = trace(model.forward)
    weights = sum(packing.size for packing in lower(graph, model.vocab_size, options).packings)
    for job in jobs:
        limits = Roofline.measure(bench.threads)
        with bench.serve(checkpoint, "none") as server:
            server.speed(WARM_UP)
            sent, replies = server.run(job)
            rest = server.peak_resident_bytes() - weights - server.kv_bytes()
        row: Row = {"Streams": str(job.streams), "Prompt": str(job.prompt)}
        row |= {"Prefill": "-", "Its share of the limit": "-"}
        if job.streams == 1:
            prefill = job.prompt / (replies[0][0][0] - sent)
            share = prefill / limits.speed(model, options, replace(job, generated=0))
            row |= {
                "Prefill": Figure(prefill, ".1f"),
                "Its share of the limit": Figure(share, ".0%"),
            }
        decode = generation_speed(replies)
        yield row | {
            "Decode": Figure(decode, ".1f"),
            "Share of limit": Figure(decode / limits.speed(model, options, job), ".0%"),
            "MB beyond weights and KV": Figure(rest / MB, ".0f"),
        }
