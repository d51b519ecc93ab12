"""How well the simulator predicts a real fleet of two workers, and how long it takes itself.

python -m benchmarks.simulator accuracy TRACES
python -m benchmarks.simulator growth TRACES
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.server import HOST, Server, serve
from benchmarks.tools import BenchmarkError, progress, run
from rorqual.tools.plan.profile import V41
from rorqual.tools.simulator.baselines import BALANCERS
from rorqual.tools.simulator.demand import at_load
from rorqual.tools.simulator.outcome import simulate
from rorqual.tools.simulator.world import Setup
from rorqual.tools.traces.timeline import Timeline

WORKER = ["--threads", "1", "--draft", "off", "--memory", "2G"]
FLEET = ["--prefill", "1", "--decode", "1"]
# The requests that are run, and what their lengths are divided by.
TRACES = {"mooncake_conversation.jsonl": (40, 32), "weka_agentic.jsonl.xz": (40, 64)}
FITTED = {"azure_2023_code.csv": (60, 16)}
FITTED_LOAD = 0.8
FIGURES: dict[str, tuple[Callable[[Any], float], str]] = {
    "Output tokens/s": (lambda result: result["output_tokens_per_second"], ".1f"),
    "Median first token, s": (lambda result: result["first_token_seconds"]["p50"], ".3f"),
    "Median per token, s": (lambda result: result["per_token_seconds"]["p50"], ".4f"),
    "Hit rate": (lambda result: result["hit_rate"], ".1%"),
}
# A fleet and its load. In the second, queues grow without end, and memory and the store evict.
CASES = {
    "steady": (Setup(prefill=64, decode=64), 0.8),
    "overloaded": (
        Setup(prefill=2, decode=2, profile=replace(V41, token_bytes=128 << 10), store_bytes=2**40),
        3.0,
    ),
}


def rorqual(*words: object) -> Any:
    return json.loads(run(sys.executable, "-m", "rorqual", *words, "--json"))


def accuracy(traces: Path, names: list[str], model: str, load: float, rounds: int) -> Iterator[Row]:
    """Step times come from `rorqual bench`, and the fleet's losses from a trace of their own.

    A shared machine's speed drifts, so the traces take turns and medians count.
    """
    with tempfile.TemporaryDirectory() as scratch:
        bench, replayed = Path(scratch, "bench.json"), Path(scratch, "replayed.json")
        simulating = ["simulate", *FLEET, "--bench", bench]

        def part(name: str, load: float) -> list[object]:
            requests, shrink = (TRACES | FITTED)[name]
            words = [traces / name, "--requests", requests, "--shrink", shrink]
            return [*words, "--speed", load / rorqual(*simulating, *words)["load"]]

        def losses(real: Any) -> Iterable[float]:
            replayed.write_text(json.dumps(real))
            return rorqual(*simulating, *fitted, "--fit", replayed)["losses"].values()

        bench.write_text(json.dumps(rorqual("bench", model, *WORKER, "--runs", 1)))
        fitted, parts = part(*FITTED, FITTED_LOAD), [part(name, load) for name in names]
        with serve(model, FLEET + WORKER, Path(scratch), "fleet") as server:
            runs = [[replay(server, each) for each in (fitted, *parts)] for _ in range(rounds)]
        of_fitted, *of_parts = zip(*runs, strict=True)
        prompts, streams, overhead = map(median, zip(*map(losses, of_fitted), strict=True))
        found = ["--slowdown", f"{prompts:.3f},{streams:.3f}", "--overhead", f"{overhead:.4f}"]
        progress(" ".join(found))
        for name, words, reals in zip(names, parts, of_parts, strict=True):
            yield from beside(name, reals, rorqual(*simulating, *words, *found))


def replay(server: Server, words: list[object]) -> Any:
    progress(f"Replaying {words[0]}")
    real = rorqual("bench", f"http://{HOST}:{server.port}", "--trace", *words)
    if real["failed"]:
        raise BenchmarkError(f"requests failed: {real['failures']}")
    return real


def beside(name: str, reals: Sequence[Any], predicted: Any) -> Iterator[Row]:
    for label, (figure, style) in FIGURES.items():
        measured = list(map(figure, reals))
        yield {
            "Trace": name.partition(".")[0],
            "Figure": label,
            "Measured": Runs(measured, style),
            "Predicted": Figure(figure(predicted), style),
            "Error": Figure(figure(predicted) / median(measured) - 1, "+.0%"),
        }


def repeated(timeline: Timeline, laps: int) -> Timeline:
    """End to end, with new callers each time, so that every lap asks for the same work."""
    spaces = max(each.space for each in timeline.arrivals) + 1
    arrivals = [
        each._replace(
            seconds=each.seconds + lap * timeline.seconds, space=each.space + lap * spaces
        )
        for lap in range(laps)
        for each in timeline.arrivals
    ]
    return replace(timeline, arrivals=arrivals)


def growth(traces: Path, case: str, balancer: str, laps: list[int]) -> Row:
    """A trace's start would be another workload: its prompts, rate and page size all differ."""
    setup, load = CASES[case]
    setup = replace(setup, balancer=balancer)
    once = at_load(Timeline.read(traces / "mooncake_conversation.jsonl"), setup, load)
    row: Row = {"Case": case, "Balancer": balancer}
    for count in laps:
        timeline = repeated(once, count)
        gc.collect()  # Or this run would pay for freeing the fleet of the one before.
        began = time.process_time()
        simulate(timeline, setup)
        seconds, requests = time.process_time() - began, len(timeline.arrivals)
        progress(f"{case}, {balancer}: {requests:,} requests took {seconds:.1f} s")
        row[f"{requests:,} requests"] = Figure(seconds / requests * 1000, ".2f")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["accuracy", "growth"])
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--trace", action="append", choices=TRACES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load", type=float, default=1.5, help="above 1, the fleet sets the pace")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", action="append", choices=CASES, help="for growth")
    parser.add_argument("--balancer", action="append", choices=BALANCERS, help="for growth")
    parser.add_argument("--laps", type=int, nargs="+", default=[1, 4], help="for growth")
    given = parser.parse_args()
    if given.part == "growth":
        cases = product(given.case or CASES, given.balancer or BALANCERS)
        rows = [growth(given.traces, case, balancer, given.laps) for case, balancer in cases]
        caption = "CPU milliseconds for each request, as Mooncake's conversations are repeated."
        print(markdown("Time to simulate", caption, rows))
    else:
        names = given.trace or list(TRACES)
        rows = list(accuracy(given.traces.absolute(), names, given.model, given.load, given.rounds))
        print(markdown(given.model, f"One worker in each pool, at {given.load:.0%} load.", rows))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
