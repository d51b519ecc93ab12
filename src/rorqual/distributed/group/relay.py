"""A group as one worker of a fleet. Each rank answers calls as a worker does, and this passes every
call to the right one."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import replace
from functools import reduce

from rorqual.core.errors import EngineError, RorqualError
from rorqual.core.events import Prefilled, Token
from rorqual.core.service import ExpertStats, ServiceStats, add_up
from rorqual.distributed import messages as m
from rorqual.distributed.group.data_parallel import DataParallelRouter
from rorqual.distributed.policies.work import Load
from rorqual.distributed.rpc.client import LostError, RpcClient, RpcClients
from rorqual.distributed.rpc.server import RpcServer
from rorqual.distributed.rpc.sockets import Sockets
from rorqual.distributed.secret import Secret

_REMEMBERED_HOMES = 1 << 14
_NOTICE_SECONDS = 1  # For a rank that has failed a call to show that its group is broken.


class Relay:
    """It belongs to the running event loop. Close it once it is `broken`, and callers fail over."""

    def __init__(self, ranks: Sequence[str], secret: Secret, host: str, restarts: int = 0) -> None:
        """`ranks` are the addresses of their workers."""
        self.broken = asyncio.Event()
        self._ranks, self._host = ranks, host
        self._past = ServiceStats(experts=ExpertStats(ranks=0, restarts=restarts))
        self._sockets = Sockets(secret)
        self._shared = RpcClients(self._sockets)
        self._gateways: dict[bytes, RpcClients] = {}  # So that ranks can tell the gateways apart.
        self._dp_router = DataParallelRouter(len(ranks))
        self._homes: OrderedDict[str, int] = OrderedDict()  # By the request's id.
        self._dealt = asyncio.Condition()
        self._retiring: set[asyncio.Task[None]] = set()
        self.rpc_server = RpcServer(self._sockets, host, self._answer)

    def retire(self, seconds: float) -> None:
        async def tell(rank: int) -> None:
            with contextlib.suppress(RorqualError):
                await self._link(rank).finish(m.Retire(seconds))

        self._retiring.update(asyncio.create_task(tell(rank)) for rank in range(len(self._ranks)))

    async def close(self) -> None:
        await self.rpc_server.close()
        self._shared.close()
        self._sockets.close()

    async def _answer(self, peer: bytes, call: m.Call) -> AsyncGenerator[m.Reply, None]:
        try:
            async with aclosing(self._pass_on(peer, call)) as replies:
                async for reply in replies:
                    yield reply
        except EngineError as error:
            if isinstance(error, LostError):
                self.broken.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_NOTICE_SECONDS):
                    await self.broken.wait()
                await asyncio.Future()  # Until it is closed, or the caller would try here again.
            raise

    async def _pass_on(self, peer: bytes, call: m.Call) -> AsyncGenerator[m.Reply, None]:
        match call:
            case m.Watch():
                replies = self._watch(peer)
            case m.Generate() | m.Fetch():
                replies = self._at_home(peer, call)
            case m.Export():
                replies = self._link(await self._holder(call)).call(call)
            case m.Encode() | m.AskRows():
                replies = self._ask_all(call)
            case m.Retire():
                self.retire(call.seconds)
                return
        async with aclosing(replies):
            async for reply in replies:
                yield reply

    async def _at_home(
        self, peer: bytes, call: m.Generate | m.Fetch
    ) -> AsyncGenerator[m.Reply, None]:
        """A request keeps its rank, so that it finds the KV that was fetched for it."""
        request, output = call.request, list(call.request.output)
        with self._dp_router.deal(request, output, self._homes.pop(request.id, None)) as ticket:
            self._homes[request.id] = ticket.rank
            if len(self._homes) > _REMEMBERED_HOMES:
                self._homes.popitem(last=False)
            async with self._dealt:
                self._dealt.notify_all()
            link = self._link(ticket.rank, peer)
            if ticket.source is not None:
                with contextlib.suppress(RorqualError):  # What does not arrive is computed.
                    await link.finish(
                        m.Fetch(m.prefix_of(request), self._ranks[ticket.source], False)
                    )
            async with aclosing(link.call(call)) as replies:
                async for reply in replies:
                    if isinstance(reply, Token):
                        output.append(reply.id)
                    elif isinstance(reply, Prefilled):
                        ticket.coming.clear()
                    yield reply

    async def _holder(self, call: m.Export) -> int:
        if not call.follows:
            return self._dp_router.holder(call.request)
        async with self._dealt:  # The reader may have come before the request.
            await self._dealt.wait_for(lambda: call.request.id in self._homes)
        return self._homes[call.request.id]

    async def _ask_all(self, call: m.Encode | m.AskRows) -> AsyncGenerator[m.Reply, None]:
        for rank in range(len(self._ranks)):
            for reply in await self._link(rank).finish(call):
                yield reply

    async def _watch(self, peer: bytes) -> AsyncGenerator[m.Reply, None]:
        async with AsyncExitStack() as stack:
            self._gateways[peer] = stack.enter_context(closing(RpcClients(self._sockets)))
            stack.callback(self._gateways.pop, peer, None)
            watches = [
                await stack.enter_async_context(aclosing(self._link(rank, peer).call(m.Watch())))
                for rank in range(len(self._ranks))
            ]
            while True:
                replies = [await anext(watch, None) for watch in watches]
                if len(reports := [r for r in replies if isinstance(r, m.Report)]) < len(replies):
                    raise LostError("a rank has stopped taking steps")
                yield self._as_one(reports)

    def _as_one(self, reports: list[m.Report]) -> m.Report:
        """Its capacity and work are those of one rank, as gateways count its load."""
        return replace(
            reports[0],
            host=self._host,
            pid=os.getpid(),
            info=min((each.info for each in reports), key=lambda info: info.max_context),
            stats=add_up([self._past, *(each.stats for each in reports)]),
            others=reduce(Load.plus, (each.others for each in reports)),
            capacity=min(each.capacity for each in reports),
            remembers=min(each.remembers for each in reports),
            work=sum(each.work for each in reports) / len(reports),
            received_tokens=sum(each.received_tokens for each in reports),
            retiring=any(each.retiring for each in reports),
            rank_pids=tuple(each.pid for each in reports),
        )

    def _link(self, rank: int, peer: bytes = b"") -> RpcClient:
        return self._gateways.get(peer, self._shared).to(self._ranks[rank])
