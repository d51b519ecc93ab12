"""What a server costs before it computes anything: start-up time and memory."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import (
    MB,
    Bench,
    packed_bytes,
)
from benchmarks.report import Figure, Row, Runs
from benchmarks.server import serve
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import WORKLOADS

MEMORY_ALLOWANCE = 300 * MB  # Beyond packed weights and KV.


def footprint(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Seconds until /health answers, and peak resident MB over one run of each workload."""
    load_model(checkpoint)  # Downloading is no part of a start.
    with tempfile.TemporaryDirectory() as scratch:
        starts = []
        for _ in range(1 + bench.pairs):
            with serve(checkpoint.name, bench.options(), Path(scratch)) as server:
                starts.append(server.seconds_to_ready)
        with serve(checkpoint.name, bench.options(), Path(scratch)) as server:
            for name in bench.workloads or WORKLOADS:
                server.speed(WORKLOADS[name])
            kv = server.kv_bytes()
            resident = server.peak_resident_bytes()
        # With records in its store, a server readies some memory for the first hit.
        with serve(checkpoint.name, bench.options(), Path(scratch)) as server:
            idle = server.peak_resident_bytes()
        weights = packed_bytes(Path(scratch))
    yield {
        "First start": Figure(starts[0], ".2f"),
        "Later starts": Runs(starts[1:], ".2f"),
        "Resident": Figure(resident / MB, ".0f"),
        "Packed weights": Figure(weights / MB, ".0f"),
        "KV in use": Figure(kv / MB, ".0f"),
        "The rest": Figure((resident - weights - kv) / MB, ".0f"),
        "The rest, idle after a restart": Figure((idle - weights) / MB, ".0f"),
        "Allowed": Figure(MEMORY_ALLOWANCE / MB, ".0f"),
    }
