"""A service that says what it is told to, and a real HTTP server in front of it."""

import asyncio
import functools
import threading
import time
from contextlib import contextmanager

import numpy as np

from rorqual.api.app import create_app
from rorqual.api.gates import KeylessGate
from rorqual.api.listener import Listener
from rorqual.api.server import Server
from rorqual.events import Accepted, Finished, Prefilled, Token
from rorqual.models.checkpoint import Checkpoint
from rorqual.prompt.codec import Codec
from rorqual.prompt.pipeline import Pipeline
from rorqual.service import ServiceInfo, ServiceStats
from tests.checkpoints import SMOLLM2_135M

END = 2  # SmolLM2's <|im_end|>.


@functools.cache
def real_codec(model=SMOLLM2_135M):
    checkpoint = Checkpoint.open(model)
    return Codec.load(checkpoint.folder, checkpoint.config, checkpoint.generation_config)


def logprob_of(token_id, rank=0):
    """A float32 with all its digits, so that any rounding shows."""
    return float(np.float32(-(token_id + 1) / 70001 - rank))


class ScriptedService:
    """Plays `script`, or `script(request)`, and then the end token.

    A step is a token id, text to tokenise, an exception to raise or a `threading.Event` to wait
    for.
    """

    info = ServiceInfo(numerics_id="scripted", vocab_size=49152, max_context=2048, summary="")

    def __init__(self, *script):
        self.script = script
        self.cached = lambda request: 0
        self.refuse = lambda request: None
        self.requests = []
        self.open = 0
        self.cancelled = []

    def pipeline(self):
        return Pipeline("scripted/model", real_codec(), self)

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
            for step in self._steps(request):
                if not left:
                    break
                await asyncio.sleep(0)
                if isinstance(step, Exception):
                    raise step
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

    def _steps(self, request):
        for step in self.script(request) if callable(self.script) else self.script:
            yield from real_codec().tokenizer.encode(step) if isinstance(step, str) else [step]
        yield END


def _token(token_id, request):
    if request.logprobs is None:
        return Token(token_id)
    top = tuple((token_id + rank, logprob_of(token_id, rank)) for rank in range(request.logprobs))
    return Token(token_id, logprob_of(token_id), top)


class RunningServer:
    def __init__(self, service, gate):
        listener = Listener.open("127.0.0.1", 0)
        ready = threading.Event()
        self.url = listener.url
        self.address = listener.socket.getsockname()
        self._server = Server(create_app(service.pipeline(), gate), listener, ready.set)
        self.thread = threading.Thread(target=self._server.run_until_stopped, daemon=True)
        self.thread.start()
        assert ready.wait(60)

    def stop(self):
        """What a signal does."""
        self._server.loop.call_soon_threadsafe(self._server.stop)


@contextmanager
def serving(service, gate=None):
    server = RunningServer(service, gate or KeylessGate())
    try:
        yield server
    finally:
        if server.thread.is_alive():
            server.stop()
            server.thread.join(30)
        assert not server.thread.is_alive(), "a request was left running"


def eventually(condition):
    """Wait for something that another thread does."""
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return result
