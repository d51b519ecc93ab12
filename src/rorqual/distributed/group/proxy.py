"""A group as one worker of a fleet: an RPC server that passes each call to the right rank."""

import asyncio
import contextlib
import os
from collections.abc import Hashable
from contextlib import aclosing, closing
from dataclasses import replace

from cachetools import LRUCache

from rorqual.core.errors import RorqualError
from rorqual.core.events import Token
from rorqual.core.service import ExpertStats, ServiceStats, add_up
from rorqual.distributed import messages as m
from rorqual.distributed.group.supervisor import RankGroup
from rorqual.distributed.rpc.client import LostError, RpcClients
from rorqual.distributed.rpc.protocol import Transport
from rorqual.distributed.rpc.server import Replies, RpcServer

_REMEMBERED_REQUESTS = 1 << 14


class GroupProxy:
    """Stands in for a `Worker`. Close it once its group is broken, and its callers fail over."""

    def __init__(self, group: RankGroup, transport: Transport, restarts: int) -> None:
        self.retired = asyncio.Event()
        self._group, self._transport = group, transport
        self._past = ServiceStats(experts=ExpertStats(ranks=0, restarts=restarts))
        self._clients = RpcClients(transport)
        self._gateways: dict[Hashable, RpcClients] = {}  # So that ranks can tell gateways apart.
        self._ranks: LRUCache[str, int] = LRUCache(_REMEMBERED_REQUESTS)  # By the request's id.
        self._routed = asyncio.Condition()
        self._retiring: set[asyncio.Task[None]] = set()
        self.rpc_server = RpcServer(transport, self._answer)

    def retire(self, seconds: float) -> None:
        async def retire_ranks() -> None:
            call, ranks = m.Retire(seconds, waits=True), self._group.addresses
            with contextlib.suppress(RorqualError):
                await asyncio.gather(*(self._clients.to(rank).finish(call) for rank in ranks))
                self.retired.set()

        self._retiring.add(asyncio.create_task(retire_ranks()))

    async def close(self) -> None:
        await self.rpc_server.close()
        self._clients.close()

    async def _answer(self, peer: Hashable, call: m.RpcCall) -> Replies:
        match call:
            case m.Watch():
                replies = self._watch(peer)
            case m.Generate() | m.Fetch():
                replies = self._route(call, self._gateways.get(peer, self._clients))
            case m.Export():
                replies = self._group.call(await self._holder(call), call, self._clients)
            case m.Encode() | m.GetEmbedding():
                replies = self._ask_all(call)
            case m.Retire():
                self.retire(call.seconds)
                return
        try:
            async with aclosing(replies):
                async for reply in replies:
                    yield reply
        except LostError:
            await asyncio.Future()  # Until it is closed, or the caller would try here again.

    async def _route(self, call: m.Generate | m.Fetch, clients: RpcClients) -> Replies:
        """Keep a request on its rank, so that it finds the KV that was fetched for it."""
        request, output = call.request, list(call.request.output)
        with self._group.router.route(request, output, self._ranks.get(request.id)) as to:
            self._ranks[request.id] = to.rank
            async with self._routed:
                self._routed.notify_all()
            async with aclosing(self._group.submit(call, to, clients)) as replies:
                async for reply in replies:
                    if isinstance(reply, Token):
                        output.append(reply.id)
                    yield reply

    async def _holder(self, call: m.Export) -> int:
        if not call.follows:
            return self._group.router.holder(call.request)
        async with self._routed:  # The reader may have come before the request.
            await self._routed.wait_for(lambda: call.request.id in self._ranks)
        return self._ranks[call.request.id]

    async def _ask_all(self, call: m.Encode | m.GetEmbedding) -> Replies:
        for rank in range(len(self._group.addresses)):
            for reply in [each async for each in self._group.call(rank, call, self._clients)]:
                yield reply

    async def _watch(self, peer: Hashable) -> Replies:
        with closing(RpcClients(self._transport)) as clients:
            self._gateways[peer] = clients
            try:
                while True:
                    report = await self._group.report(clients)
                    stats = add_up([self._past, report.stats])
                    yield replace(report, host=self._transport.host, pid=os.getpid(), stats=stats)
                    await asyncio.sleep(self._transport.heartbeat.seconds)
            finally:
                self._gateways.pop(peer, None)
