"""An engine that answers the fleet's calls. Its role only tells the gateways what to send it."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import replace

from rorqual.core.errors import RorqualError
from rorqual.core.events import Finished, Prefilled
from rorqual.core.request import Request
from rorqual.distributed import messages as m
from rorqual.distributed.policies.work import Costs, Load
from rorqual.distributed.rpc import frames
from rorqual.distributed.rpc.client import RpcClients
from rorqual.distributed.rpc.server import RpcServer
from rorqual.distributed.rpc.sockets import Sockets
from rorqual.distributed.secret import Secret
from rorqual.distributed.tally import Share, total
from rorqual.engine import Engine
from rorqual.engine.connector.peer import PullRequest

log = logging.getLogger(__name__)

STALL_SECONDS = 120  # An engine with requests that takes no step for this long is frozen.
_LOADING_RATE = 400e6  # Bytes a second, until a transfer has been timed.
_LOADING_LATENCY = 0.02
_TIMED_BYTES = 16 << 20
_LINGER = 1.5  # Seconds after its last request has moved, for the KV to be asked for.
_HANDOVER_SECONDS = 30
_REMEMBERED_PROMPTS = 4096


class Worker:
    """It belongs to the running event loop. Its owner closes the engine."""

    def __init__(self, engine: Engine, role: m.Role, model: str, secret: Secret, host: str) -> None:
        self.retired = asyncio.Event()
        self._engine, self._role, self._model, self._host = engine, role, model, host
        self._sockets = Sockets(secret)
        self._links = RpcClients(self._sockets)
        self.rpc_server = RpcServer(self._sockets, host, self._answer)
        self._shares: dict[Share, bytes] = {}  # With the peer that gave each.
        self._leaves_at = math.inf
        self._retiring: asyncio.Task[None] | None = None
        self._exports = 0
        self._prefilled: deque[int] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._work = 0.0
        self._rate = _LOADING_RATE
        self._turnover = _Turnover(engine.limits.context)
        self._steps, self._stalled, self._checked_at = 0, 0.0, time.monotonic()

    def retire(self, seconds: float) -> None:
        self._leaves_at = min(time.monotonic() + seconds, self._leaves_at)
        self._retiring = self._retiring or asyncio.create_task(self._wait_until_unused())

    async def close(self) -> None:
        await self.rpc_server.close()
        self._links.close()
        self._sockets.close()

    async def _answer(self, peer: bytes, call: m.Call) -> AsyncGenerator[m.Reply, None]:
        if isinstance(call, m.Generate | m.Fetch | m.Export):
            call.request.check(self._engine.info.vocab_size, self._engine.info.max_context)
        match call:
            case m.Watch():
                while not self._is_frozen():
                    yield self._report(peer)
                    await asyncio.sleep(frames.BEAT_SECONDS)
            case m.Generate():
                with self._sharing(peer, call.load) as share:
                    async with aclosing(self._generate(call, share)) as replies:
                        async for reply in replies:
                            yield reply
            case m.Fetch():
                with self._sharing(peer, call.load):
                    await self._fetch(call)
            case m.Export():
                # A decoder that had to wait for room may come after the prompt was evicted.
                follows = call.follows and _prompt_key(call.request) not in self._prefilled
                self._exports += 1
                try:
                    export = self._engine.handoff.export(call.request, call.wanted, follows)
                    async with aclosing(export) as parcels:
                        async for parcel in parcels:
                            yield parcel
                finally:
                    self._exports -= 1
            case m.Encode() if encoder := self._engine.encoder:
                with self._sharing(peer, call.load):
                    encoder.check(call.request)
                    began, sharers = time.monotonic(), len(self._shares)
                    await encoder.pictures(call.request)
                    self._work += (time.monotonic() - began) / sharers
            case m.AskRows() if encoder := self._engine.encoder:
                for image in call.request.images:
                    if rows := await encoder.known_rows(image, call.request):
                        yield m.Rows(rows)
            case m.Retire():
                self.retire(call.seconds)

    @contextlib.contextmanager
    def _sharing(self, peer: bytes, load: Load) -> Iterator[Share]:
        self._shares[share := Share(load)] = peer
        try:
            yield share
        finally:
            del self._shares[share]

    async def _generate(self, call: m.Generate, share: Share) -> AsyncGenerator[m.Reply, None]:
        request, costs = call.request, self._costs()
        self._work += call.load.seconds
        await self._borrow_rows(request, call.rows_from)
        async with aclosing(self._engine.generate(request)) as events:
            async for event in events:
                share.follow(event, len(request.prompt), costs)
                if isinstance(event, Prefilled):
                    self._prefilled.append(_prompt_key(request))
                yield event
                if time.monotonic() >= self._leaves_at and not isinstance(event, Finished):
                    break
            else:
                return
        yield m.Moved()

    async def _borrow_rows(self, request: Request, sources: tuple[str | None, ...]) -> None:
        """Failing that, the engine encodes the image itself."""
        encoder, failed = self._engine.encoder, set[str]()
        for image, source in zip(request.images, sources, strict=False):
            if not (encoder and source) or source in failed:
                continue
            if not await encoder.known_rows(image, request):
                ask = m.AskRows(m.prefix_of(replace(request, prompt=(), output=(), images=[image])))
                try:
                    for rows in await self._links.to(source).finish(ask):
                        if isinstance(rows, m.Rows):
                            encoder.keep_rows(image, request, rows.data)
                except RorqualError:
                    failed.add(source)

    async def _fetch(self, call: m.Fetch) -> None:
        def export(wanted: PullRequest) -> AsyncGenerator[m.Reply, None]:
            return self._links.to(call.source).call(m.Export(call.request, wanted, call.follows))

        handoff, began = self._engine.handoff, time.monotonic()
        before = handoff.received_tokens
        await handoff.receive(call.request, export)
        size = (handoff.received_tokens - before) * self._engine.token_bytes
        if size > _TIMED_BYTES and not call.follows:
            self._rate += (size / (time.monotonic() - began) - self._rate) / 4

    async def _wait_until_unused(self) -> None:
        unused_since = time.monotonic()
        while time.monotonic() < min(unused_since + _LINGER, self._leaves_at + _HANDOVER_SECONDS):
            await asyncio.sleep(_LINGER / 10)
            if self._shares or self._exports:
                unused_since = time.monotonic()
        self.retired.set()

    def _is_frozen(self) -> bool:
        stats, now = self._engine.stats(), time.monotonic()
        # A longer gap is a pause of the whole process, in which the engine could take no step.
        self._stalled += min(now - self._checked_at, 2 * frames.BEAT_SECONDS)
        if stats.steps != self._steps or not stats.running:
            self._stalled = 0
        self._steps, self._checked_at = stats.steps, now
        return self._stalled > STALL_SECONDS

    def _costs(self) -> Costs:
        cost, step = self._engine.cost, self._engine.limits.step_tokens
        pair = (cost.attention(step, step) - cost.attention(step, 0)) / step**2
        loaded = self._engine.token_bytes / self._rate
        return Costs(cost.chunk(1, 0), pair, loaded, _LOADING_LATENCY)

    def _report(self, peer: bytes) -> m.Report:
        engine, stats = self._engine, self._engine.stats()
        arrived = stats.computed_tokens + engine.handoff.received_tokens
        arrived += sum(tier.hit_tokens for tier in stats.tiers[1:])
        return m.Report(
            role=self._role,
            model=self._model,
            host=self._host,
            pid=os.getpid(),
            info=engine.info,
            stats=stats,
            costs=self._costs(),
            others=total((share for share, giver in self._shares.items() if giver != peer), Load()),
            capacity=engine.limits.context,
            remembers=self._turnover.seconds(time.monotonic(), arrived),
            stores=len(stats.tiers) > 1,
            work=self._work,
            received_tokens=engine.handoff.received_tokens,
            retiring=self._retiring is not None,
        )


def exit_on_failure(engine: Engine) -> None:
    """End this process if its back end is lost. Gateways then fail over, and Ray starts another."""

    def leave(failure: Future[str]) -> None:
        log.error("this worker ends: %s", failure.result())
        os._exit(1)

    engine.failure.add_done_callback(leave)


def _prompt_key(request: Request) -> int:
    return hash((request.id, request.scope, *request.prompt, *request.output))


class _Turnover:
    """How long it took for as many tokens to arrive as the memory holds."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._marks: deque[tuple[float, int]] = deque([(-math.inf, 0)])

    def seconds(self, now: float, arrived: int) -> float:
        if arrived - self._marks[-1][1] > self._capacity / 64:
            self._marks.append((now, arrived))
        while arrived - self._marks[0][1] > self._capacity:
            self._marks.popleft()
        return now - self._marks[0][0]
