"""Two stages of a pipeline, against one process with as many threads as both."""

from collections.abc import Iterator

import psutil

from benchmarks.bench import MB, Bench
from benchmarks.report import Figure, Row, Runs
from benchmarks.server import Server, serve
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import WORKLOADS, Workload
from rorqual.util.host import cache_folder

USUAL = {"16 streams": Workload(8, generated=32, streams=16), "prefill": WORKLOADS["prefill"]}


def pipeline(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Tokens a second, and the share of one process's resident weights that each stage has."""
    options = [*bench.options(), "--store", "none", "--memory", "1G"]
    with (
        serve(checkpoint.name, options, cache_folder()) as one,
        serve(checkpoint.name, [*options, "--pipeline-parallel", "2"], cache_folder()) as two,
    ):
        named = {name: WORKLOADS[name] for name in bench.workloads or ()}
        for name, workload in (named or USUAL).items():
            runs: dict[bool, list[float]] = {False: [], True: []}
            for pair in range(1 + bench.pairs):  # The first warms up.
                for staged in (True, False) if pair % 2 else (False, True):
                    runs[staged].append((two if staged else one).speed(workload))
            whole, stages = runs[False][1:], runs[True][1:]
            [weights], held = _resident_weights(one), _resident_weights(two)
            yield {
                "Workload": name,
                "One process": Runs(whole, ".1f"),
                "Two stages": Runs(stages, ".1f"),
                "Ratio": Runs([b / a for a, b in zip(whole, stages, strict=True)], ".2f"),
                "Weights, MB": Figure(weights / MB, ".0f"),
                **{f"Stage {i}": Figure(size / weights, ".0%") for i, size in enumerate(held)},
            }


def _resident_weights(server: Server) -> list[int]:
    """The bytes of packed weights that are in memory, for each process that has any."""
    root, folder = psutil.Process(server.process.pid), str(cache_folder() / "weights")
    sizes = [
        sum(each.rss for each in process.memory_maps() if each.path.startswith(folder))
        for process in (root, *root.children())
    ]
    return [size for size in sizes if size]
