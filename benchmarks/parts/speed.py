"""Rorqual and its peers, turn about."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.bench import (
    GGUF_KINDS,
    WARM_UP,
    Bench,
    scratch_folder,
)
from benchmarks.quality import WINDOW
from benchmarks.report import Figure, Row, Runs
from benchmarks.tools import progress
from rorqual.core.options import EngineOptions
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.workloads import WORKLOADS

# The other models and formats are timed on the first two workloads only.
IN_FULL = ("HuggingFaceTB/SmolLM2-360M-Instruct", "q8")


def speed(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Tokens a second: medians, ± half the range. Ratios and shares are taken within each turn."""
    for weights in bench.weights:
        usual = WORKLOADS if (checkpoint.name, weights) == IN_FULL else ("prefill", "decode")
        with ExitStack() as stack:
            store = stack.enter_context(scratch_folder())
            server = stack.enter_context(bench.serve(checkpoint, store, weights))
            progress(server.summary)
            gguf = bench.gguf(checkpoint, GGUF_KINDS[weights]) if bench.peers else None
            engines = {"Rorqual": server.speed}
            if bench.openvino and checkpoint.config["model_type"] == "llama":  # It reads no other.
                engines[bench.openvino.name] = stack.enter_context(bench.openvino.running(gguf))
            for name in bench.workloads or usual:
                for peer in bench.peers:
                    is_long = WORKLOADS[name].prompt > WINDOW
                    kv = peer.try_caches(gguf, WORKLOADS[name])[1] if is_long else "f16"
                    engines[peer.name] = partial(peer.speed, gguf, kv=kv)
                server.speed(WARM_UP)
                row = _race(bench, engines, checkpoint, EngineOptions(weights=weights), name)
                yield {"Weights": weights, "Workload": name} | row


def _race(
    bench: Bench, engines: dict, checkpoint: Checkpoint, options: EngineOptions, name: str
) -> Row:
    model, workload = load_model(checkpoint), WORKLOADS[name]
    runs: dict[str, list[float]] = {engine: [] for engine in engines}
    limits = []
    for pair in range(bench.pairs):
        # Turn about, so that a machine that drifts favours nobody.
        for engine in reversed(engines) if pair % 2 else engines:
            if engine == "Rorqual":  # Neighbours on a shared host move the limit too.
                limits.append(Roofline.measure(bench.threads).speed(model, options, workload))
            runs[engine].append(engines[engine](workload))
        latest = ", ".join(f"{engine} {runs[engine][-1]:.1f}" for engine in engines)
        progress(f"{name} {pair + 1}/{bench.pairs}: {latest}, limit {limits[-1]:.0f}")

    def over(others: list[float]) -> list[float]:
        return [ours / other for ours, other in zip(runs["Rorqual"], others, strict=True)]

    peers = [peer.name for peer in (*bench.peers, bench.openvino) if peer]
    row: Row = {e: Runs(runs[e], ".1f") if e in runs else "-" for e in ("Rorqual", *peers)}
    if peers:
        best = max((runs[peer] for peer in peers if peer in runs), key=median)
        row["Ratio to the best"] = Runs(over(best), ".2f")
    return row | {
        "Limit": Figure(median(limits), ".0f"),
        "Share of limit": Figure(median(over(limits)), ".0%"),
    }
