"""Checks a model on the device against the CPU back end, and against itself served otherwise."""

import asyncio
import os
import random
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.torch.device import open_device
from rorqual.core.events import Prefilled, Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Request, Sampling, Scope
from rorqual.engine import Engine
from rorqual.loading import ModelFrontend
from rorqual.models import load_generator
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.store.store import Store
from rorqual.tools.bench.verify.jobs import Finding

# In nats, as a mean over positions. Rounding activations to BF16 gives 2e-4 on SmolLM2-135M.
# The rest is room for routers, which that rounding makes choose otherwise.
KL_TOLERANCE = 0.02
_REFERENCE_MEMORY = 256 << 20
_SAMPLING = Sampling(seed=1, top_k=200, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.1)
_PATTERN = r"[A-Z][a-z]{2} [0-9]"


class Lengths(NamedTuple):
    prompt: int  # It ends shortly before a page does.
    reply: int
    crowd: int


@dataclass(frozen=True)
class _Reply:
    prefilled: Prefilled
    tokens: list[Token]


class Trial:
    """One request, served in every way."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, lengths: Lengths) -> None:
        # Under replay, bits depend on where a prompt ends.
        self._options = replace(options, draft="off", replay="off", max_queue=64)
        self._front, self._model = (
            ModelFrontend.with_defaults(checkpoint),
            load_generator(checkpoint, options.lora),
        )
        self._lengths, self._noise = lengths, random.Random(0)
        self._promised = open_device(options.device).same_bits
        self._prompt = self._words(
            min(lengths.prompt, self._model.max_context // 128 * PAGE_TOKENS - 2)
        )

    def findings(self) -> Iterator[Finding]:
        request = self._asking(self._prompt, "alone")
        with tempfile.TemporaryDirectory() as folder:
            stored = StoreOptions(locations=(folder,))
            with closing(self._open(self._options, Store.open(stored))) as engine:
                yield Finding(self._front.name, None, engine.info.summary.rpartition(", ")[0])
                [cold], [hit] = _serve(engine, request), _serve(engine, request)
                self._cold = cold.tokens
                yield self._same("after a hit", hit.tokens, hit.prefilled.cached_tokens > 0)
                yield self._in_a_batch(engine)
                whole = self._asking(self._prompt + [token.id for token in cold.tokens], "whole")
                whole = replace(whole, max_tokens=0, score_prompt=True)
                scores = _serve(engine, whole)[0].prefilled.scores
                yield self._same("as one prompt", list(scores[-len(cold.tokens) :]), True)
                yield self._with_a_grammar(engine)
                limits, capacity = engine.limits, engine.stats().kv_bytes_capacity
            del engine  # Its weights make room for the next one's.
            options = replace(self._options, draft="lookup")
            with closing(self._open(options, Store.open(stored))) as engine:
                [loaded] = _serve(engine, request)
                yield self._same(
                    "from the store", loaded.tokens, loaded.prefilled.cached_tokens > 0
                )
                yield self._with_drafts(engine, request)
            del engine
        if not (limits.window_pages or limits.recurrent_blocks):  # Those would run out first.
            yield self._preempted(capacity // limits.pages)
        yield self._agreement(whole, scores)

    def _in_a_batch(self, engine: Engine) -> Finding:
        steps, (prompt, reply, count) = engine.stats().steps, self._lengths
        crowd = [
            self._asking(self._words(1 + i * prompt // 16), f"crowd {i}") for i in range(count)
        ]
        *_, last = _serve(engine, *crowd, self._asking(self._prompt, "batch"))
        return self._same(
            "in a batch", last.tokens, engine.stats().steps - steps < (count + 1) * reply
        )

    def _with_drafts(self, engine: Engine, request: Request) -> Finding:
        """The reply that it has just given is a source of drafts."""
        [again] = _serve(engine, request)
        accepted = sum(each.accepted for each in engine.stats().drafts)
        return self._same("with drafts", again.tokens, accepted > 0)

    def _with_a_grammar(self, engine: Engine) -> Finding:
        grammar = LLMatcher.grammar_from_regex(_PATTERN)
        request = replace(self._asking(self._words(3), "grammar"), grammar=grammar, max_tokens=20)
        [reply] = _serve(engine, request)
        text = self._front.processor.tokenizer.decode([token.id for token in reply.tokens])
        return Finding(f"{self._front.name} follows a grammar", bool(re.fullmatch(_PATTERN, text)))

    def _preempted(self, page_bytes: int) -> Finding:
        """Two prompts fit, but only one of their replies."""
        pages = 2 * -(-len(self._prompt) // PAGE_TOKENS) + 1
        with closing(self._open(replace(self._options, memory=pages * page_bytes))) as engine:
            replies = _serve(engine, *(self._asking(self._prompt, salt) for salt in "ab"))
            happened = engine.stats().preemptions > 0
        worse = max(replies, key=lambda reply: reply.tokens != self._cold)
        return self._same("when preempted", worse.tokens, happened)

    def _agreement(self, whole: Request, scores: tuple[Token, ...]) -> Finding:
        on_cpu = replace(self._options, backend="cpu", device=None, weights="stored")
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, RORQUAL_CACHE=folder),  # Or its packed weights would stay.
            closing(Engine.open(self._model, replace(on_cpu, memory=_REFERENCE_MEMORY))) as engine,
        ):
            [reference] = _serve(engine, whole)
        theirs, ours = _logprobs(reference.prefilled.scores), _logprobs(scores)
        kl = float((np.exp(theirs) * (theirs - ours)).sum(1).mean())
        name = f"{self._front.name} agrees with the CPU back end"
        return Finding(
            name, kl <= KL_TOLERANCE, f"KL {kl:.1e} of {KL_TOLERANCE} allowed", {"kl": kl}
        )

    def _same(self, way: str, tokens: list[Token], happened: bool) -> Finding:
        name, same = f"{self._front.name} has the same bits {way}", tokens == self._cold
        if not happened:
            return Finding(name, False, "it was not served that way")
        if self._promised:
            return Finding(name, same)
        return Finding(name, None, f"{'yes' if same else 'no'} (not promised)")

    def _open(self, options: EngineOptions, store: Store | None = None) -> Engine:
        return Engine.open(self._model, options, store, self._front.vocabulary)

    def _asking(self, prompt: list[int], salt: str) -> Request:
        return Request(
            id=salt,
            prompt=prompt,
            sampling=_SAMPLING,
            max_tokens=self._lengths.reply,
            scope=Scope(salt=salt),
            logprobs=1,
            keep_logits=True,
        )

    def _words(self, count: int) -> list[int]:
        return self._noise.choices(range(self._model.vocab_size), k=count)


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
