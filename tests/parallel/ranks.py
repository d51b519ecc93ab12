"""Groups whose ranks are engines in this process, and replies to compare with one process's."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.engine import Engine
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.driving import random_tokens, request_for
from tests.seaweedfs import free_ports
from tests.waiting import eventually

OPTIONS = {"threads": 1, "memory": 1 << 26}


def network(model):
    return load_model(Checkpoint.open(str(model)))


def requests(count, tokens=24):
    """Their prompts repeat themselves, so that lookup has drafts to offer."""
    return [
        request_for(3 * random_tokens(5 + 19 * i, i), tokens, Sampling(seed=i), id=str(i))
        for i in range(count)
    ]


async def tokens_of(service, request):
    return [event async for event in service.generate(request) if isinstance(event, Token)]


def serve(services, asked):
    """All at once, dealt out in turn."""

    async def together():
        each = (tokens_of(services[i % len(services)], r) for i, r in enumerate(asked))
        return await asyncio.gather(*each)

    return asyncio.run(together())


def serve_until(condition, services, asked):
    """A balancer counts on a thread of its own, which may sleep through any number of steps."""
    eventually(lambda: serve(services, asked) and condition())


def served_alone(model, asked, **options):
    """Each of them cold, by one process, without drafts."""
    options = EngineOptions(**OPTIONS | options | {"draft": "off"})
    with closing(Engine.open(network(model), options)) as engine:
        return [serve([engine], [request])[0] for request in asked]


@contextmanager
def meeting(link):
    if link == "gloo":
        yield f"tcp://127.0.0.1:{free_ports(1)[0]}"
    else:
        with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket's name.
            yield folder


def on_every_rank(width, work):
    """What each call returned or raised."""
    with ThreadPoolExecutor(width) as threads:
        futures = [threads.submit(work, index) for index in range(width)]
    return [future.exception() or future.result() for future in futures]


@contextmanager
def open_ranks(model, width, link="memory", timeout=60, **options):
    def open_rank(index):
        rank = Rank(index=index, world_size=width, init_method=place, timeout=timeout)
        return Engine.open_rank(rank, network(model), EngineOptions(**OPTIONS | options))

    with meeting(link) as place:
        opened = on_every_rank(width, open_rank)
        engines = [each for each in opened if isinstance(each, Engine)]
        try:
            for failure in (each for each in opened if not isinstance(each, Engine)):
                raise failure
            yield engines
        finally:
            on_every_rank(width, lambda index: engines[index].close())
