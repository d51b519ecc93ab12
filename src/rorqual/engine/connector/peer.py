"""Transfers of a request's KV between two engines, as disaggregated prefill and draining need.

The copying is done off the engine's thread, from pages that the sender and receiver have pinned.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from rorqual.backends.step import Backend, Part
from rorqual.core.errors import EngineError
from rorqual.core.request import Request
from rorqual.engine.connector.pinned import Destination, PinnedPages
from rorqual.engine.connector.receiver import Receive
from rorqual.engine.connector.sender import ReadyPages, Send
from rorqual.engine.encoder import Encoder
from rorqual.engine.loop import StepLoop

_CHUNK_BYTES = 1 << 20  # Small, so that no copy keeps a core from a stream for long.


@dataclass(frozen=True, slots=True)
class PullRequest:
    """What the receiving engine asks for."""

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
        sender, queue = self._loop.sender, asyncio.Queue[ReadyPages]()
        send = Send(request, self._tokens(request), follows, _posting(queue))
        self._command(partial(sender.open, send))
        try:
            first, last = wanted.first, False
            most = max(_CHUNK_BYTES // self._backend.block_bytes["kv"], 1)
            paged = [kind.part for kind in self._loop.state.paged_kinds if kind.part in parts]
            while not last:
                ready = await queue.get()
                while first * self._size < ready.end:
                    end = min(first + most, -(-ready.end // self._size))
                    sections = await _read(ready.pinned, paged, first, end)
                    yield KvChunk(first, min(end * self._size, ready.end), sections)
                    first = end
                for kind, blocks in ready.pinned.snapshots.items():
                    for index in blocks if kind.part in parts else ():
                        sections = await _read(ready.pinned, [kind.part], index, index + 1)
                        yield KvChunk(index, (index + 1) * self._size, sections)
                self._command(partial(sender.unpin, ready.pinned))
                last = ready.last
        finally:
            self._command(partial(sender.close, send))

    async def receive(
        self, request: Request, export: Callable[[PullRequest], AsyncGenerator[Any, None]]
    ) -> None:
        """Cache what another engine exports. However this ends, what has arrived is kept."""
        receiver, queue = self._loop.receiver, asyncio.Queue[Destination | None]()
        receive = Receive(request.scope, self._tokens(request), _posting(queue))
        # The choices of one call would each bring the same prompt.
        async with self._turns.setdefault(hash((request.scope, *receive.tokens)), asyncio.Lock()):
            self._command(partial(receiver.open, receive))
            end, arrived = 0, defaultdict[Part, list[int]](list)
            try:
                if not (to := await queue.get()):
                    return
                end = to.first * self._size
                sparse = [kind.part for kind in self._loop.state.snapshot_kinds]
                asked = {part: name for part, name in self._ids.items() if part not in sparse}
                asked |= {kind.part: self._ids[kind.part] for kind in to.empty if to.empty[kind]}
                async with contextlib.aclosing(export(PullRequest(to.first, asked))) as chunks:
                    async for chunk in chunks:
                        if not (part := next(filter(chunk.parts.__contains__, sparse), None)):
                            await asyncio.to_thread(self._place, to, chunk, end)
                            self.received_tokens += chunk.end - end
                            end = chunk.end
                        elif part in asked and to.takes(part, index := chunk.first):
                            block = (part, index, index + 1, chunk.parts[part])
                            await asyncio.to_thread(_write, to.pinned, *block)
                            arrived[part].append(index)
            finally:
                # Commands keep their order, so a request that is submitted next finds it all.
                self._command(partial(receiver.close, receive, end, arrived))

    def _tokens(self, request: Request) -> list[int]:
        tokens = [*request.prompt, *request.output]
        if self._encoder:
            for image in request.images:
                mark = self._encoder.mark(image)
                for position in image.positions:
                    tokens[position] = mark
        return tokens

    def _place(self, to: Destination, chunk: KvChunk, start: int) -> None:
        follows = chunk.first * self._size == start < chunk.end <= len(to.tokens)
        if not follows or "kv" not in chunk.parts:
            raise EngineError("a worker sent other pages than were asked for")
        end = -(-chunk.end // self._size)
        for kind in self._loop.state.paged_kinds:
            if kind.part in chunk.parts:
                _write(to.pinned, kind.part, chunk.first, end, chunk.parts[kind.part])
            else:
                to.pinned.lack_drafts(chunk.first, end)


async def _read(
    pinned: PinnedPages, parts: list[Part], first: int, end: int
) -> dict[Part, list[memoryview]]:
    read = await asyncio.to_thread(lambda: {part: pinned.read(part, first, end) for part in parts})
    if None in read.values():
        raise EngineError("the engine took its pages back")
    return {part: sections or [] for part, sections in read.items()}


def _write(
    pinned: PinnedPages, part: Part, first: int, end: int, sections: list[memoryview]
) -> None:
    try:
        if not pinned.write(part, first, end, sections):
            raise EngineError("the engine took its pages back")
    except ValueError as error:
        raise EngineError(f"a worker sent pages of another shape: {error}") from None


def _posting(queue: asyncio.Queue[Any]) -> Callable[[Any], None]:
    loop = asyncio.get_running_loop()

    def post(item: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(queue.put_nowait, item)

    return post
