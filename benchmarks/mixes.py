"""GGUF files of llama.cpp's mixes, beside llama.cpp: perplexity, speed and memory, and the start.

Run it on an idle machine. The files are kept in `--folder` for the next run.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks import quality, server
from benchmarks.peers import IkLlamaCpp, LlamaCpp
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.tools import BenchmarkError, progress
from rorqual.backends.blocks import GGUF_TYPES
from rorqual.core.options import EngineOptions
from rorqual.models import Checkpoint, load_model
from rorqual.tools.bench.workloads import WORKLOADS
from rorqual.util import host

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RACED = ("Q4_K_M", "Q3_K_M", "IQ4_XS", "IQ2_XXS", "IQ2_M")
# Llama 3.2 3B's layers. The vocabulary is SmolLM2's, so the head is near its real share of eight.
HIDDEN, MLP, HEADS, KV_HEADS, HEAD = 3072, 8192, 24, 8, 128
LAYER = {
    "attn_q": (HEADS * HEAD, HIDDEN),
    "attn_k": (KV_HEADS * HEAD, HIDDEN),
    "attn_v": (KV_HEADS * HEAD, HIDDEN),
    "attn_output": (HIDDEN, HEADS * HEAD),
    "ffn_gate": (MLP, HIDDEN),
    "ffn_up": (MLP, HIDDEN),
    "ffn_down": (HIDDEN, MLP),
}
OPTIONS = ("--draft", "off", "--memory", "1GB", "--store", "none")
MB = 1e6


def perplexities(llama: LlamaCpp, given: argparse.Namespace) -> Iterator[Row]:
    """Quantise a real model in each mix, with an importance matrix from other text."""
    checkpoint = Checkpoint.open(given.model)
    checkpoint.fetch()
    whole = llama.convert(checkpoint, "F16", given.folder)
    if not (importance := whole.with_suffix(".imatrix.gguf")).exists():
        llama.measure_importance(whole, quality.CORPUS, importance, skipped=64, windows=8)
    for mix in given.mixes or llama.mixes():
        try:
            if not (file := whole.with_suffix(f".{mix}.gguf")).exists():
                llama.quantise(whole, file, mix, "--imatrix", importance)
        except BenchmarkError as error:  # Some mixes take only rows of certain lengths.
            progress(f"{mix}: {str(error).splitlines()[-2]}")
            continue
        opened = Checkpoint.open(str(file))
        windows = quality.read_windows(opened, quality.CORPUS, given.windows)
        ours = quality.perplexity(load_model(opened), EngineOptions(threads=llama.threads), windows)
        theirs = llama.perplexity(file, quality.CORPUS, given.windows)
        figures = {"Rorqual": Figure(ours, ".3f"), llama.name: Figure(theirs, ".3f")}
        yield {"Mix": mix, **figures, "Difference": Figure(ours / theirs - 1, "+.2%")}


def write_random(path: Path, mix: str, layers: int, llama: LlamaCpp) -> Path:
    """Write random blocks of the types that the quantiser would choose: its search takes hours."""
    if path.exists():
        return path
    real = gguf.GGUFReader(llama.convert(Checkpoint.open(REAL), "F16", path.parent))
    vocabulary = len(real.fields["tokenizer.ggml.tokens"].data)
    matrices = {"token_embd.weight": (vocabulary, HIDDEN)}
    matrices |= {f"blk.{i}.{name}.weight": s for i in range(layers) for name, s in LAYER.items()}
    norms = [f"blk.{i}.{kind}_norm.weight" for i in range(layers) for kind in ("attn", "ffn")]

    def begin(file: Path, types: dict[str, str]) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(file, "llama")
        for key, field in real.fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, field.contents(), *field.types)
        for key, value in {
            "block_count": layers,
            "context_length": 8192,
            "embedding_length": HIDDEN,
            "feed_forward_length": MLP,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
        }.items():
            writer.add_uint32(f"llama.{key}", value)
        writer.add_layer_norm_rms_eps(1e-5)
        for name in [*norms, "output_norm.weight"]:
            writer.add_tensor_info(name, (HIDDEN,), np.dtype("f4"), 4 * HIDDEN)
        for name, (rows, inputs) in matrices.items():
            kind = gguf.GGMLQuantizationType[types.get(name, "F16")]
            shape = gguf.quant_shape_to_byte_shape((rows, inputs), kind)
            writer.add_tensor_info(name, shape, np.dtype("u1"), rows * shape[1], kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        begin(empty := Path(scratch, "empty.gguf"), {}).close()
        os.truncate(empty, (1 << 26) + sum(2 * rows * inputs for rows, inputs in matrices.values()))
        types, random = llama.types_of(empty, mix), np.random.default_rng(0)
        writer = begin(draft := Path(scratch, "draft.gguf"), types)
        for _ in range(len(norms) + 1):
            writer.write_tensor_data(np.ones(HIDDEN, "f4"))
        for name, (rows, inputs) in matrices.items():
            kind = GGUF_TYPES[types[name]]
            size = rows * inputs // kind.weights * kind.dtype.itemsize
            data = random.bit_generator.random_raw(size // 8).view("u1")
            for field in {"scale", "min"}.intersection(kind.dtype.names):
                data.view(kind.dtype)[field] = 1e-4
            writer.write_tensor_data(data)
        writer.close()
        return draft.rename(path)


def races(llama: LlamaCpp, given: argparse.Namespace) -> Iterator[Row]:
    """Each round runs every engine once."""
    peers = [
        llama,
        *([IkLlamaCpp(given.ik_llama_cpp, llama.threads)] if given.ik_llama_cpp else []),
    ]
    options = [*OPTIONS, "--threads", str(llama.threads)]
    for mix in given.mixes or RACED:
        file = write_random(given.folder / f"random-{mix}.gguf", mix, 8, llama)
        with tempfile.TemporaryDirectory(dir=given.folder) as cache:
            with server.serve(str(file), options, Path(cache)):
                pass
            with server.serve(str(file), options, Path(cache)) as ours:
                for name in given.workloads:
                    workload, speeds = WORKLOADS[name], []
                    theirs: dict[str, list[float]] = {peer.name: [] for peer in peers}
                    ours.speed(WORKLOADS["decode"])
                    for _ in range(given.rounds):
                        speeds.append(ours.speed(workload))
                        for peer in peers:
                            theirs[peer.name].append(peer.speed(file, workload))
                    rounds = zip(speeds, *theirs.values(), strict=True)
                    rest = ours.peak_resident_bytes() - ours.kv_bytes() - file.stat().st_size
                    yield (
                        {"Mix": mix, "Workload": name, "Rorqual": Runs(speeds, ".1f")}
                        | {peer: Runs(each, ".1f") for peer, each in theirs.items()}
                        | {"To the best": Runs([own / max(rest) for own, *rest in rounds], ".2f")}
                        | {"Packed to the file": Figure(packed_share(file, cache), ".3f")}
                        | {"MB beyond the file and KV": Figure(rest / MB, ".0f")}
                    )


def packed_share(file: Path, cache: str) -> float:
    sizes = (each.stat().st_size for each in Path(cache).rglob("*") if each.is_file())
    return max(sizes) / file.stat().st_size


def read_through(file: Path) -> None:
    with file.open("rb") as stream:
        while stream.read(1 << 24):
            pass


def starts(llama: LlamaCpp, given: argparse.Namespace) -> Iterator[Row]:
    """Time a copy of a 10 GB file, a first start and later ones, with nothing left to write.

    The copy and the first start both find the file in the page cache.
    """
    file = write_random(given.folder / "random-large.gguf", "Q4_K_M", 164, llama)
    options = [*OPTIONS, "--threads", str(llama.threads)]
    seconds: dict[str, list[float]] = {"Copy": [], "First start": [], "Second start": []}
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
            read_through(file)
            os.sync()
            began = time.perf_counter()
            copy = shutil.copyfile(file, Path(scratch, "copy"))
            seconds["Copy"].append(time.perf_counter() - began)
            copy.unlink()
            read_through(file)
            for name in ("First start", "Second start"):
                os.sync()
                with server.serve(str(file), options, Path(scratch)) as ours:
                    seconds[name].append(ours.seconds_to_ready)
                    resident = ours.peak_resident_bytes()
    size = file.stat().st_size
    yield (
        {"GB": Figure(size / 1e9, ".1f")}
        | {name: Runs(each, ".1f") for name, each in seconds.items()}
        | {"Resident to the file": Figure(resident / size, ".3f")}
    )


PARTS = {"perplexity": perplexities, "speed": races, "start": starts}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mixes", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--ik-llama-cpp", type=Path)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--model", default=REAL, help="the one whose perplexity is measured")
    parser.add_argument("--mixes", nargs="+")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["prefill", "decode"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    given, rows = parser.parse_args(), []
    given.folder.mkdir(parents=True, exist_ok=True)
    for row in PARTS[given.part](LlamaCpp(given.llama_cpp, given.threads), given):
        rows.append(row)
        progress(" | ".join(map(str, row.values())))
    print(markdown(given.part.capitalize(), "Medians, ± half the range of the runs.", rows))


if __name__ == "__main__":
    main()
