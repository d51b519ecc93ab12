"""What the front end keeps of a tenant, and does with its running requests, after an erasure."""

import asyncio
import gc
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from rorqual.core.errors import ErasedError
from rorqual.core.request import Scope
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.erasable import ErasableService
from rorqual.frontend.images import ImageLoader
from rorqual.frontend.settings import Settings
from rorqual.loading import ModelFrontend
from rorqual.server.context import RequestContext
from rorqual.server.registry.registry import ModelRegistry
from rorqual.server.responses.request import parse_request
from rorqual.server.status.board import StatusBoard
from rorqual.store.erasure import Erasures, Selection
from rorqual.store.keys import tenant_id
from rorqual.store.store import Store
from tests.driving import request_for
from tests.pictures import drawn, parts, vision_processor
from tests.scripted import ScriptedService
from tests.server.sdks import assistant, tool, user
from tests.waiting import eventually

pytestmark = pytest.mark.slow

SECRET = "narwhal-" * 3


@pytest.fixture
def store():
    with closing(Store()) as opened:
        yield opened


@pytest.fixture
def service(store):
    service = ScriptedService("A whale.", processor=vision_processor(), max_context=8192)
    front = ModelFrontend(
        types.SimpleNamespace(name="model"), None, service.processor, {"replay"}, ImageLoader()
    )
    pipeline = front.pipeline(service, store, 3600)
    service.pipeline = lambda: pipeline
    return service


def erase(erasures, tenant="default"):
    with erasures.erasing(Selection(frozenset([tenant_id(tenant)]))):
        pass
    erasures.wait()


def keeps_anything(service):
    """Whether any cache under the pipeline has an entry of a scope, as all tenants' data has."""
    pipeline = service.pipeline()
    found = [getattr(pipeline, name) for name in pipeline.__slots__ if name != "service"]
    seen = set()
    while found:
        each = found.pop()
        if isinstance(each, Scope):
            return True
        if id(each) not in seen and not (callable(each) or isinstance(each, types.ModuleType)):
            seen.add(id(each))
            found += gc.get_referents(each)
    return False


def test_no_cache_keeps_anything_of_an_erased_tenant(store, service, responses, http):
    history = [each for n in range(5) for each in (user(f"{SECRET} {n}"), assistant("Hm."))]
    answer = responses.ask(*history, user(parts("And this?", drawn())), tools=[tool("f")])
    eventually(lambda: http.get("/status").json()["requests"])
    erase(store.erasures, "another")
    assert keeps_anything(service)
    assert http.get("/status").json()["requests"]

    erase(store.erasures)
    assert not keeps_anything(service)
    assert http.get("/status").json()["requests"] == []
    with pytest.raises(openai.BadRequestError, match="previous_response_id: not found"):
        responses.ask(user("more"), extra={"previous_response_id": answer.raw.id})
    assert responses.ask(user("more")).text == "A whale."


@pytest.mark.parametrize("stream", [False, True])
def test_a_running_request_ends_and_leaves_nothing(store, service, http, stream):
    service.script = ["A", threading.Event()]
    with ThreadPoolExecutor() as threads:
        body = {"input": SECRET, "stream": stream}
        asking = threads.submit(http.post, "/v1/responses", json=body)
        eventually(lambda: http.get("/status").json()["tokens"]["output"])
        erase(store.erasures)
        assert not service.open
        assert "its tenant's data was purged" in asking.result().text
    assert asking.result().status_code == (200 if stream else 400)
    assert not keeps_anything(service)
    assert http.get("/status").json()["requests"] == []


def test_a_call_that_ends_only_after_the_erasure_leaves_nothing(store, service):
    pipeline, call = service.pipeline(), RequestContext()
    board = StatusBoard(ModelRegistry.of(pipeline), None)
    board.begins(call)
    parsed = parse_request(pipeline, call.id, b'{"input": "private", "stream": true}')
    adapter = parsed.make_adapter(pipeline.prepare(call.id, parsed.prompts, parsed.settings))
    unfinished = pipeline.prepare("id", [Conversation([Message("user", SECRET)])], Settings())

    async def run():
        async with adapter.generation as call.generation:
            adapter.events(await call.generation.whole())
        service.script = ["A whale", threading.Event()]
        async with unfinished:
            await unfinished.read()
            await asyncio.to_thread(erase, store.erasures)

    asyncio.run(run())
    adapter.closing(None)
    board.ends(call)
    assert not keeps_anything(service)
    assert board.shown_to(call)["requests"] == []


def test_an_erasure_does_not_wait_for_a_reader_that_has_stopped_reading():
    async def run():
        service, erasures = ScriptedService("A whale.", processor=vision_processor()), Erasures()
        erasable = ErasableService(service, erasures, erasures.admit("default"))
        await anext(events := erasable.generate(request_for([5, 6])))
        await asyncio.to_thread(erase, erasures)
        assert not service.open
        with pytest.raises(ErasedError):
            await anext(events)

    asyncio.run(run())


def test_a_request_does_not_resume_while_a_purge_may_have_been_missed():
    async def run():
        erasures, resumed, doubts = Erasures(), asyncio.Event(), []
        permit, sent = erasures.admit("default"), []

        async def generate(request):
            await resumed.wait()
            sent.append(request)
            yield

        erasures.sources.append(types.SimpleNamespace(in_doubt=lambda: not doubts.append(1)))
        service = ErasableService(types.SimpleNamespace(generate=generate), erasures, permit)
        reading = asyncio.ensure_future(anext(service.generate(request_for([5]))))
        asyncio.get_running_loop().call_soon(resumed.set)
        while not (doubts or sent):
            await asyncio.sleep(0)
        await asyncio.to_thread(erase, erasures)
        assert not sent
        with pytest.raises(ErasedError):
            await reading

    asyncio.run(run())
