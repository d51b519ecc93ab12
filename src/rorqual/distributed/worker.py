"""The worker: an RPC server around an engine. Each rank of a group is one too."""

import asyncio
import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import reduce

from rorqual.core.errors import RorqualError
from rorqual.core.events import Finished, Prefilled
from rorqual.core.request import Request
from rorqual.distributed import messages as m
from rorqual.distributed.policies.work import Costs, Load, RequestLoad
from rorqual.distributed.rpc.client import RpcClients
from rorqual.distributed.rpc.protocol import Transport
from rorqual.distributed.rpc.server import Replies, RpcServer
from rorqual.engine import Engine
from rorqual.engine.connector.peer import PullRequest

_LOADING_RATE = 400e6  # Bytes a second, until a transfer has been timed.
_LOADING_LATENCY = 0.02
_TIMED_BYTES = 16 << 20
_HANDOVER_SECONDS = 30
_REMEMBERED_PROMPTS = 4096


class Worker:
    """Answers the calls in `messages`. Its role only tells the gateways what to send it.

    It belongs to the running event loop. Its owner closes the engine and the transport.
    """

    def __init__(
        self,
        engine: Engine,
        role: m.Role,
        model: str,
        transport: Transport,
        stall_seconds: float = 120,
        linger_seconds: float = 1.5,
    ) -> None:
        """An engine with requests that takes no step for `stall_seconds` counts as frozen.

        A retiring worker stays for `linger_seconds` after its last request, whose KV may be wanted.
        """
        self.retired = asyncio.Event()
        self._engine, self._role, self._model, self._transport = engine, role, model, transport
        self._stall_seconds, self._linger_seconds = stall_seconds, linger_seconds
        self._clients = RpcClients(transport)
        self.rpc_server = RpcServer(transport, self._answer)
        self._requests: dict[RequestLoad, Hashable] = {}  # With the client that sent each.
        self._fetching = asyncio.Lock()
        self._leaves_at = math.inf
        self._retiring: asyncio.Task[None] | None = None
        self._exports = 0
        self._prefilled: deque[int] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._work = 0.0
        self._rate = _LOADING_RATE
        self._turnover = _Turnover(engine.limits.context)
        self._steps, self._stalled, self._checked_at = 0, 0.0, time.monotonic()

    def retire(self, seconds: float) -> None:
        """Take no new work, hand over what still runs after so long, and then be `retired`."""
        self._leaves_at = min(time.monotonic() + seconds, self._leaves_at)
        self._retiring = self._retiring or asyncio.create_task(self._wait_until_unused())

    async def close(self) -> None:
        await self.rpc_server.close()
        self._clients.close()

    async def _answer(self, peer: Hashable, call: m.RpcCall) -> Replies:
        if isinstance(call, m.Generate | m.Fetch | m.Export):
            call.request.check(self._engine.info.vocab_size, self._engine.info.max_context)
        match call:
            case m.Watch():
                while not self._is_frozen():
                    yield self._report(peer)
                    await asyncio.sleep(self._transport.heartbeat.seconds)
            case m.Generate():
                async with aclosing(self._generate(peer, call)) as replies:
                    async for reply in replies:
                        yield reply
            case m.Fetch():
                with self._counting(peer, call.load):
                    async with self._fetching if call.in_turn else contextlib.nullcontext():
                        await self._fetch(call)
            case m.Export():
                # A decoder that had to wait for room may come after the prompt was evicted.
                follows = call.follows and _prompt_key(call.request) not in self._prefilled
                self._exports += 1
                try:
                    transfer = self._engine.peer_transfer
                    export = transfer.export(call.request, call.wanted, follows)
                    async with aclosing(export) as chunks:
                        async for chunk in chunks:
                            yield chunk
                finally:
                    self._exports -= 1
            case m.Encode() if encoder := self._engine.encoder:
                with self._counting(peer, call.load):
                    encoder.check(call.request)
                    began, sharers = time.monotonic(), len(self._requests)
                    await encoder.embeddings(call.request)
                    self._work += (time.monotonic() - began) / sharers
            case m.GetEmbedding() if encoder := self._engine.encoder:
                for image in call.request.images:
                    if rows := await encoder.known_rows(image, call.request):
                        yield m.Embedding(rows)
            case m.Retire():
                self.retire(call.seconds)
                if call.waits:
                    await self.retired.wait()

    @contextlib.contextmanager
    def _counting(self, peer: Hashable, load: Load) -> Iterator[RequestLoad]:
        self._requests[share := RequestLoad(load)] = peer
        try:
            yield share
        finally:
            del self._requests[share]

    async def _generate(self, peer: Hashable, call: m.Generate) -> Replies:
        request, costs = call.request, self._costs()
        self._work += call.load.seconds
        with self._counting(peer, call.load) as share:
            await self._fetch_embeddings(request, call.embeddings_from)
            try:
                async with aclosing(self._engine.generate(request)) as events:
                    async for event in events:
                        share.follow(event, len(request.prompt), costs)
                        if isinstance(event, Prefilled):
                            self._prefilled.append(_prompt_key(request))
                        yield event
                        if isinstance(event, Finished):
                            return
                        if time.monotonic() >= self._leaves_at:
                            break
            except RorqualError:
                if self._engine.member and self._engine.member.broken.done():
                    await asyncio.Future()  # Until this rank closes; then the caller fails over.
                raise
            yield m.Moved()

    async def _fetch_embeddings(self, request: Request, sources: tuple[str | None, ...]) -> None:
        """Fetch the images' embeddings. The engine encodes those that do not arrive."""
        encoder, failed = self._engine.encoder, set[str]()
        for image, source in zip(request.images, sources, strict=False):
            if not (encoder and source) or source in failed:
                continue
            if not await encoder.known_rows(image, request):
                alone = m.prefix_of(replace(request, prompt=(), output=(), images=[image]))
                try:
                    for rows in await self._clients.to(source).finish(m.GetEmbedding(alone)):
                        if isinstance(rows, m.Embedding):
                            encoder.keep_rows(image, request, rows.data)
                except RorqualError:
                    failed.add(source)

    async def _fetch(self, call: m.Fetch) -> None:
        def export(wanted: PullRequest) -> Replies:
            return self._clients.to(call.source).call(m.Export(call.request, wanted, call.follows))

        transfer, began = self._engine.peer_transfer, time.monotonic()
        before = transfer.received_tokens
        await transfer.receive(call.request, export)
        size = (transfer.received_tokens - before) * self._engine.token_bytes
        if size > _TIMED_BYTES and not call.follows:
            self._rate += (size / (time.monotonic() - began) - self._rate) / 4

    async def _wait_until_unused(self) -> None:
        unused_since, linger = time.monotonic(), self._linger_seconds
        while time.monotonic() < min(unused_since + linger, self._leaves_at + _HANDOVER_SECONDS):
            await asyncio.sleep(linger / 10)
            if self._requests or self._exports:
                unused_since = time.monotonic()
        self.retired.set()

    def _is_frozen(self) -> bool:
        stats, now = self._engine.stats(), time.monotonic()
        # A longer gap is a pause of the whole process, in which the engine could take no step.
        self._stalled += min(now - self._checked_at, 2 * self._transport.heartbeat.seconds)
        if stats.steps != self._steps or not stats.running:
            self._stalled = 0
        self._steps, self._checked_at = stats.steps, now
        return self._stalled > self._stall_seconds

    def _costs(self) -> Costs:
        cost, step = self._engine.cost, self._engine.limits.step_tokens
        pair = (cost.attention(step, step) - cost.attention(step, 0)) / step**2
        loaded = self._engine.token_bytes / self._rate
        return Costs(cost.chunk(1, 0), pair, loaded, _LOADING_LATENCY)

    def _report(self, peer: Hashable) -> m.WorkerReport:
        engine, stats = self._engine, self._engine.stats()
        arrived = stats.computed_tokens + engine.peer_transfer.received_tokens
        arrived += sum(tier.hit_tokens for tier in stats.tiers[1:])
        others = (each.load for each, sender in self._requests.items() if sender != peer)
        return m.WorkerReport(
            role=self._role,
            model=self._model,
            host=self._transport.host,
            pid=os.getpid(),
            info=engine.info,
            stats=stats,
            costs=self._costs(),
            others=reduce(Load.plus, others, Load()),
            capacity=engine.limits.context,
            cache_seconds=self._turnover.seconds(time.monotonic(), arrived),
            stores=len(stats.tiers) > 1,
            work=self._work,
            received_tokens=engine.peer_transfer.received_tokens,
            retiring=self._retiring is not None,
        )


def _prompt_key(request: Request) -> int:
    return hash((request.id, request.scope, *request.prompt, *request.output))


class _Turnover:
    """Measures how long it took for as many tokens to arrive as the memory holds."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._marks: deque[tuple[float, int]] = deque([(-math.inf, 0)])

    def seconds(self, now: float, arrived: int) -> float:
        if arrived - self._marks[-1][1] > self._capacity / 64:
            self._marks.append((now, arrived))
        while arrived - self._marks[0][1] > self._capacity:
            self._marks.popleft()
        return now - self._marks[0][0]
