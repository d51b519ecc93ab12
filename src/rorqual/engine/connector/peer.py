"""A request's KV, from one engine's memory to another's. The copying is off the engine's thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from rorqual.backends.step import Backend, Part
from rorqual.core.errors import EngineError
from rorqual.core.request import Request
from rorqual.engine.connector.pinned import PinnedPages
from rorqual.engine.connector.receiver import Receive, ReservedPages
from rorqual.engine.connector.sender import ReadyPages, Send
from rorqual.engine.encoder import Encoder
from rorqual.engine.loop import StepLoop

_PARCEL_BYTES = 1 << 20  # Small, so that no copy keeps a core from a stream for long.


@dataclass(frozen=True, slots=True)
class PullRequest:
    first: int  # Block.
    parts: Mapping[Part, str]  # By id, since the two engines may have different drafters.


@dataclass(frozen=True, slots=True)
class KvChunk:
    """Consecutive blocks: either of KV, perhaps with a drafter's context, or of a snapshot."""

    first: int  # Block.
    end: int  # Token.
    parts: Mapping[Part, list[memoryview]]


class PeerTransfer:
    def __init__(
        self,
        backend: Backend,
        loop: StepLoop,
        encoder: Encoder | None,
        command: Callable[[Callable[[], object]], None],
    ) -> None:
        """`command` runs a function on the engine's thread."""
        self.received_tokens = 0
        self._backend, self._loop, self._encoder, self._command = backend, loop, encoder, command
        self._ids = {part: info.id for part, info in backend.parts.items()}
        self._size = backend.limits.page_tokens
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def export(
        self, request: Request, wanted: PullRequest, follows: bool
    ) -> AsyncGenerator[KvChunk, None]:
        """What is in memory of its tokens and, if it `follows`, what the request then computes."""
        parts = [part for part, name in wanted.parts.items() if self._ids.get(part) == name]
        if "kv" not in parts:
            return
        lots: asyncio.Queue[ReadyPages] = asyncio.Queue()
        offers = self._loop.transfers.offers
        offer = Send(request, self._tokens(request), follows, _posting(lots))
        self._command(partial(offers.open, offer))
        try:
            first, last = wanted.first, False
            most = max(_PARCEL_BYTES // self._backend.page_bytes, 1)
            of_pages: list[Part] = [part for part in parts if part != "window"]
            while not last:
                lot = await lots.get()
                while first * self._size < lot.end:
                    end = min(first + most, -(-lot.end // self._size))
                    sections = await _read(lot.loan, of_pages, first, end)
                    yield KvChunk(first, min(end * self._size, lot.end), sections)
                    first = end
                if lot.window_loan and "window" in parts:
                    for index, block in enumerate(lot.window_blocks):
                        sections = await _read(lot.window_loan, ["window"], index, index + 1)
                        yield KvChunk(block, (block + 1) * self._size, sections)
                self._command(partial(offers.take_back, lot))
                last = lot.last
        finally:
            self._command(partial(offers.close, offer))

    async def receive(
        self, request: Request, export: Callable[[PullRequest], AsyncGenerator[Any, None]]
    ) -> None:
        """Cache what another engine exports. However this ends, what has arrived is kept."""
        rooms: asyncio.Queue[ReservedPages | None] = asyncio.Queue()
        intake = Receive(request.scope, self._tokens(request), _posting(rooms))
        # The choices of one call would each bring the same prompt.
        async with self._turns.setdefault(hash((request.scope, *intake.tokens)), asyncio.Lock()):
            intakes = self._loop.transfers.intakes
            self._command(partial(intakes.open, intake))
            end = 0
            window_blocks: list[int] = []
            try:
                if not (room := await rooms.get()):
                    return
                end = room.first * self._size
                async with contextlib.aclosing(
                    export(PullRequest(room.first, self._ids))
                ) as parcels:
                    async for parcel in parcels:
                        if "window" not in parcel.parts:
                            await asyncio.to_thread(self._place, room, parcel, end, intake)
                            self.received_tokens += parcel.end - end
                            end = parcel.end
                        elif parcel.first in room.window_blocks:
                            await asyncio.to_thread(self._place_window, room, parcel)
                            window_blocks.append(parcel.first)
            finally:
                # Commands keep their order, so a request that is submitted next finds it all.
                self._command(partial(intakes.close, intake, end, window_blocks))

    def _tokens(self, request: Request) -> list[int]:
        tokens = [*request.prompt, *request.output]
        if self._encoder:
            for image in request.images:
                mark = self._encoder.mark(image)
                for position in image.positions:
                    tokens[position] = mark
        return tokens

    def _place(self, room: ReservedPages, parcel: KvChunk, start: int, intake: Receive) -> None:
        most = min(len(intake.tokens), len(room.loan.pages) * self._size)
        if not parcel.first * self._size == start < parcel.end <= most or "kv" not in parcel.parts:
            raise EngineError("a worker sent other pages than were asked for")
        end = -(-parcel.end // self._size)
        for part, sections in parcel.parts.items():
            _write(room.loan, part, parcel.first, end, sections)
        if "draft" in self._ids and "draft" not in parcel.parts:
            room.loan.lack_drafts(parcel.first, end)

    def _place_window(self, room: ReservedPages, parcel: KvChunk) -> None:
        index = room.window_blocks.index(parcel.first)
        _write(room.window_loan, "window", index, index + 1, parcel.parts["window"])


async def _read(
    loan: PinnedPages, parts: list[Part], first: int, end: int
) -> dict[Part, list[memoryview]]:
    read = await asyncio.to_thread(lambda: {part: loan.read(part, first, end) for part in parts})
    if None in read.values():
        raise EngineError("the engine took its pages back")
    return {part: sections or [] for part, sections in read.items()}


def _write(loan: PinnedPages, part: Part, first: int, end: int, sections: list[memoryview]) -> None:
    try:
        if not loan.write(part, first, end, sections):
            raise EngineError("the engine took its pages back")
    except ValueError as error:
        raise EngineError(f"a worker sent pages of another shape: {error}") from None


def _posting(queue: asyncio.Queue[Any]) -> Callable[[Any], None]:
    loop = asyncio.get_running_loop()

    def post(item: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(queue.put_nowait, item)

    return post
