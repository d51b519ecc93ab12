"""DeepSeek-V4.1 in each mode of replay, on random weights. Run it on an idle machine.

The model is narrow, but has the real layers, caches, windows and selections.
"""

import argparse
import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
import tokenizers

from benchmarks.bench import scratch_folder, temporary_cache
from benchmarks.quality import kl, log_softmax
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.tools import progress
from benchmarks.v41_checkpoint import REAL, TEXT, write
from rorqual.backends.cpu import CpuBackend
from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.events import Prefilled, Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Request, Sampling
from rorqual.engine import Engine
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.store.store import Store

NARROW = TEXT | {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "index_n_heads": 8,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "n_routed_experts": 16,
    "dspark_n_routed_experts": 16,
    "moe_intermediate_size": 256,
    "engram_vocab_size": 1000,
    "engram_num_embeddings": [32000, 32000],
    "engram_compressed_vocab_size": TEXT["vocab_size"],
}
MODES = ("off", "decoder", "both")
PROMPT, TURN = 4096, 32
GREEDY = Sampling(temperature=0)


def write_narrow(folder: Path) -> Path:
    write(folder, REAL | {"text_config": NARROW, "vision_config": None})
    words = {f"w{i}": i for i in range(TEXT["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(f"{folder}/tokenizer.json")
    return folder


def tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(3, 128_000), k=count)


async def first_token(engine: Engine, prompt: Sequence[int]) -> tuple[float, int, np.ndarray]:
    """Its seconds, the tokens that were computed for it, and its log-probabilities."""
    request = Request(id="", prompt=prompt, sampling=GREEDY, max_tokens=1, keep_logits=True)
    began, events = time.perf_counter(), []
    async for event in engine.generate(request):
        events.append(event)
    [cached] = (event.cached_tokens for event in events if isinstance(event, Prefilled))
    [logits] = (np.frombuffer(e.logits, np.float32) for e in events if isinstance(e, Token))
    return time.perf_counter() - began, len(prompt) - cached, log_softmax(logits[None])


def replay_rows(model: object, runs: int) -> list[Row]:
    """Each run is a cold prompt, then short turns that follow it. Only the first is stored."""
    speeds, errors, computed = ({mode: [] for mode in MODES} for _ in range(3))
    stored = {}
    for run in range(runs):
        prompt, truth = tokens(PROMPT, run), []
        for mode in MODES:
            with scratch_folder() as place:
                store = Store.open(StoreOptions(locations=(str(place),)))
                options = EngineOptions(replay=mode, draft="off", memory=2 << 30)
                with closing(Engine.open(model, options, store)) as engine:
                    speeds[mode].append(PROMPT / asyncio.run(first_token(engine, prompt))[0])
                    turns = [prompt + tokens(TURN, 100 + i) for i in range(4)]
                    results = [asyncio.run(first_token(engine, turn)) for turn in turns]
                truth = truth or [logprobs for *_, logprobs in results]
                errors[mode] += [kl(a, b).mean() for a, (*_, b) in zip(truth, results, strict=True)]
                computed[mode].append(results[0][1])
                stored[mode] = sum(f.stat().st_size for f in place.glob("records/*/*/*"))
            progress(f"{mode}: {speeds[mode][-1]:.0f} tokens a second")
    return [
        {
            "Replay": mode,
            "Prefill": Runs(speeds[mode], ".0f"),
            "÷ off": Runs([a / b for a, b in zip(speeds[mode], speeds["off"], strict=True)], ".2f"),
            "KL from off": Figure(float(np.mean(errors[mode])), ".2g"),
            f"Computed for a turn of {TURN}": Figure(median(computed[mode]), ".0f"),
            "Bytes stored per token": Figure(stored[mode] / (PROMPT + 4 * TURN), ",.0f"),
        }
        for mode in MODES
    ]


def decode_rows(model: object, contexts: Sequence[int]) -> list[Row]:
    """One prompt's pages fill the longer contexts, over and over, which spares their prefill."""
    backend = CpuBackend(model, EngineOptions(replay="decoder", memory=4 << 30))
    size, first = backend.limits.page_tokens, min(contexts)
    pages = list(range(max(contexts) // size + 1))
    for start in range(0, first, 512):
        backend.launch(Step([Chunk(tokens(512, start), start, pages, pages)])).wait()
    copies = [(page % (first // size), page) for page in pages[first // size :]]
    windows = [(a, b) for a, b in copies if any(0 <= c // size - b < 8 for c in contexts)]
    backend.launch(Step([Chunk([5], 0, pages[-1:], pages[-1:])], [], copies, windows)).wait()

    profiles: dict[int, list[dict[str, float]]] = {context: [] for context in contexts}
    for i, token in enumerate(tokens(size, 0)):
        for context in contexts:
            chunk = Chunk([token], context + i, pages, pages)
            profiles[context].append(backend.profile(Step([chunk], [LogitsRequest(0, GREEDY)])))

    def milliseconds(each: list[dict[str, float]], name: str | None) -> float:
        named = ("select", "attend sparse")
        parts = (p[name] if name else sum(p[k] for k in p if k not in named) for p in each)
        return 1000 * median(parts)

    return [
        {
            "Context": Figure(context, ","),
            "Tokens a second": Figure(1 / median(sum(p.values()) for p in each), ".1f"),
            "Indexers, ms": Figure(milliseconds(each, "select"), ".2f"),
            "Attention, ms": Figure(milliseconds(each, "attend sparse"), ".2f"),
            "The rest, ms": Figure(milliseconds(each, None), ".2f"),
        }
        for context, each in profiles.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.v41", description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with scratch_folder() as folder, temporary_cache():
        model = load_model(Checkpoint.open(str(write_narrow(folder))))
        caption = "Medians of 32 steps."
        print(markdown("Decode", caption, decode_rows(model, [2048, 32768])), flush=True)
        if runs:
            caption = f"Tokens a second for {PROMPT:,}: medians, ± half the range of the runs."
            print(markdown("Replay", caption, replay_rows(model, runs)))


if __name__ == "__main__":
    main()
