import asyncio
import threading

import pytest

from rorqual.core.errors import EngineError, OverloadedError
from rorqual.core.events import Accepted
from rorqual.frontend.settings import Settings
from tests.frontend.families import bytewise_processor
from tests.scripted import ScriptedService

PROCESSOR = bytewise_processor()


def prepare(service, prompts=("hi",), **settings):
    return service.pipeline().prepare("id", prompts, Settings.of(**settings))


def test_a_slow_reader_gets_longer_deltas_and_holds_nothing_up():
    service = ScriptedService("one two three four STOP never", processor=PROCESSOR)

    async def read_late():
        async with prepare(service, stop=" STOP") as generation:
            while service.open:
                await asyncio.sleep(0)
            return await generation.read(), await generation.read()

    [delta], nothing = asyncio.run(read_late())
    assert (delta.text, delta.finish, nothing) == ("one two three four", "stop", [])
    assert len(service.cancelled) == 1


def test_a_refusal_withdraws_the_requests_before_it():
    service = ScriptedService(threading.Event(), processor=PROCESSOR)
    service.refuse = lambda request: request.sampling.choice == 2 and OverloadedError("full")

    async def enter():
        with pytest.raises(OverloadedError):
            await prepare(service, n=4).__aenter__()
        return service.open, len(service.cancelled)

    assert asyncio.run(enter()) == (0, 2)


def test_leaving_at_once_cancels():
    service = ScriptedService("never read", processor=PROCESSOR)

    async def leave():
        async with prepare(service):
            pass
        return service.open, len(service.cancelled)

    assert asyncio.run(leave()) == (0, 1)


def test_one_failure_ends_the_call_without_waiting_for_the_rest():
    service = ScriptedService(processor=PROCESSOR)
    service.script = lambda r: [EngineError("broke") if r.sampling.choice else threading.Event()]

    async def run():
        with pytest.raises(EngineError, match="broke"):
            async with prepare(service, n=2) as generation:
                await generation.whole()
        return service.open

    assert asyncio.run(run()) == 0


def test_a_service_that_falls_silent_is_an_error_and_no_finished_reply():
    class Silent(ScriptedService):
        async def generate(self, request):
            yield Accepted()

    async def run():
        async with prepare(Silent(processor=PROCESSOR)) as generation:
            await generation.whole()

    with pytest.raises(EngineError, match="without finishing"):
        asyncio.run(run())
