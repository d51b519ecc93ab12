"""Embedding passages: Rorqual and its peers turn about, and Rorqual again after a restart."""

import asyncio
import base64
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.bench import Bench, scratch_folder
from benchmarks.report import Figure, Row, Runs
from benchmarks.server import Server, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import Workload
from rorqual.util.host import cache_folder

PASSAGES, WORDS = 256, 100
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
ONNX = {MINILM: "Xenova/all-MiniLM-L6-v2"}
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
REFERENCE, RESTARTED = "sentence-transformers", "Rorqual, after a restart"

Run = Callable[[], tuple[float, np.ndarray | None]]  # It gives its seconds, and any vectors.


def embeddings(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Passages of 100 words a second, and their vectors' least cosine with the reference's."""
    load_model(checkpoint)  # The peers read its files too.
    texts = _passages(bench)
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        ours = _Rorqual(bench, checkpoint, folder / "store", texts)
        engines: dict[str, Run] = {"Rorqual": ours.first_time, RESTARTED: ours.again}
        engines |= _llama_cpp(bench, checkpoint, ours.count_tokens())
        if bench.embedders:
            (passages := folder / "passages.json").write_text(json.dumps(texts))
            driven = partial(_driven, bench, checkpoint, passages)
            engines[REFERENCE] = stack.enter_context(driven())
            for kind, file in ONNX_FILES.items() if checkpoint.name in ONNX else ():
                onnx = hf_hub_download(ONNX[checkpoint.name], file)
                engines[f"ONNX Runtime, {kind}"] = stack.enter_context(driven(onnx))
        seconds, vectors = {name: [] for name in engines}, {}
        for pair in range(bench.pairs):
            # Turn about, so that a machine that drifts favours nobody.
            for name in sorted(engines, key=lambda name: pair % 2 and "Rorqual" in name):
                taken, vectors[name] = engines[name]()
                seconds[name].append(taken)
            progress(", ".join(f"{name} {runs[-1]:.3f} s" for name, runs in seconds.items()))
    for name, runs in seconds.items():
        ratios = [first / run for first, run in zip(seconds["Rorqual"], runs, strict=True)]
        yield {
            "Engine": name,
            "Passages a second": Runs([PASSAGES / run for run in runs], ".1f"),
            "To Rorqual": Runs(ratios, ".2f"),
            "Least cosine": _least_cosine(vectors[name], vectors.get(REFERENCE)),
        }


def indexing(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Milliseconds that a chat model's stream and a query wait, alone and while passages run."""

    def embed(texts: list[str]) -> float:
        body = {"model": "embedder", "input": texts, "cache_salt": os.urandom(8).hex()}
        began = time.perf_counter()
        server.post("/v1/embeddings", body)
        return 1000 * (time.perf_counter() - began)

    def stream() -> list[float]:
        arrivals = asyncio.run(server.stream(Workload(8, generated=12), model="chat"))
        return [1000 * (later[0] - earlier[0]) for earlier, later in pairwise(arrivals)]

    models = [f"chat={checkpoint.name}", f"embedder={MINILM}"]
    options = ["--threads", str(bench.threads), "--draft", "off"]
    query, texts = ["What do blue whales eat?"], _passages(bench)
    with (
        scratch_folder() as store,
        serve(models, [*options, "--store", str(store)], cache_folder()) as server,
        ThreadPoolExecutor(1) as background,
    ):
        embed(query), stream()
        for is_busy in (False, True):
            gaps, queries = [], []
            for _ in range(bench.pairs):
                corpus = background.submit(embed, texts) if is_busy else None
                time.sleep(0.3)
                gaps += stream()
                queries.append(embed(query))
                if corpus and corpus.done():
                    raise BenchmarkError("the passages ended before the stream and the query did")
                if corpus:
                    corpus.result()
            yield {
                "Beside": "passages" if is_busy else "nothing",
                "Median gap": Figure(median(gaps), ".0f"),
                "Longest gap": Figure(max(gaps), ".0f"),
                "Query": Runs(queries, ".0f"),
            }


def _passages(bench: Bench) -> list[str]:
    words = bench.corpus.read_text().replace("<unk>", "").replace("@", "").split()
    return [" ".join(words[at : at + WORDS]) for at in range(0, PASSAGES * WORDS, WORDS)]


class _Rorqual:
    """Each run has a server of its own, with default options, and one request for all passages."""

    def __init__(self, bench: Bench, checkpoint: Checkpoint, store: Path, texts: list[str]) -> None:
        isa = ["--isa", bench.isa] if bench.isa else []
        options = ["--threads", str(bench.threads), "--store", str(store), *isa]
        self._serve = partial(serve, checkpoint.name, options, cache_folder())
        self._texts, self._salt = texts, ""

    def count_tokens(self) -> int:
        with self._serve() as server:
            return sum(server.post("/tokenize", {"prompt": text})["count"] for text in self._texts)

    def first_time(self) -> tuple[float, np.ndarray]:
        self._salt = os.urandom(8).hex()
        return self._run(cached=False)

    def again(self) -> tuple[float, np.ndarray]:
        return self._run(cached=True)

    def _run(self, cached: bool) -> tuple[float, np.ndarray]:
        with self._serve() as server:
            self._embed(server, self._texts[:8], os.urandom(8).hex())
            began = time.perf_counter()
            usage, vectors = self._embed(server, self._texts, self._salt)
            seconds = time.perf_counter() - began
        if usage["prompt_tokens_details"]["cached_tokens"] != cached * usage["prompt_tokens"]:
            raise BenchmarkError(f"the passages were not served as meant: {usage}")
        return seconds, vectors

    def _embed(self, server: Server, texts: list[str], salt: str) -> tuple[dict, np.ndarray]:
        body = {"input": texts, "encoding_format": "base64", "cache_salt": salt}  # As SDKs ask.
        answer = server.post("/v1/embeddings", body)
        rows = [base64.b64decode(each["embedding"]) for each in answer["data"]]
        return answer["usage"], np.array([np.frombuffer(row, "<f4") for row in rows])


def _llama_cpp(bench: Bench, checkpoint: Checkpoint, tokens: int) -> dict[str, Run]:
    """Its own tool, in its quickest setting, on token ids of the mean length."""
    if not bench.peers:
        return {}
    peer, length = bench.peers[0], round(tokens / PASSAGES)
    settings = [(bench.gguf(checkpoint, kind), on) for kind in ("Q8_0", "F16") for on in (0, 1)]
    gguf, flash = max(settings, key=lambda each: peer.embedding_speed(*each, length, 16))
    progress(f"{peer.name} is quickest with {gguf.name} and -fa {flash}, on {length} tokens")
    return {peer.name: lambda: (tokens / peer.embedding_speed(gguf, flash, length, 64), None)}


@contextmanager
def _driven(bench: Bench, checkpoint: Checkpoint, passages: Path, *onnx: str) -> Iterator[Run]:
    driver, out = Path(__file__).parents[1] / "embedding_driver.py", passages.with_name("out.npy")
    command = [bench.embedders, driver, checkpoint.folder, str(bench.threads), passages, *onnx]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env=env, **pipes) as process:

        def read(word: str) -> str:
            for line in process.stdout:
                if line.startswith(f"{word} "):
                    return line.split()[1]
            raise BenchmarkError(f"{driver.name} failed on {checkpoint.name}")

        def run() -> tuple[float, np.ndarray]:
            print(out, file=process.stdin, flush=True)
            return float(read("seconds")), np.load(out)

        name = Path(*onnx).name or REFERENCE
        progress(f"{name} is quickest in batches of {read('batch')}")
        yield run


def _least_cosine(ours: np.ndarray | None, reference: np.ndarray | None) -> str:
    if ours is None or reference is None:
        return "-"
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(reference, axis=1)
    return f"{((ours * reference).sum(1) / lengths).min():.4f}"
