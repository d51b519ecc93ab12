"""The parts of the method. Each measures one model, and gives the rows of its table."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.limits import Limits
from benchmarks.peers import LlamaCpp
from benchmarks.quality import Sample
from benchmarks.report import Figure, Row, Runs
from benchmarks.restart import Restart
from benchmarks.server import Server, serve
from benchmarks.tools import progress
from benchmarks.workloads import WORKLOADS, Workload
from rorqual.host import cache_folder
from rorqual.models import load_model
from rorqual.models.checkpoint import Checkpoint
from rorqual.options import EngineOptions, Isa

MB = 10**6
MEMORY_ALLOWANCE = 300 * MB  # Beyond packed weights and KV.
WARM_UP = Workload(prompt=256, generated=8)


@dataclass(kw_only=True)
class Bench:
    peers: list[LlamaCpp]
    workloads: list[str]
    pairs: int
    threads: int
    isa: Isa | None
    corpus: Path
    windows: int

    @cached_property
    def limits(self) -> Limits:
        return Limits.measure(self.threads)

    def speed(self, checkpoint: Checkpoint) -> Iterator[Row]:
        """Tokens a second with 8-bit weights: medians, ± half the range of the runs."""
        model = load_model(checkpoint)
        peers = {peer.name: partial(peer.speed, self._gguf(checkpoint)) for peer in self.peers}
        with _scratch_folder() as store, self._serve(checkpoint, store) as server:
            progress(server.summary)
            engines = {"Rorqual": server.speed, **peers}
            for name in self.workloads:
                workload = WORKLOADS[name]
                limit = self.limits.speed(model, workload)
                server.speed(WARM_UP)
                runs: dict[str, list[float]] = {engine: [] for engine in engines}
                for pair in range(self.pairs):
                    # Turn about, so that a machine that drifts favours nobody.
                    for engine in reversed(engines) if pair % 2 else engines:
                        runs[engine].append(engines[engine](workload))
                    latest = ", ".join(f"{engine} {runs[engine][-1]:.1f}" for engine in engines)
                    progress(f"{name} {pair + 1}/{self.pairs}: {latest}")
                row: Row = {"Workload": name} | {e: Runs(runs[e], ".1f") for e in engines}
                for peer in peers:
                    ratios = [a / b for a, b in zip(runs["Rorqual"], runs[peer], strict=True)]
                    row[f"Ratio to {peer}"] = Runs(ratios, ".2f")
                share = median(runs["Rorqual"]) / limit
                yield row | {"Limit": Figure(limit, ".0f"), "Share of limit": Figure(share, ".0%")}

    def footprint(self, checkpoint: Checkpoint) -> Iterator[Row]:
        """Seconds until /health answers, and peak resident MB over one run of each workload."""
        load_model(checkpoint)  # Downloading is no part of a start.
        with tempfile.TemporaryDirectory() as scratch:
            starts = []
            for _ in range(1 + self.pairs):
                with serve(checkpoint.name, self._options(), Path(scratch)) as server:
                    starts.append(server.seconds_to_ready)
            with serve(checkpoint.name, self._options(), Path(scratch)) as server:
                for name in self.workloads:
                    server.speed(WORKLOADS[name])
                kv = sum(server.metric(f"rorqual_kv_{kind}_bytes") for kind in ("active", "cached"))
                resident = server.peak_resident_bytes()
            weights = _packed_bytes(Path(scratch))
        yield {
            "First start": Figure(starts[0], ".2f"),
            "Later starts": Runs(starts[1:], ".2f"),
            "Resident": Figure(resident / MB, ".0f"),
            "Packed weights": Figure(weights / MB, ".0f"),
            "KV in use": Figure(kv / MB, ".0f"),
            "The rest": Figure((resident - weights - kv) / MB, ".0f"),
            "Allowed": Figure(MEMORY_ALLOWANCE / MB, ".0f"),
        }

    def restart(self, checkpoint: Checkpoint) -> Iterator[Row]:
        """Seconds to the first token of a 32-token turn that follows 4,096 tokens of history."""
        restart = Restart()
        for _ in range(self.pairs):
            with _scratch_folder() as folder:
                restart.run_rorqual(partial(self._serve, checkpoint, folder), folder)
                for peer in self.peers[:1]:
                    restart.run_llama_cpp(peer.server_command(self._gguf(checkpoint)), folder)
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

    def writing(self, checkpoint: Checkpoint) -> Iterator[Row]:
        """Tokens a second with the store and without, and the share of the CPU that it takes."""
        workloads = {"prefill": Workload(1024), "decode": Workload(8, generated=512)}
        with (
            _scratch_folder() as folder,
            self._serve(checkpoint, folder) as on,
            self._serve(checkpoint, "none") as off,
        ):
            servers = {"Store": on, "No store": off}
            for name, workload in workloads.items():
                runs: dict[str, list[float]] = {label: [] for label in servers}
                cpu = dict.fromkeys(servers, 0.0)
                for server in servers.values():
                    server.speed(WARM_UP)
                for pair in range(self.pairs):
                    for label in reversed(servers) if pair % 2 else servers:
                        cpu[label] -= servers[label].front_cpu_seconds()
                        runs[label].append(servers[label].speed(workload))
                        time.sleep(0.5)  # The last write counts, and must not fall on the other.
                        cpu[label] += servers[label].front_cpu_seconds()
                ratios = [a / b for a, b in zip(*runs.values(), strict=True)]
                busy = sum((workload.generated or workload.prompt) / run for run in runs["Store"])
                share = (cpu["Store"] - cpu["No store"]) / (busy * self.threads)
                yield (
                    {"Workload": name}
                    | {label: Runs(values, ".1f") for label, values in runs.items()}
                    | {"Ratio": Runs(ratios, ".3f"), "CPU for writing": Figure(share, ".1%")}
                )

    def quality(self, checkpoint: Checkpoint) -> Iterator[Row]:
        """Mean KL from transformers in float32, and the size of the weights."""
        sample = Sample(checkpoint, self.corpus, self.windows)
        results = {}
        for weights in ("stored", "q8"):
            options = EngineOptions(weights=weights, threads=self.threads, isa=self.isa)
            with temporary_cache() as cache:
                results[f"Rorqual {weights}"] = sample.mean_kl(options), _packed_bytes(cache)
        if self.peers:
            gguf = self._gguf(checkpoint)
            results["llama.cpp Q8_0"] = self.peers[0].mean_kl(gguf, sample), gguf.stat().st_size
        for name, (kl, size) in results.items():
            row: Row = {"Weights": name, "Mean KL": Figure(kl, ".4g")}
            row["MB"] = Figure(size / MB, ".1f")
            if peer := results.get("llama.cpp Q8_0"):
                row["KL to Q8_0"] = Figure(kl / peer[0], ".2f")
                row["Size to Q8_0"] = Figure(size / peer[1], ".3f")
            yield row

    def _serve(self, checkpoint: Checkpoint, store: Path | str) -> AbstractContextManager[Server]:
        return serve(checkpoint.name, [*self._options(), "--store", str(store)], cache_folder())

    def _options(self) -> list[str]:
        isa = ["--isa", self.isa] if self.isa else []
        return ["--weights", "q8", "--threads", str(self.threads), *isa]

    def _gguf(self, checkpoint: Checkpoint) -> Path:
        """All peers run the file that llama.cpp makes."""
        return self.peers[0].convert(checkpoint, cache_folder() / "benchmarks")


@contextmanager
def temporary_cache() -> Iterator[Path]:
    """An empty cache for engines in this process, so that it holds only what they pack."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, RORQUAL_CACHE=folder):
        yield Path(folder)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """On the disk that a store is on by default. The system's temporary folder may be in memory."""
    (parent := cache_folder() / "benchmarks").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def _packed_bytes(cache: Path) -> int:
    return sum(file.stat().st_size for file in (cache / "weights").iterdir())
