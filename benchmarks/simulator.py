"""How well the simulator predicts a real fleet of two workers, and how long it takes itself.

python -m benchmarks.simulator accuracy TRACES
python -m benchmarks.simulator growth TRACES
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.report import Figure, Row, markdown
from benchmarks.server import HOST, serve
from benchmarks.tools import BenchmarkError, progress, run
from rorqual.plan.simulator.demand import at_load
from rorqual.plan.simulator.outcome import simulate
from rorqual.plan.simulator.world import Setup
from rorqual.traces.timeline import Timeline

WORKER = ["--threads", "1", "--draft", "off", "--memory", "2G"]
FLEET = ["--prefill", "1", "--decode", "1"]
# The requests that are run, and what their lengths are divided by.
TRACES = {"mooncake_conversation.jsonl": (40, 32), "weka_agentic.jsonl.xz": (40, 64)}
FITTED = {"azure_2023_code.csv": (60, 16)}
LOADS = (0.5, 1.5)  # Below 1 the trace sets the throughput, and above it the fleet does.


def rorqual(*words: object) -> Any:
    return json.loads(run(sys.executable, "-m", "rorqual", *words, "--json"))


def accuracy(traces: Path, names: list[str], model: str, runs: int) -> Iterator[Row]:
    """Step times come from `rorqual bench`, and the fleet's losses from a trace of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        bench, replayed = Path(scratch, "bench.json"), Path(scratch, "replayed.json")
        simulating = ["simulate", *FLEET, "--bench", bench]

        def part(name: str, load: float) -> list[object]:
            progress(f"Replaying {name} at {load:.0%}")
            requests, shrink = (TRACES | FITTED)[name]
            words = [traces / name, "--requests", requests, "--shrink", shrink]
            return [*words, "--speed", load / rorqual(*simulating, *words)["load"]]

        def replay(words: list[object]) -> Any:
            real = rorqual("bench", f"http://{HOST}:{server.port}", "--trace", *words)
            if real["failed"]:
                raise BenchmarkError(f"requests failed: {real['failures']}")
            return real

        bench.write_text(json.dumps(rorqual("bench", model, *WORKER, "--runs", runs)))
        with serve(model, FLEET + WORKER, Path(scratch), "fleet") as server:
            replayed.write_text(json.dumps(replay(words := part(*FITTED, 0.8))))
            fitted = rorqual(*simulating, *words, "--fit", replayed)
            losses = ["--slowdown", fitted["slowdown"], "--overhead", fitted["overhead_seconds"]]
            progress("Fitted: {} {:.2f} {} {:.4f}".format(*losses))
            for name, load in product(names, LOADS):
                predicted = rorqual(*simulating, *(words := part(name, load)), *losses)
                label: Row = {"Trace": name.partition(".")[0], "Load": Figure(load, ".0%")}
                yield label | beside(replay(words), predicted)


def beside(real: dict[str, Any], predicted: dict[str, Any]) -> Row:
    def pair(one: float, other: float, style: str) -> str:
        return f"{one:{style}}, {other:{style}} ({other / one - 1:+.0%})"

    both = real, predicted
    return {
        "Output tokens/s": pair(*(each["output_tokens_per_second"] for each in both), ".1f"),
        "Median first token, s": pair(
            *(each["first_token_seconds"]["p50"] for each in both), ".3f"
        ),
        "Median per token, s": pair(*(each["per_token_seconds"]["p50"] for each in both), ".4f"),
        "Hit rate": ", ".join(f"{each['hit_rate']:.1%}" for each in both),
    }


def growth(traces: Path) -> Iterator[Row]:
    setup = Setup(prefill=64, decode=64)
    whole = Timeline.read(traces / "mooncake_conversation.jsonl")
    for share in (1 / 8, 1 / 4, 1 / 2, 1):
        timeline = at_load(whole.first(requests := round(len(whole.arrivals) * share)), setup, 0.8)
        began = time.process_time()
        simulate(timeline, setup)
        seconds = time.process_time() - began
        yield {
            "Requests": Figure(requests, ","),
            "CPU seconds": Figure(seconds, ".1f"),
            "For each, ms": Figure(seconds / requests * 1000, ".2f"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["accuracy", "growth"])
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--trace", action="append", choices=TRACES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3, help="of each workload that calibrates")
    given = parser.parse_args()
    if given.part == "growth":
        caption = "Mooncake's conversations, on 64 + 64 workers at 80% load."
        print(markdown("Time to simulate", caption, list(growth(given.traces))))
    else:
        names = given.trace or list(TRACES)
        rows = list(accuracy(given.traces.absolute(), names, given.model, given.runs))
        print(markdown(given.model, "Measured, and then predicted.", rows))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
