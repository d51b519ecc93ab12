import asyncio
import threading
import time
from contextlib import aclosing, closing

import pytest

from rorqual.core.errors import (
    ContextOverflowError,
    EngineError,
    OverloadedError,
    RequestError,
    StartupError,
)
from rorqual.core.events import Accepted, Finished, Prefilled, Prefilling, Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.core.service import ServiceInfo
from rorqual.engine import Engine
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.store.store import Store
from tests.driving import request_for
from tests.engine.fake_backend import FakeBackend, expected_ids


class Gated(FakeBackend):
    """Launches only while its gate is open, and fails on the token 13."""

    def __init__(self):
        super().__init__()
        self.gate = threading.Event()
        self.gate.set()

    def launch(self, step):
        self.gate.wait()
        time.sleep(0.005)  # Or a long reply could be over before its test can interrupt it.
        if any(13 in chunk.tokens for chunk in step.chunks):
            raise ValueError("unlucky")
        return super().launch(step)


@pytest.fixture
def backend():
    return Gated()


@pytest.fixture
def engine(backend):
    info = ServiceInfo(numerics_id="fake", vocab_size=100, max_context=4000, summary="")
    with closing(Engine(backend, Store(), info, max_queue=2)) as engine:
        yield engine
        backend.gate.set()


async def collect(events):
    return [event async for event in events]


def serve(engine, request):
    return asyncio.run(collect(engine.generate(request)))


def test_events_come_in_order(engine):
    request = request_for([1, 2, 3], 4)
    accepted, *_, prefilling, prefilled = (events := serve(engine, request))[:-5]
    *tokens, finished = events[-5:]
    assert prefilling == Prefilling(0, 3)
    assert (accepted, prefilled, finished) == (Accepted(), Prefilled(0), Finished("length"))
    assert [token.id for token in tokens] == expected_ids(request, 4000)


def test_closing_the_stream_frees_its_pages_and_keeps_its_tokens(engine):
    async def hang_up():
        async with aclosing(engine.generate(request_for([5] * 50, 3900))) as events:
            while not isinstance(await anext(events), Token):
                pass

    asyncio.run(hang_up())
    assert serve(engine, request_for([5] * 50, 1))[1:3] == [Prefilling(49, 50), Prefilled(49)]
    stats = engine.stats()
    assert (stats.running, stats.kv_bytes_active) == (0, 0)
    assert stats.computed_tokens < 3900


def test_a_full_queue_refuses_and_recovers(engine, backend):
    async def crowd():
        backend.gate.clear()
        streams = [engine.generate(request_for([1], id=id)) for id in "aaab"]
        for stream in streams:
            assert await anext(stream) == Accepted()
        with pytest.raises(OverloadedError, match="2 requests"):
            await anext(engine.generate(request_for([1], id="c")))
        await streams.pop().aclose()
        streams.append(engine.generate(request_for([1], id="c")))
        assert await anext(streams[-1]) == Accepted()
        backend.gate.set()
        return [(await collect(stream))[-1] for stream in streams]

    assert asyncio.run(crowd()) == [Finished("length")] * 4
    assert serve(engine, request_for([1], id="d"))[-1] == Finished("length")


def test_a_failed_step_leaves_no_uncomputed_page_in_the_cache(engine):
    with pytest.raises(EngineError, match="unlucky"):
        serve(engine, request_for([1] * 20 + [13]))
    events = serve(engine, request_for([1] * 20))
    assert Prefilled(0) in events
    assert events[-1] == Finished("length")


def test_closing_the_engine_fails_running_and_later_requests(engine):
    async def interrupted():
        events = engine.generate(request_for([1], 3999))
        await anext(events)
        engine.close()
        await collect(events)

    with pytest.raises(EngineError, match="closed"):
        asyncio.run(interrupted())
    with pytest.raises(EngineError, match="closed"):
        serve(engine, request_for([1]))


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [100]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1.0]}, "prompt"),
        ({"output": [100]}, "output"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"sampling": Sampling(logit_bias={100: 1})}, "logit_bias"),
    ],
)
def test_a_bad_request_is_refused_by_field(engine, fields, field):
    with pytest.raises(RequestError, match=field) as refusal:
        serve(engine, request_for(**{"prompt": [1]} | fields))
    assert refusal.value.field == field


def test_a_prompt_beyond_the_context_is_refused_and_a_long_reply_shortened(engine):
    with pytest.raises(ContextOverflowError, match="4001 tokens > 4000"):
        serve(engine, request_for([1] * 4001))
    engine.info = ServiceInfo(numerics_id="fake", vocab_size=100, max_context=10, summary="")
    assert sum(isinstance(event, Token) for event in serve(engine, request_for([1] * 7, 99))) == 3


def open_engine(folder, **options):
    return Engine.open(load_model(Checkpoint.open(str(folder))), EngineOptions(**options))


def test_the_context_shrinks_to_the_memory(tiny_dense):
    with closing(open_engine(tiny_dense, memory=100_000)) as engine:
        assert engine.info.max_context == 4 * 32
        assert serve(engine, request_for([1] * 100, 99))[-1] == Finished("length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_context": 1025}, "the model has 1024"),
        ({"max_context": 1024, "memory": 100_000}, "too little memory.* holds 128 tokens"),
        ({"memory": 100}, "too little memory.* one page"),
        ({"memory": 2**50}, "too little memory.* the KV cache 1024T"),
        ({"threads": 0}, "threads must be"),
        ({"isa": "sse"}, "isa must be"),
    ],
)
def test_impossible_options_are_refused(tiny_dense, options, message):
    with pytest.raises(StartupError, match=message):
        open_engine(tiny_dense, **options)
