"""What the store gains after a restart, and what writing it costs."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import (
    WARM_UP,
    Bench,
    scratch_folder,
)
from benchmarks.report import Figure, Row, Runs
from benchmarks.restart import Restart
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import Workload


def restart(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Seconds to the first token of a 32-token turn that follows 4,096 tokens of history."""
    restart = Restart()
    for _ in range(bench.pairs):
        with scratch_folder() as folder:
            restart.run_rorqual(partial(bench.serve, checkpoint, folder), folder)
            for peer in bench.peers[:1]:
                restart.run_llama_cpp(peer.server_command(bench.gguf(checkpoint)), folder)
    seconds = restart.seconds
    seconds["limit"] = [a + b for a, b in zip(seconds["read"], seconds["turn"], strict=True)]
    steps = {
        "restart": "Rorqual after a restart",
        "read": "Reading the records alone",
        "turn": "The turn alone, with its history in memory",
        "limit": "The limit: those two together",
        "cold": "Rorqual with an empty store",
        "peer cold": "llama-server after a restart",
        "peer restart": "llama-server, with its slot saved and restored by the client",
    }
    for step, title in steps.items():
        if runs := seconds[step]:
            ratios = [ours / run for ours, run in zip(seconds["restart"], runs, strict=True)]
            yield {
                "Step": title,
                "Seconds": Runs(runs, ".3f"),
                "Restart ÷ it": Runs(ratios, ".3f"),
            }


def writing(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Tokens a second with the store and without, and the share of the CPU that it takes."""
    workloads = {"prefill": Workload(1024), "decode": Workload(8, generated=512)}
    with (
        scratch_folder() as folder,
        bench.serve(checkpoint, folder) as on,
        bench.serve(checkpoint, "none") as off,
    ):
        servers = {"Store": on, "No store": off}
        for name, workload in workloads.items():
            runs: dict[str, list[float]] = {label: [] for label in servers}
            cpu = dict.fromkeys(servers, 0.0)
            for server in servers.values():
                server.speed(WARM_UP)
            for pair in range(bench.pairs):
                for label in reversed(servers) if pair % 2 else servers:
                    cpu[label] -= servers[label].front_cpu_seconds()
                    runs[label].append(servers[label].speed(workload))
                    time.sleep(0.5)  # The last write counts, and must not fall on the other.
                    cpu[label] += servers[label].front_cpu_seconds()
            ratios = [a / b for a, b in zip(*runs.values(), strict=True)]
            busy = sum((workload.generated or workload.prompt) / run for run in runs["Store"])
            share = (cpu["Store"] - cpu["No store"]) / (busy * bench.threads)
            yield (
                {"Workload": name}
                | {label: Runs(values, ".1f") for label, values in runs.items()}
                | {"Ratio": Runs(ratios, ".3f"), "CPU for writing": Figure(share, ".1%")}
            )
