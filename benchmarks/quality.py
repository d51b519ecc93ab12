"""How far an engine's next-token distributions lie from those of transformers in float32."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from benchmarks.tools import BenchmarkError
from rorqual.backends.ops import Model, Tensor
from rorqual.core.events import Prefilled
from rorqual.core.options import EngineOptions
from rorqual.core.request import Request
from rorqual.core.service import Service
from rorqual.engine import Engine
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import as_floats

CORPUS = Path(__file__).parents[2] / "shared/corpora/wikitext2_test.txt"
WINDOW = 512
# The positions whose predictions count: the second half, as in llama-perplexity.
SCORED = slice(WINDOW // 2, WINDOW - 1)

Floats = NDArray[np.float32]


class Sample:
    """The first windows of a text, and the log-probabilities that transformers gives them."""

    def __init__(self, checkpoint: Checkpoint, corpus: Path, windows: int) -> None:
        self.model = load_model(checkpoint)  # This also fetches the weights.
        self.windows = read_windows(checkpoint, corpus, windows)
        logits = transformers_logits(checkpoint.folder, self.windows)
        self.reference = [log_softmax(window[SCORED]) for window in logits]

    def mean_kl(self, options: EngineOptions) -> float:
        """Of Rorqual from the reference."""
        with closing(Engine.open(self.model, options)) as engine:
            divergences = [
                kl(reference, log_softmax(prompt_logits(engine, window)[SCORED]))
                for window, reference in zip(self.windows, self.reference, strict=True)
            ]
        return float(np.mean(divergences))


def read_windows(checkpoint: Checkpoint, corpus: Path, count: int) -> list[list[int]]:
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    text = corpus.read_text(encoding="utf-8")[: 16 * WINDOW * count]
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) <= count * WINDOW:
        raise BenchmarkError(f"{corpus} is too short for {count} windows of {WINDOW} tokens")
    return [ids[i * WINDOW : (i + 1) * WINDOW] for i in range(count)]


def with_outlying_keys(checkpoint: Checkpoint, factor: float = 50) -> Checkpoint:
    """The same function, but four channels of each key are `factor` times as large as they were.

    Queries shrink to match. The model must have Llama's projections, with no bias or norm.
    """
    config = checkpoint.config
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    head = np.ones(dim, np.float32)
    head.reshape(2, -1)[:, [dim // 8, dim // 2 - 1]] = factor  # RoPE turns these in pairs.

    def find(name: str) -> Tensor | None:
        tensor = checkpoint.find(name)
        if not (tensor and name.endswith(("k_proj.weight", "q_proj.weight"))):
            return tensor
        scales = np.resize(head if "k_proj" in name else 1 / head, tensor.shape[0])[:, None]
        return replace(
            tensor,
            dtype="F32",
            read=lambda: as_floats(tensor.read(), tensor) * scales,
            map=None,
            recipe=f"outliers of {factor}",
        )

    return replace(checkpoint, find=find, shards=None)


def perplexity(model: Model, options: EngineOptions, windows: Sequence[Sequence[int]]) -> float:
    logprobs = []
    with closing(Engine.open(model, options)) as engine:
        for window in windows:
            scored = log_softmax(prompt_logits(engine, window)[SCORED])
            logprobs.append(scored[np.arange(len(scored)), window[1:][SCORED]])
    return float(np.exp(-np.mean(logprobs)))


def transformers_logits(folder: Path, prompts: Sequence[Sequence[int]]) -> list[Floats]:
    """For each prompt, the logits that predict every token but its first."""
    import torch  # Not before it is needed: its threads and memory would disturb timed runs.
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return [model(torch.tensor([prompt])).logits[0, :-1].numpy() for prompt in prompts]


def prompt_logits(service: Service, prompt: Sequence[int]) -> Floats:
    """The logits that predict every token of the prompt but its first."""
    request = Request(id="score", prompt=prompt, max_tokens=0, score_prompt=True, keep_logits=True)

    async def prefill() -> list[Prefilled]:
        return [event async for event in service.generate(request) if isinstance(event, Prefilled)]

    (prefilled,) = asyncio.run(prefill())
    return np.stack([np.frombuffer(token.logits, np.float32) for token in prefilled.scores])


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    total = np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64)
    return (shifted - np.log(total)).astype(np.float32)


def kl(reference: Floats, other: Floats) -> NDArray[np.float64]:
    """The divergence at each position, from log-probabilities."""
    return (np.exp(reference) * (reference - other)).sum(axis=-1, dtype=np.float64)
