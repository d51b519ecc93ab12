"""How much of the model each format keeps, beside llama.cpp's."""

from collections.abc import Iterator

from benchmarks.bench import (
    GGUF_KINDS,
    MB,
    WARM_UP,
    Bench,
    packed_bytes,
    temporary_cache,
)
from benchmarks.quality import Sample, perplexity, read_windows
from benchmarks.report import Figure, Row, Runs
from rorqual.core.options import EngineOptions
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import WORKLOADS


def quality(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Mean KL from transformers in float32, and the size of the weights."""
    sample = Sample(checkpoint, bench.corpus, bench.windows)
    theirs = {}
    for weights in bench.weights if bench.peers else ():
        gguf = bench.gguf(checkpoint, GGUF_KINDS[weights])
        theirs[weights] = bench.peers[0].mean_kl(gguf, sample), gguf.stat().st_size
    for weights, kv in [
        ("stored", "f16"),
        *((each, "k16v8") for each in bench.weights),
        ("q8", "f16"),
        ("q8", "q8"),
    ]:
        options = EngineOptions(weights=weights, kv=kv, threads=bench.threads, isa=bench.isa)
        with temporary_cache() as cache:
            kl, size = sample.mean_kl(options), packed_bytes(cache)
        peer = theirs.get(weights)
        yield {
            "Weights": weights,
            "KV": kv,
            "Mean KL": Figure(kl, ".4g"),
            "MB": Figure(size / MB, ".1f"),
            "llama.cpp's KL": Figure(peer[0], ".4g") if peer else "-",
            "KL to it": Figure(kl / peer[0], ".2f") if peer else "-",
            "Size to it": Figure(size / peer[1], ".3f") if peer else "-",
        }


def gguf(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """One Q4_K_M file that llama.cpp made, run by both: perplexity, size and tokens a second."""
    for peer in bench.peers[:1]:
        file = bench.gguf(checkpoint, "Q4_K_M")
        opened = Checkpoint.open(str(file))
        windows = read_windows(opened, bench.corpus, bench.windows)
        with temporary_cache() as cache:
            options = EngineOptions(threads=bench.threads, isa=bench.isa)
            ours, size = perplexity(load_model(opened), options, windows), packed_bytes(cache)
        theirs = peer.perplexity(file, bench.corpus, bench.windows)
        row: Row = {
            "Perplexity": Figure(ours, ".3f"),
            "llama.cpp's": Figure(theirs, ".3f"),
            "Ratio": Figure(ours / theirs, ".4f"),
            "Size to the file": Figure(size / file.stat().st_size, ".3f"),
        }
        with bench.serve(opened, "none", "stored") as server:
            server.speed(WARM_UP)
            for name in ("prefill", "decode"):
                turns = [
                    (server.speed(WORKLOADS[name]), peer.speed(file, WORKLOADS[name]))
                    for _ in range(bench.pairs)
                ]
                row[name.capitalize()] = Runs([ours for ours, _ in turns], ".1f")
                row[f"llama.cpp's {name}"] = Runs([theirs for _, theirs in turns], ".1f")
        yield row
