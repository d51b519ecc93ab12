"""Measure Rorqual beside its peers and this machine's limits. Run it on an idle machine."""

import argparse
import json
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from benchmarks.bench import GGUF_KINDS, Bench
from benchmarks.parts.context import context, drift
from benchmarks.parts.embeddings import E5, MINILM, embeddings, indexing
from benchmarks.parts.footprint import footprint
from benchmarks.parts.load import interference, scaling
from benchmarks.parts.models import soak, swap
from benchmarks.parts.pipeline import pipeline
from benchmarks.parts.quality import gguf, quality
from benchmarks.parts.speed import speed
from benchmarks.parts.store import restart, writing
from benchmarks.peers import IkLlamaCpp, LlamaCpp, OpenVino
from benchmarks.quality import CORPUS
from benchmarks.report import Figure, Row, markdown
from benchmarks.tools import BenchmarkError, progress, run
from rorqual.core.errors import RorqualError
from rorqual.core.options import Isa
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.workloads import WORKLOADS
from rorqual.util.host import usable_cores

SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# With the models that each measures unless others are named. Quality comes last, because it leaves
# PyTorch's threads and memory in this process.
PARTS = {
    speed: [SMALL, LARGE, MOE],
    context: [MOE],
    interference: [SMALL],
    scaling: [SMALL, MOE],
    footprint: [SMALL, MOE],
    pipeline: [SMALL],
    restart: [SMALL],
    writing: [SMALL],
    swap: [SMALL],
    soak: [SMALL],
    embeddings: [MINILM, E5],
    indexing: [SMALL],
    gguf: [SMALL, MOE],
    drift: [MOE],
    quality: [SMALL, LARGE, MOE],
}
NAMES = ["limits", *(part.__name__ for part in PARTS)]


def parse_arguments() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", type=Path, metavar="DIR", help="holds llama.cpp's source/ and build/bin/")
    add("--ik-llama-cpp", type=Path, metavar="DIR", help="holds ik_llama.cpp's build/bin/")
    add("--openvino", type=Path, metavar="PYTHON", help="of an environment with openvino-genai")
    add("--embedders", type=Path, metavar="PYTHON", help="with sentence-transformers, onnxruntime")
    add("--parts", nargs="+", choices=NAMES, default=NAMES)
    add("--models", nargs="+", metavar="MODEL", help="hub names or folders")
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--weights", nargs="+", choices=GGUF_KINDS, default=list(GGUF_KINDS))
    add("--pairs", type=count, default=7, help="timed runs of each engine (default: 7)")
    add("--threads", type=count, default=usable_cores(), help="for every engine")
    add("--isa", choices=get_args(Isa), help="Rorqual's kernels (default: the best)")
    add("--corpus", type=Path, default=CORPUS, metavar="FILE", help="text for quality and passages")
    add("--windows", type=count, default=8, help="of 512 tokens, for quality (default: 8)")
    add("--json", type=Path, metavar="FILE", help="also write the figures of every run here")
    arguments = parser.parse_args()
    if (arguments.ik_llama_cpp or arguments.openvino) and not arguments.llama_cpp:
        parser.error("the other peers need --llama-cpp, which converts the models")
    if {"quality", "drift", "gguf", "embeddings", "indexing"} & {
        *arguments.parts
    } and not arguments.corpus.is_file():
        parser.error(f"there is no {arguments.corpus}: give WikiText-2's test text as --corpus")
    return arguments


def describe_machine(bench: Bench) -> Row:
    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    features = sorted(set(re.findall(r"\b(avx2|avx512f|avx512_vnni|avx_vnni|asimddp)\b", cpuinfo)))
    try:
        commit = run("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty").strip()
    except BenchmarkError:
        commit = version("rorqual")
    return {
        "CPU": f"{name[1] if name else platform.machine()} ({', '.join(features)})",
        "Threads": str(bench.threads),
        "Load before": f"{os.getloadavg()[0]:.1f}",  # A busy core ruins the peers' figures most.
        "Rorqual": f"{commit}, {bench.isa or 'best'} kernels",
        **{peer.name: peer.version() for peer in (*bench.peers, bench.openvino) if peer},
        "transformers": version("transformers"),
    }


def main() -> None:
    arguments = parse_arguments()
    folders = {LlamaCpp: arguments.llama_cpp, IkLlamaCpp: arguments.ik_llama_cpp}
    bench = Bench(
        peers=[peer(folder, arguments.threads) for peer, folder in folders.items() if folder],
        openvino=arguments.openvino and OpenVino(arguments.openvino, arguments.threads),
        embedders=arguments.embedders and arguments.embedders.absolute(),
        weights=arguments.weights,
        workloads=arguments.workloads,
        pairs=arguments.pairs,
        threads=arguments.threads,
        isa=arguments.isa,
        corpus=arguments.corpus,
        windows=arguments.windows,
    )
    tables: dict[str, list[Row]] = {}

    def show(part: str, caption: str, rows: list[Row]) -> None:
        print(markdown(part.capitalize(), caption, rows), flush=True)
        tables[part] = rows
        if arguments.json:
            arguments.json.write_text(json.dumps(tables, indent=1, default=lambda x: x.value))

    show("machine", "What was measured.", [describe_machine(bench)])
    if "limits" in arguments.parts:
        limits = {
            name: Figure(value / 1e9, ".1f")
            for name, value in vars(Roofline.measure(bench.threads)).items()
        }
        show("limits", "GB read a second, and G operations a second.", [limits])
    for part, models in PARTS.items():
        if part.__name__ in arguments.parts:
            rows = []
            for checkpoint in map(Checkpoint.open, arguments.models or models):
                progress(f"Measuring the {part.__name__} of {checkpoint.name}")
                rows += [
                    {"Model": Path(checkpoint.name).name} | row for row in part(bench, checkpoint)
                ]
            if rows:
                show(part.__name__, part.__doc__, rows)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(str(error))
