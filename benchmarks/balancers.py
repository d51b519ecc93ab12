"""Our balancers beside the usual ones, in a simulated fleet of DeepSeek-V4.1's speeds.

python -m benchmarks.balancers TRACES
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.report import Figure, Row, markdown
from benchmarks.tools import progress
from rorqual.tools.plan.profile import V41
from rorqual.tools.simulator.baselines import BALANCERS
from rorqual.tools.simulator.demand import at_load, load_of
from rorqual.tools.simulator.outcome import simulate
from rorqual.tools.simulator.world import Setup
from rorqual.tools.traces.timeline import Timeline

TOKEN_BYTES = (890, 128 << 10)
# Copies for 64 + 64 workers, and the share of their requests that is run. After that share of
# WEKA's, too few of its conversations are left to keep up the load.
TRACES = {
    "mooncake_conversation.jsonl": (1, 1),
    "mooncake_synthetic.jsonl": (2, 1),
    "weka_agentic.jsonl.xz": (8, 0.35),
}


def compare(path: Path, setup: Setup, load: float, balancers: list[str]) -> Row:
    copies, share = TRACES[path.name]
    whole = at_load(
        Timeline.read(path).multiplied(max(copies * setup.decode // 64, 1)), setup, load
    )
    timeline = whole.first(round(len(whole.arrivals) * share))
    row: Row = {
        "Trace": path.name.partition(".")[0],
        "Bytes a token": Figure(setup.profile.token_bytes, ",.0f"),
        "Requests": Figure(len(timeline.arrivals), ","),
        "Load": Figure(load_of(timeline, setup), ".0%"),
    }
    for name in balancers:
        began = time.process_time()
        measures = simulate(timeline, replace(setup, balancer=name)).measures
        first, later = measures.first_token_seconds, measures.per_token_seconds
        row[name] = f"{first['p99']:.2f} s, {first['p50']:.2f} s, {later['p99'] * 1000:.1f} ms"
        progress(
            f"{row['Trace']}, {row['Bytes a token']} bytes, load {row['Load']}, {name}: "
            f"{row[name]}, {measures.hit_rate:.1%} hits; took {time.process_time() - began:.0f} s"
        )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, help="the folder that holds them")
    parser.add_argument("--trace", action="append", choices=TRACES)
    parser.add_argument("--balancer", action="append", choices=BALANCERS)
    parser.add_argument("--workers", type=int, default=64, help="in each pool")
    parser.add_argument("--load", type=float, default=0.8)
    given = parser.parse_args()
    fleet = Setup(prefill=given.workers, decode=given.workers)
    rows = [
        compare(
            given.traces / name,
            replace(fleet, profile=replace(V41, token_bytes=size)),
            given.load,
            given.balancer or list(BALANCERS),
        )
        for name in given.trace or TRACES
        for size in TOKEN_BYTES
    ]
    caption = "First-token time at the 99th and 50th percentiles, and per-token time at the 99th."
    print(markdown(f"Balancers at {given.workers} + {given.workers} workers", caption, rows))


if __name__ == "__main__":
    main()
