import asyncio
import threading
from contextlib import closing, contextmanager

import anthropic
import openai
import pytest

from rorqual.server import streaming
from tests.scripted import ScriptedEngine
from tests.server.sdks import Chat, Messages, Responses, user
from tests.waiting import eventually

pytestmark = pytest.mark.slow

STEP = 64


@pytest.fixture
def service():
    with closing(ScriptedEngine("ok", step_tokens=STEP)) as engine:
        yield engine


@contextmanager
def held(service, when=lambda: True):
    """The engine stands still from the first step at which `when` is true. Gives that event."""
    reached, go = threading.Event(), threading.Event()

    def before_step():
        if when():
            reached.set()
            go.wait()

    service.before_step = before_step
    try:
        yield reached
    finally:
        go.set()


def test_usage_tells_hits_from_misses(api, service):
    api.ask(user("!"))
    ids = service.requests[0].prompt
    before = ids.index(*service.processor.tokenizer.encode("!"))
    shared, own = " word" * (900 - before), 100 - (len(ids) - before - 1)
    api.ask(user(shared + " one" * own))
    usage = api.ask(user(shared + " two" * own)).raw.usage
    if isinstance(api, Messages):
        written = usage.cache_creation_input_tokens
        assert (usage.cache_read_input_tokens, usage.input_tokens + written) == (900, 100)
    elif isinstance(api, Responses):
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (1000, 900)
    else:
        assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (1000, 900)
        assert (usage.prompt_cache_hit_tokens, usage.prompt_cache_miss_tokens) == (900, 100)


def test_a_waiting_client_gets_headers_and_heartbeats(api, service, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    beats = {
        Chat: ": keep-alive",
        Responses: "event: response.in_progress",
        Messages: "event: ping",
    }
    beat = beats[type(api)] if api.streamed else ""
    create = api.resource.with_streaming_response.create
    with held(service), create(**api.body(user("hi")), stream=api.streamed) as response:
        heard = (line for line in response.iter_lines() if line == beat)
        assert [next(heard) for _ in range(5)] == [beat] * 5
    assert service.stats().computed_tokens <= STEP


def test_the_sdk_reads_the_same_answer_after_heartbeats(api, service, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.005)
    first = api.ask(user("hi"))
    service.before_step = lambda: threading.Event().wait(0.05)
    second = api.ask(user("hi"))
    assert (second.text, second.prompt_tokens) == ("ok", first.prompt_tokens)
    assert second.cached_tokens == first.prompt_tokens - 1


async def leave(api, body, once):
    """Send a request with the asynchronous SDK, and disconnect once a condition holds."""
    kind = anthropic.AsyncAnthropic if api.sdk is anthropic else openai.AsyncOpenAI
    http = api.sdk.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    async with kind(
        base_url=api.client.base_url, api_key="test", timeout=120, http_client=http
    ) as sdk:
        resource = sdk.chat.completions if isinstance(api, Chat) else getattr(sdk, api.path[4:])

        async def read():
            async for _ in await resource.create(**body, stream=api.streamed):
                pass

        reading = asyncio.create_task(read())
        await asyncio.to_thread(eventually, once)
        reading.cancel()
        await asyncio.wait([reading])


def at_rest(service):
    stats = service.stats()
    return (service.open, stats.running, stats.waiting, stats.kv_bytes_active) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("stop_at", "most"), [(300, 300 + 3 * STEP), (1100, 1103)], ids=["prefill", "decode"]
)
def test_leaving_stops_the_work_and_a_retry_carries_on(api, service, stop_at, most):
    service.script = [" on" * 3000]
    history = user(" word" * 1000)
    with held(service, lambda: service.stats().computed_tokens >= stop_at) as reached:
        asyncio.run(leave(api, api.body(history), reached.is_set))
        eventually(lambda: not service.open)
    eventually(lambda: at_rest(service))
    service.script = ["ok"]
    retry = api.ask(history)
    assert min(stop_at, retry.prompt_tokens - 1) <= retry.cached_tokens <= most
    retried = retry.prompt_tokens - retry.cached_tokens + retry.output_tokens
    assert service.stats().computed_tokens <= most + retried


def test_leaving_the_queue_costs_nothing(api, service):
    with held(service) as reached:
        ahead = threading.Thread(target=api.ask, args=[user("hi")])
        ahead.start()
        assert reached.wait(60)
        asyncio.run(leave(api, api.body(user(" word" * 1000)), lambda: service.open == 2))
        eventually(lambda: service.open == 1)
    ahead.join()
    eventually(lambda: at_rest(service))
    assert service.stats().computed_tokens < STEP
    assert api.ask(user(" word" * 1000)).text == "ok"
