"""A fleet on one event loop: real engines and sockets, and the test in place of a launcher."""

import asyncio
import itertools
import math
import time
from contextlib import aclosing, closing, contextmanager
from pathlib import Path

from rorqual.core.events import Finished, Prefilled, Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.service import ServiceInfo
from rorqual.distributed.gateway.gateway import Gateway, GatewayOptions
from rorqual.distributed.gateway.registry import Listed
from rorqual.distributed.index.index import Index
from rorqual.distributed.rpc.curve import CurveTransport
from rorqual.distributed.rpc.protocol import Heartbeat
from rorqual.distributed.secret import Secret, users_secret
from rorqual.distributed.spec import WorkerName, WorkerSpec
from rorqual.distributed.worker import Worker
from rorqual.engine import Engine
from rorqual.loading import ModelFrontend
from rorqual.store.store import Store
from tests.engine.fake_backend import FakeBackend

CONTEXT = 2000
QUICK_BEATS = Heartbeat(0.05, 40)  # Silence is noticed in two seconds.
SPEC = WorkerSpec(engine_factory="", model="model", engine=EngineOptions(), store=StoreOptions())


class Paced(FakeBackend):
    """Slow enough to be interrupted. It launches only while `gate`, if it has one, is open."""

    gate = None
    crawls_from = math.inf

    def __init__(self, **options):
        super().__init__(**{"page_tokens": 16, "pages": 400, "rates": (1e-3, 1e-3)} | options)

    def launch(self, step):
        if self.gate:
            assert self.gate.wait(60)
        time.sleep(0.1 if any(each.start >= self.crawls_from for each in step.chunks) else 0.002)
        return super().launch(step)


@contextmanager
def crawling(position=230):
    """Meanwhile replies hardly move beyond that position, so none ends before its fault comes.

    Unlike a gate, it lets engines export their pages and close.
    """
    Paced.crawls_from = position
    try:
        yield
    finally:
        Paced.crawls_from = math.inf


def opener(model, *store, **options):
    front = ModelFrontend.open(str(model))
    options = EngineOptions(**{"memory": 2**24, "threads": 1, "draft": "off"} | options)
    storing = StoreOptions(locations=tuple(map(str, store)))
    return lambda: front.open_engine(options, Store.open(storing))


def fake_engine(backend=None, numerics_id="fake", context=CONTEXT):
    info = ServiceInfo(numerics_id=numerics_id, vocab_size=300, max_context=context, summary="")
    return Engine(backend or Paced(), Store(), info, 100, speculation=None)


async def until(condition, seconds=60):
    """`eventually`, for what needs this event loop to come about."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.01)


class Reply:
    """A request that is being served."""

    def __init__(self, service, request):
        self.request, self.events = request, []
        self.task = asyncio.create_task(self._follow(service))

    def __await__(self):
        yield from self.task.__await__()
        kinds = [type(event) for event in self.events]
        assert kinds.count(Prefilled) == kinds.count(Finished) == 1
        assert kinds[-1] is Finished
        return self

    @property
    def tokens(self):
        return [event for event in self.events if isinstance(event, Token)]

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def cached(self):
        return next(each.cached_tokens for each in self.events if isinstance(each, Prefilled))

    async def _follow(self, service):
        async with aclosing(service.generate(self.request)) as events:
            async for event in events:
                self.events.append(event)


async def served_alone(engine, request):
    with closing(engine):
        return await Reply(engine, request)


class Post:
    def __init__(self, name, role, engine, secret, **intervals):
        self.name, self.role, self.engine = name, role, engine
        self.transport = CurveTransport(secret, heartbeat=QUICK_BEATS)
        self.worker = Worker(engine, role, "model", self.transport, **intervals)
        self.dead = False

    @property
    def computed(self):
        return self.engine.stats().computed_tokens

    @property
    def received(self):
        return self.engine.peer_transfer.received_tokens

    @property
    def running(self):
        return self.engine.stats().running

    async def kill(self):
        if not self.dead:
            self.dead = True
            await self.worker.close()
            self.transport.close()
            await asyncio.to_thread(self.engine.close)

    def freeze(self):
        """Its connections stay open, and nothing passes."""
        self.worker.rpc_server._take = lambda peer, frame: None
        self.worker.rpc_server._tasks[1].cancel()  # Nor does it drop its clients.
        for peer in self.worker.rpc_server._peers.values():
            peer.outbox._send = lambda data: None


class Fleet:
    """Leaving it checks that no worker has kept a page."""

    def __init__(self, *roles, engine=fake_engine, vocabulary=None, **options):
        self.secret = Secret(Path(users_secret()))
        self.posts, self.gateways = [], []
        self._roles, self._engine, self._vocabulary = roles, engine, vocabulary
        # KV that is late is computed instead, which would spoil the counts of computed tokens.
        self._options = GatewayOptions(**{"fetch_seconds": 60} | options)
        self._transports = []
        self._numbers = itertools.count()

    async def __aenter__(self):
        self.gateway = await self.add_gateway()
        for role in self._roles:
            await self.add(role)
        return self

    async def __aexit__(self, kind, *details):
        try:
            if kind is None:
                await self.audit()
        finally:
            for gateway in self.gateways:
                gateway.close()
            for transport in self._transports:
                transport.close()
            for post in self.posts:
                await post.kill()

    async def audit(self):
        def holds_nothing(post):
            loop = post.engine._loop
            pools = [kind.pool for kind in loop.state.kinds if kind.pool]
            return not (any(pool.held for pool in pools) or loop.transfers.pinned)

        await until(lambda: all(post.dead or holds_nothing(post) for post in self.posts))
        workers = [each for gateway in self.gateways for each in gateway.registry.workers.values()]
        await until(lambda: not any(handle.requests for handle in workers))

    async def add_gateway(self, index=None):
        self._transports.append(transport := CurveTransport(self.secret, heartbeat=QUICK_BEATS))
        index, key = index or Index(), self.secret.key("index")
        gateway = Gateway("model", transport, index, key, self._options, self._vocabulary)
        self.gateways.append(gateway)
        await self._list()
        return gateway

    async def add(self, role, engine=None, name=None, **intervals):
        name = name or str(WorkerName(role, 1, next(self._numbers), "test"))
        post = Post(name, role, engine or self._engine(), self.secret, **intervals)
        self.posts.append(post)
        await self._list()
        return post

    def of(self, role):
        return [post for post in self.posts if post.role == role and not post.dead]

    def ask(self, request):
        return Reply(self.gateway, request)

    @property
    def moves(self):
        return self.gateway.stats().moves

    async def _list(self):
        living = [post for post in self.posts if not post.dead]
        listing = {post.name: Listed(post.role, post.worker.rpc_server.address) for post in living}
        for gateway in self.gateways:
            gateway.registry.update(listing)
        workers = [g.registry.workers[post.name] for g in self.gateways for post in living]
        await until(lambda: all(each.reported for each in workers))
