"""Checks a model on the device against the CPU back end, and against itself served otherwise."""

import asyncio
import random
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import Model
from rorqual.core.events import Prefilled, Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Request, Sampling, Scope
from rorqual.engine import Engine
from rorqual.store.store import Store

# In nats, as a mean over positions. Rounding activations to BF16 gives 2e-4 on SmolLM2-135M.
# The rest is room for routers, which that rounding makes choose otherwise.
KL_TOLERANCE = 0.02
_REFERENCE_MEMORY = 256 << 20


@dataclass(frozen=True)
class Serving:
    summary: str
    kl: float
    same_bits: dict[str, bool]  # For each way of serving. It is false too if that way did not run.

    @property
    def agrees(self) -> bool:
        return self.kl <= KL_TOLERANCE


@dataclass(frozen=True)
class _Reply:
    prefilled: Prefilled
    tokens: list[Token]


def check(model: Model, options: EngineOptions, prompt_tokens: int, reply_tokens: int) -> Serving:
    # Under replay, bits depend on where a prompt ends.
    options = replace(options, draft="off", replay="off", max_queue=16)
    noise = random.Random(0)

    def asking(prompt: list[int], salt: str) -> Request:
        return Request(
            id=salt,
            prompt=prompt,
            sampling=Sampling(seed=1),
            max_tokens=reply_tokens,
            scope=Scope(salt=salt),
            logprobs=1,
            keep_logits=True,
        )

    def words(count: int) -> list[int]:
        return noise.choices(range(model.vocab_size), k=count)

    prompt = words(min(prompt_tokens, model.max_context // 2))
    request = asking(prompt, "alone")
    with tempfile.TemporaryDirectory() as folder:
        stored = StoreOptions(locations=(folder,))
        with closing(Engine.open(model, options, Store.open(stored))) as engine:
            [cold], [hit] = _serve(engine, request), _serve(engine, request)
            steps = engine.stats().steps
            crowd = [asking(words(1 + i * len(prompt) // 16), f"crowd {i}") for i in range(3)]
            *_, batched = _serve(engine, *crowd, asking(prompt, "batch"))
            shared = engine.stats().steps - steps < (len(crowd) + 1) * reply_tokens
            whole = asking(prompt + [token.id for token in cold.tokens], "whole")
            [scored] = _serve(engine, whole := replace(whole, max_tokens=0, score_prompt=True))
        del engine  # Its weights make room for the next one's.
        with closing(Engine.open(model, options, Store.open(stored))) as engine:
            [loaded], summary = _serve(engine, request), engine.info.summary.rpartition(", ")[0]

    on_cpu = replace(options, backend="cpu", device=None, weights="stored")
    with closing(Engine.open(model, replace(on_cpu, memory=_REFERENCE_MEMORY))) as engine:
        [reference] = _serve(engine, whole)
    theirs, ours = (_logprobs(each.prefilled.scores) for each in (reference, scored))
    same_bits = {
        "in a batch": shared and batched.tokens == cold.tokens,
        "as one prompt": list(scored.prefilled.scores[-reply_tokens:]) == cold.tokens,
        "after a hit": hit.prefilled.cached_tokens > 0 and hit.tokens == cold.tokens,
        "from the store": loaded.prefilled.cached_tokens > 0 and loaded.tokens == cold.tokens,
    }
    return Serving(summary, float((np.exp(theirs) * (theirs - ours)).sum(1).mean()), same_bits)


def _serve(engine: Engine, *requests: Request) -> list[_Reply]:
    async def reply(request: Request) -> _Reply:
        events = [event async for event in engine.generate(request)]
        prefilled = next(event for event in events if isinstance(event, Prefilled))
        return _Reply(prefilled, [event for event in events if isinstance(event, Token)])

    async def together() -> list[_Reply]:
        return await asyncio.gather(*map(reply, requests))

    return asyncio.run(together())


def _logprobs(tokens: tuple[Token, ...]) -> NDArray[np.float32]:
    logits = np.stack([np.frombuffer(token.logits or b"", np.float32) for token in tokens])
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))
