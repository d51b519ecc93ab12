"""A rank's process. Its standard input is a socket to the front end, and it ends when that closes.

It also ends when its group breaks. A status of 0 then says that the fault was another's.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import Any

from rorqual.core.errors import RorqualError
from rorqual.core.request import Request
from rorqual.distributed.group.messages import (
    AskStats,
    End,
    Export,
    Generate,
    Line,
    LostError,
    Message,
    Open,
    call,
)
from rorqual.distributed.rpc.wire import Fault
from rorqual.engine import Engine
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.models import load_model
from rorqual.models.dspark import load_drafter
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.store.store import Store
from rorqual.util.host import allow_many_connections

_BACKLOG = 4096


class Desk:
    """Answers the calls of the front end, and of other ranks."""

    def __init__(self, engine: Engine) -> None:
        assert engine.member
        self.broken = engine.member.broken
        self._engine = engine
        self._bringing = asyncio.Lock()

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Line(reader, writer)) as line, contextlib.suppress(LostError):
            replying = asyncio.create_task(self._reply(line, await line.receive()))
            replying.add_done_callback(lambda _: line.close())
            try:
                await line.hung_up()
            finally:
                replying.cancel()

    async def _reply(self, line: Line, question: Message) -> None:
        with contextlib.suppress(LostError):
            try:
                async with aclosing(self._answer(question)) as replies:
                    async for reply in replies:
                        await line.send(reply)
                await line.send(End())
            except RorqualError as error:
                if not self.broken.done():  # Otherwise the caller should try the next group.
                    await line.send(Fault.of(error))

    async def _answer(self, question: Message) -> AsyncGenerator[Message, None]:
        engine = self._engine
        match question:
            case AskStats():
                yield engine.stats()
            case Export(request, wanted):
                async with aclosing(engine.handoff.export(request, wanted, False)) as parcels:
                    async for parcel in parcels:
                        yield parcel
            case Generate(request, source):
                if source:
                    with contextlib.suppress(RorqualError):  # What does not arrive is computed.
                        await self._bring(request, source)
                async with aclosing(engine.generate(request)) as events:
                    async for event in events:
                        yield event

    async def _bring(self, request: Request, source: str) -> None:
        async with self._bringing:  # In turn, or each would copy the prefix that they share.
            await self._engine.handoff.receive(
                request, lambda wanted: call(source, Export(request, wanted))
            )


def _open(order: Open) -> Engine:
    recipe = order.recipe
    model, drafter = load_model(Checkpoint.open(recipe.model)), load_drafter(recipe.options.draft)
    vocabulary = GrammarVocabulary(lambda: recipe.tokenizer, recipe.end_token)
    store = Store.open(recipe.store)
    try:
        engine = Engine.open_rank(order.rank, model, recipe.options, store, vocabulary, drafter)
    except BaseException:
        store.close()
        raise
    store.erasures.subscribe(engine.erase)
    return engine


async def _serve(front: Line) -> Engine | None:
    order = await front.receive()
    assert isinstance(order, Open)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s rank {order.rank.index}: %(message)s")
    if order.cpus:  # Threads inherit it, and memory comes from the node that first touches it.
        os.sched_setaffinity(0, order.cpus)
    dismissed = asyncio.ensure_future(front.hung_up())
    opening = asyncio.ensure_future(asyncio.to_thread(_open, order))
    await asyncio.wait([dismissed, opening], return_when=asyncio.FIRST_COMPLETED)
    if not opening.done():
        os._exit(0)  # Packing cannot be interrupted, and there is nothing to save yet.
    try:
        rpc_server = Desk(engine := opening.result())
    except RorqualError as error:
        await front.send(Fault.of(error))
        return None
    gc.freeze()
    server = await asyncio.start_unix_server(rpc_server.attend, order.address, backlog=_BACKLOG)
    with closing(server), contextlib.suppress(LostError):
        await front.send(engine.info)
        broken: asyncio.Future[Any] = asyncio.shield(asyncio.wrap_future(rpc_server.broken))
        await asyncio.wait([dismissed, broken], return_when=asyncio.FIRST_COMPLETED)
    return engine


async def _main() -> Engine | None:
    with closing(Line(*await asyncio.open_unix_connection(sock=socket.socket(fileno=0)))) as front:
        with contextlib.suppress(LostError):
            return await _serve(front)
        return None


if __name__ == "__main__":
    # Terminals and service managers signal every process, but the front end stops in good order.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    allow_many_connections()
    if opened := asyncio.run(_main()):
        opened.close()
