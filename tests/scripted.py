"""Services that say what they are told to, and a real HTTP server in front of them."""

import asyncio
import functools
import threading
from contextlib import aclosing, contextmanager
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from rorqual.backends.step import Limits, PartInfo, StepOutput
from rorqual.core.events import Accepted, Finished, Prefilled, Token
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.engine import Engine
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.text_processor import TextProcessor
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.server.app import create_app
from rorqual.server.auth.checks import KeylessAuth
from rorqual.server.http.listener import Listener
from rorqual.server.http.server import HttpServer
from rorqual.server.registry.registry import ModelRegistry
from rorqual.store.store import Store
from tests.checkpoints import SMOLLM2_135M

END = 2  # SmolLM2's <|im_end|>.


@functools.cache
def real_processor(model=SMOLLM2_135M):
    checkpoint = Checkpoint.open(model)
    return TextProcessor.load(checkpoint.folder, checkpoint.config, checkpoint.generation_config)


def logprob_of(token_id, rank=0):
    """A float32 with all its digits, so that any rounding shows."""
    return float(np.float32(-(token_id + 1) / 70001 - rank))


def tokens_of(script, request, processor):
    """The steps of `script`, or of `script(request)`, with text as tokens; then the end token."""
    for step in script(request) if callable(script) else script:
        yield from (
            processor.tokenizer.encode(step, add_special=False) if isinstance(step, str) else [step]
        )
    yield min(processor.defaults.stop_tokens)


class _Scripted:
    def __init__(self, script, processor, max_context):
        self.script = script
        self.processor = processor or real_processor()
        size = self.processor.tokenizer.backend.get_vocab_size()
        self.info = ServiceInfo(
            numerics_id="scripted", vocab_size=size, max_context=max_context, summary=""
        )
        self.requests = []
        self.open = 0

    def pipeline(self):
        return Pipeline("scripted/model", self.processor, self)

    def prompt_text(self):
        """Of the last request."""
        return self.processor.tokenizer.decode(self.requests[-1].prompt)


class ScriptedService(_Scripted):
    """Plays `script`, or `script(request)`, and then the end token.

    A step is a token id, text to tokenise, an exception to raise, or a coroutine or
    `threading.Event` to wait for.
    """

    def __init__(self, *script, processor=None, max_context=2048):
        super().__init__(script, processor, max_context)
        self.cached = lambda request: 0
        self.refuse = lambda request: None
        self.cancelled = []

    def stats(self):
        return ServiceStats(running=self.open, kv_bytes_capacity=4096, steps=7)

    async def generate(self, request):
        request.check(self.info.vocab_size, self.info.max_context)
        if refusal := self.refuse(request):
            raise refusal
        self.requests.append(request)
        self.open += 1
        try:
            yield Accepted()
            scored = request.prompt[1:] if request.score_prompt else ()
            yield Prefilled(self.cached(request), tuple(_token(id_, request) for id_ in scored))
            left = self.info.max_context if request.max_tokens is None else request.max_tokens
            reason = "length"
            for step in tokens_of(self.script, request, self.processor):
                if not left:
                    break
                await asyncio.sleep(0)
                if isinstance(step, Exception):
                    raise step
                if asyncio.iscoroutine(step):
                    await step
                    continue
                if isinstance(step, threading.Event):
                    while not step.is_set():
                        await asyncio.sleep(0.002)
                    continue
                yield _token(step, request)
                left -= 1
                if step in request.stop_tokens:
                    reason = "stop"
                    break
        except (GeneratorExit, asyncio.CancelledError):
            self.cancelled.append(request)
            raise
        finally:
            self.open -= 1
        yield Finished(reason)


def _token(token_id, request):
    if request.logprobs is None:
        return Token(token_id)
    top = tuple((token_id + rank, logprob_of(token_id, rank)) for rank in range(request.logprobs))
    return Token(token_id, logprob_of(token_id), top)


class ScriptedEngine(_Scripted):
    """The real engine, with its cache and grammars, over a back end that plays `script`.

    Tokens of the script that a grammar forbids are left out. `before_step` may hold up a step.
    """

    def __init__(self, *script, processor=None, max_context=8192, step_tokens=2048, **limits):
        super().__init__(script, processor, max_context)
        self.before_step = lambda: None
        self._end = min(self.processor.defaults.stop_tokens)
        self._plays = {}
        limits = {"page_tokens": 16, "step_tokens": step_tokens, "step_logits": 64} | limits
        limits = Limits(pages=max_context, **limits)
        backend = _ScriptedBackend(limits, self._choose, lambda: self.before_step())
        tokenizer = self.processor.tokenizer
        vocabulary = GrammarVocabulary(tokenizer.backend.to_str, self._end, tokenizer.pieces)
        self._engine = Engine(backend, Store(), self.info, 1024, vocabulary, speculation=None)
        self.stats, self.close = self._engine.stats, self._engine.close

    async def generate(self, request):
        # A back end knows a request only by its sampling, so the seed is made to tell them apart.
        sampling = replace(request.sampling, seed=len(self.requests) + 1)
        self._plays[sampling.seed] = tokens_of(self.script, request, self.processor)
        self.requests.append(request)
        self.open += 1
        try:
            async with aclosing(
                self._engine.generate(replace(request, sampling=sampling))
            ) as events:
                async for event in events:
                    yield event
        finally:
            self.open -= 1

    def _choose(self, read, mask):
        play = self._plays.get(read.sampling.seed, ())
        return Token(next((t for t in play if not mask or mask[t // 8] >> t % 8 & 1), self._end))


class _ScriptedBackend:
    block_bytes = MappingProxyType({"kv": 1, "recurrent": 1})
    numerics_id = summary = "scripted"

    def __init__(self, limits, choose, before_step):
        self.limits, self.choose, self.before_step = limits, choose, before_step
        self.parts = {"kv": PartInfo("scripted", 1)}

    def launch(self, step):
        return _ScriptedStep(self, step.logits_requests)

    def close(self):
        pass


class _ScriptedStep:
    def __init__(self, backend, reads):
        self._backend, self._reads, self._masks = backend, reads, [b""] * len(reads)

    def allow(self, masks):
        self._masks = masks

    def wait(self):
        self._backend.before_step()
        return StepOutput(list(map(self._backend.choose, self._reads, self._masks)), 1e-5)


class RunningServer:
    def __init__(self, service, auth, accounts, **options):
        listener = Listener.open("127.0.0.1", 0)
        ready = threading.Event()
        self.url = listener.url
        self.address = listener.socket.getsockname()
        is_registry = isinstance(service, ModelRegistry)
        models = service if is_registry else ModelRegistry.of(service.pipeline())
        app = create_app(models, auth, accounts, **options)
        self._server = HttpServer(app, listener, ready.set)
        self.thread = threading.Thread(target=self._server.run_until_stopped, daemon=True)
        self.thread.start()
        assert ready.wait(60)

    def stop(self):
        """What a signal does."""
        self._server.loop.call_soon_threadsafe(self._server.stop)


@contextmanager
def serving(service, auth=None, accounts=None, **options):
    server = RunningServer(service, auth or KeylessAuth(), accounts, **options)
    try:
        yield server
    finally:
        if server.thread.is_alive():
            server.stop()
            server.thread.join(30)
        assert not server.thread.is_alive(), "a request was left running"
