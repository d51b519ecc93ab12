"""Speed and quality at 16,384 tokens, where an agent's conversation begins."""

import asyncio
import random
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache, partial
from itertools import product
from statistics import median

import numpy as np

from benchmarks.bench import WARM_UP, Bench, scratch_folder, temporary_cache
from benchmarks.peers import TRIAL, TURN, Conversation, LlamaCpp
from benchmarks.quality import WINDOW, Floats, kl, log_softmax, read_windows, with_outlying_keys
from benchmarks.report import Figure, Row, Runs
from benchmarks.server import TOKEN_IDS, Server
from benchmarks.tools import BenchmarkError, progress
from rorqual.backends.cpu import CpuBackend
from rorqual.backends.step import LogitsRequest, Step
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.timing import in_chunks
from rorqual.tools.bench.workloads import Workload, generation_speed

CONTEXT, GENERATED = 16_384, 32
PREFILL, DECODE = Workload(CONTEXT), Workload(CONTEXT, GENERATED)


def context(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Tokens a second at 16K. The peer, and its cache, are those that lead at 2,048 tokens.

    A cold prompt takes minutes, so each engine computes one. Our turns and decodes share it.
    """
    with scratch_folder() as store, bench.serve(checkpoint, store) as server:
        server.speed(WARM_UP)
        roofline = Roofline.measure(bench.threads)
        limit = partial(roofline.speed, load_model(checkpoint), EngineOptions(weights="q8"))
        prefill, turns, decodes = time_conversation(server, bench.pairs)
    turn_limit = TURN / (
        (CONTEXT + TURN) / limit(Workload(CONTEXT + TURN)) - CONTEXT / limit(PREFILL)
    )
    rows = [
        ("prefill-16k", [prefill], limit(PREFILL)),
        ("turn-16k", turns, turn_limit),
        ("decode-16k", decodes, limit(DECODE)),
    ]
    progress(f"Rorqual: {rows}")

    @cache
    def theirs(peer: LlamaCpp, kv: str, context: int) -> Conversation:
        speeds = peer.conversation(bench.gguf(checkpoint), context, GENERATED, kv)
        progress(f"{peer.name} with {kv} at {context}: {speeds}")
        return speeds

    trials = {}
    for setting in product(bench.peers, ("f16", "q8_0")):
        with suppress(BenchmarkError):  # llama.cpp aborts with 8 bits on some models.
            trials[setting] = theirs(*setting, TRIAL)
    for index, (name, speeds, most) in enumerate(rows):
        row: Row = {"Workload": name, "Rorqual": Runs(speeds, ".1f"), "Peer": "-", "Ratio": "-"}
        if trials:
            peer, kv = max(trials, key=lambda setting: trials[setting][index])
            speed = theirs(peer, kv, CONTEXT)[index]
            row["Peer"] = f"{speed:.1f} ({peer.name}, {kv})"
            row["Ratio"] = Figure(median(speeds) / speed, ".2f")
        yield row | {"Share of limit": Figure(median(speeds) / most, ".0%")}


def time_conversation(server: Server, turns: int) -> tuple[float, list[float], list[float]]:
    """The speeds of a cold prompt, of turns that follow it, and of their replies."""
    history, salt = random.choices(TOKEN_IDS, k=CONTEXT), secrets.token_hex()
    prefills, decodes = [], []
    for cached in [0] + [CONTEXT] * turns:
        prompt = history + random.sample(TOKEN_IDS, TURN if cached else 0)
        workload = Workload(len(prompt), GENERATED if cached else 0)
        sent = time.perf_counter()
        reply = asyncio.run(server.stream(workload, cached, prompt=prompt, cache_salt=salt))
        prefills.append((len(prompt) - cached) / (reply[0][0] - sent))
        decodes += [generation_speed([reply])] if cached else []
    return prefills[0], prefills[1:], decodes


def drift(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Mean KL over the last 512 of 16,384 tokens, from the stored weights with an f16 cache."""
    tokens = np.ravel(read_windows(checkpoint, bench.corpus, CONTEXT // WINDOW)).tolist()

    def predict(checkpoint: Checkpoint, **formats: str) -> Floats:
        options = EngineOptions(threads=bench.threads, isa=bench.isa, **formats)
        with temporary_cache(), closing(CpuBackend(load_model(checkpoint), options)) as backend:
            return log_softmax(_last_logits(backend, tokens))

    reference = predict(checkpoint, weights="stored", kv="f16")
    for keys, each in {"Own": checkpoint, "With outliers": with_outlying_keys(checkpoint)}.items():
        found = {}
        for kv in ("f16", "k16v8"):
            found[kv] = float(kl(reference, predict(each, weights="q8", kv=kv)).mean())
            progress(f"{keys}: {found}")
        row: Row = {"Keys": keys} | {kv: Figure(value, ".4g") for kv, value in found.items()}
        yield row | {"Ratio": Figure(found["k16v8"] / found["f16"], ".2f")}


def _last_logits(backend: CpuBackend, tokens: list[int]) -> Floats:
    limits, rows = backend.limits, []
    size, pages = min(limits.step_logits, WINDOW), range(len(tokens) // limits.page_tokens)
    for chunk in in_chunks(tokens, size, pages, limits):
        scored = range(max(len(tokens) - WINDOW - chunk.start, 0), len(chunk.tokens))
        reads = [LogitsRequest(row, Sampling(temperature=0), keep_logits=True) for row in scored]
        rows += backend.launch(Step([chunk], reads)).wait().tokens
    return np.stack([np.frombuffer(row.logits, np.float32) for row in rows])
