"""Expert parallelism: how evenly real text loads the ranks, what each holds, and their speed."""

import argparse
import asyncio
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.quality import CORPUS
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.server import HOST, Server, free_port, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.backends.cpu import CpuBackend
from rorqual.backends.expert_parallel.balancer import Counts
from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.expert_parallel.placement import ExpertLayout, Placement, imbalance
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.options import EngineOptions
from rorqual.core.request import Request, Sampling
from rorqual.engine import Engine
from rorqual.loading import open_processor
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import Workload
from rorqual.util.host import cache_folder, usable_cores

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, WINDOW = 512, 4096  # Tokens.
REDUNDANT = 8
WORKLOADS = {
    "16 streams": Workload(16, generated=32, streams=16),
    "One stream": Workload(8, generated=32),
    "Prefill": Workload(512),
}


@dataclass(frozen=True, kw_only=True)
class _FittedShape(ExpertLayout):
    loads: Sequence[int]

    def first_placement(self) -> Placement:
        return self.place(self.loads)


class _FittedMember(Member):
    """It starts with the placement that these loads give, and keeps it."""

    def __init__(self, rank: Rank, options: EngineOptions, loads: Counts | None) -> None:
        super().__init__(rank, options)
        self._loads = loads

    def shapes(self, layers: Sequence[tuple[int, int]]) -> list[ExpertLayout]:
        shapes = super().shapes(layers)
        if self._loads is None:
            return shapes
        pairs = zip(shapes, self._loads.tolist(), strict=True)
        return [_FittedShape(**vars(shape), loads=loads) for shape, loads in pairs]


@contextmanager
def ranks(
    model: str, width: int, redundant: int = 0, loads: Counts | None = None
) -> Iterator[list[Engine]]:
    """In this process, since only their counts are read."""
    options = EngineOptions(
        threads=max(usable_cores() // width, 1),
        memory=64 << 20,
        draft="off",
        redundant_experts=redundant,
        rebalance_steps=0,
    )

    def open_rank(index: int) -> Engine:
        member = _FittedMember(
            Rank(index=index, world_size=width, init_method=folder), options, loads
        )
        return Engine.open(load_model(Checkpoint.open(model)), options, member=member)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(width) as threads:
        engines = list(threads.map(open_rank, range(width)))
        try:
            yield engines
        finally:
            list(threads.map(Engine.close, engines))


def route(engines: Sequence[Engine], text: Sequence[int]) -> tuple[Counts, Counts]:
    """The choices as [window, layer, expert], and the work done as [window, layer, rank]."""

    async def compute(engine: Engine, prompt: Sequence[int]) -> None:
        # Scoring takes every token through every layer, and finds none cached.
        async for _ in engine.generate(
            Request(id="", prompt=prompt, max_tokens=0, score_prompt=True)
        ):
            pass

    def counts() -> tuple[Counts, Counts]:
        chosen, served = zip(*(engine.member.shard.counts() for engine in engines), strict=True)
        return np.sum(chosen, axis=0), np.transpose(served)

    marks = [counts()]
    for number, end in enumerate(range(PROMPT, len(text) + 1, PROMPT)):
        asyncio.run(compute(engines[number % len(engines)], text[end - PROMPT : end]))
        if end % WINDOW == 0:
            marks.append(counts())
    chosen, served = (np.diff(each, axis=0) for each in zip(*marks, strict=True))
    if not np.array_equal(chosen.sum(axis=2), served.sum(axis=2)):
        raise BenchmarkError("the ranks did not compute each choice once")
    return chosen, served


def mean_imbalance(work: Counts) -> float:
    return float(np.mean([imbalance(layer) for window in work.tolist() for layer in window]))


def in_equal_shares(placements: Sequence[Placement], chosen: Counts) -> Figure:
    work = [[p.rank_loads(c) for p, c in zip(placements, each, strict=True)] for each in chosen]
    return Figure(mean_imbalance(np.array(work)), ".3f")


def balance(model: str, windows: int, widths: Sequence[int]) -> list[Row]:
    length = windows * WINDOW
    text = open_processor(model).tokenizer.encode(CORPUS.read_text("utf-8")[: 16 * length])
    if len(text) < 2 * length:
        raise BenchmarkError(f"the text has only {len(text)} tokens")
    with ranks(model, 1) as engines:
        fitted = route(engines, text[:length])[0].sum(axis=0)
    rows: list[Row] = []
    for width in widths:
        with ranks(model, width, REDUNDANT, fitted) as engines:
            chosen, work = route(engines, text[length : 2 * length])
            with_copies = engines[0].member.balancer.placements
        # Without copies, the choices alone say what each rank computes.
        shape = ExpertLayout(experts=fitted.shape[1], ranks=width)
        in_order = Placement(tuple(slot % shape.experts for slot in range(shape.slots)), width)
        rows.append(
            {
                "Ranks": str(width),
                "No EPLB": in_equal_shares([in_order] * len(fitted), chosen),
                "EPLB": in_equal_shares([shape.place(each) for each in fitted.tolist()], chosen),
                f"{REDUNDANT} copies, in turn": in_equal_shares(with_copies, chosen),
                f"{REDUNDANT} copies, by load": Figure(mean_imbalance(work), ".3f"),
            }
        )
        progress(", ".join(map(str, rows[-1].values())))
    return rows


def _resident(pid: int) -> tuple[int, int]:
    """Bytes of its own, and of the packed weights' file."""
    status, maps = (Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "smaps"))
    mapped = re.findall(r"/weights/[0-9a-f]{32}\n(?:.*\n)*?Rss: *(\d+)", maps)
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) << 10, sum(map(int, mapped)) << 10


def _children(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


@contextmanager
def _servers(model: str) -> Iterator[tuple[Server, Server]]:
    options = ["--threads", "2", "--memory", "256M", "--store", "none", "--draft", "off"]
    with (
        serve(model, options, cache_folder()) as alone,
        serve(model, [*options, "--expert-parallel", "2"], cache_folder()) as group,
    ):
        yield alone, group


def memory(model: str) -> list[Row]:
    """A rank's experts are its copies, and whatever of the others' it still has mapped."""
    with _servers(model) as (alone, group):
        for server in (alone, group):
            server.run(WORKLOADS["16 streams"])
        experts = group.metric("rorqual_expert_total_bytes")
        held = group.metric("rorqual_expert_held_bytes")
        whole = _resident(alone.process.pid)
        others = whole[1] - experts  # Weights that every rank needs.
        places = {"One process": (whole, 0)} | {
            f"Rank {index}": (_resident(pid), held)
            for index, pid in enumerate(_children(group.process.pid))
        }
    return [
        {
            "Process": name,
            "Its own, MiB": Figure(own / 2**20, ".0f"),
            "Mapped weights, MiB": Figure(mapped / 2**20, ".0f"),
            "Experts, MiB": Figure((copied + mapped - others) / 2**20, ".0f"),
            "Share of all experts": Figure((copied + mapped - others) / experts, ".1%"),
        }
        for name, ((own, mapped), copied) in places.items()
    ]


def speed(model: str, pairs: int, workloads: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    with _servers(model) as (alone, group):
        for name in workloads:
            runs: dict[str, list[float]] = {"One process": [], "Two ranks": []}
            sides = list(zip((alone, group), runs.values(), strict=True))
            for pair in range(pairs + 1):
                for server, speeds in reversed(sides) if pair % 2 else sides:
                    speeds.append(server.speed(WORKLOADS[name]))
            timed = {side: Runs(speeds[1:], ".1f") for side, speeds in runs.items()}
            ratios = [two / one for one, two in zip(*runs.values(), strict=True)]
            rows.append({"Workload": name, **timed, "Ratio": Runs(ratios[1:], ".2f")})
            progress(", ".join(map(str, rows[-1].values())))
    return rows


def overlap(model: str, pairs: int) -> list[Row]:
    """Two micro-batches could save at most a step's waiting, and cost what two halves add."""

    def measure(index: int, meeting: str) -> dict[str, list[tuple[float, float]]]:
        options = EngineOptions(threads=1, memory=256 << 20, rebalance_steps=0)
        member = Member(Rank(index=index, world_size=2, init_method=meeting), options)
        with closing(CpuBackend(load_model(Checkpoint.open(model)), options, None, member)) as cpu:
            member.lockstep.expect_steps(True)
            pages = -(-PROMPT // cpu.limits.page_tokens)

            def seconds(chunks: Sequence[Sequence[int]]) -> float:
                placed = [
                    Chunk(tokens, 0, list(range(n * pages, (n + 1) * pages)))
                    for n, tokens in enumerate(chunks)
                ]
                reads = [LogitsRequest(end - 1, Sampling()) for end in accumulate(map(len, chunks))]
                return cpu.launch(Step(placed, reads)).wait().seconds

            found: dict[str, list[tuple[float, float]]] = {}
            for name, count, length in (("8 streams", 8, 1), ("Prefill", 2, PROMPT // 2)):
                for run in range(pairs + 1):
                    start = (2 * run + index) * PROMPT
                    chunks = np.reshape(text[start : start + count * length], (count, -1)).tolist()
                    member.peers.gather(b"")
                    before, whole = member.shard.exchange.waited, seconds(chunks)
                    waiting = member.shard.exchange.waited - before
                    halves = seconds(chunks[: count // 2]) + seconds(chunks[count // 2 :])
                    found.setdefault(name, []).append((waiting / whole, halves / whole - 1))
            return found

    text = open_processor(model).tokenizer.encode(
        CORPUS.read_text("utf-8")[: 16 * PROMPT * (pairs + 1)]
    )
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        for link, meeting in (("Shared memory", folder), ("Gloo", f"tcp://{HOST}:{free_port()}")):
            first, second = threads.map(measure, range(2), [meeting] * 2)
            for name in first:
                waiting, added = np.median(np.mean([first[name], second[name]], axis=0)[1:], axis=0)
                rows.append(
                    {"Link": link, "Each rank's step": name}
                    | {"Waiting": Figure(waiting, ".0%"), "Two halves add": Figure(added, ".0%")}
                )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    parser.add_argument("part", choices=["balance", "memory", "speed", "overlap"])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--windows", type=int, default=4, help="to fit on, and as many to measure")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    given = parser.parse_args()
    if given.part == "balance":
        caption = f"The busiest rank over the mean, for a layer and {WINDOW} tokens, averaged."
        rows = balance(given.model, given.windows, given.ranks)
    elif given.part == "memory":
        caption, rows = "Resident memory, after 16 streams.", memory(given.model)
    elif given.part == "overlap":
        caption, rows = "Shares of a step's time, on two ranks.", overlap(given.model, given.pairs)
    else:
        caption = "Tokens a second on two cores: medians, ± half the range of the runs."
        rows = speed(given.model, given.pairs, given.workloads)
    print(markdown(given.part.capitalize(), caption, rows))


if __name__ == "__main__":
    main()
