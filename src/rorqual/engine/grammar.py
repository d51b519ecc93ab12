"""Structured output: which tokens a grammar allows next. The matching runs in a sandbox."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections import abc
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, TypeVar

from rorqual.core.errors import EngineError, RequestError
from rorqual.core.fair_semaphore import FairSemaphore
from rorqual.core.request import Request
from rorqual.structured_output import protocol
from rorqual.structured_output.client import Sandbox
from rorqual.structured_output.pool import SandboxPool
from rorqual.structured_output.protocol import Advance, Close, Open, Preview, Result
from rorqual.util.loop_thread import LoopThread

MASK_TIMEOUT = 0.02  # Seconds that a step waits for a mask, beyond its forward pass.
_PROBATION = 16  # Tokens after a late mask, for which no step waits for that reply.

T = TypeVar("T")
Mask = bytes | RequestError  # Empty if the grammar is complete, with no stop token to say so.


@dataclass(frozen=True, slots=True)
class GrammarVocabulary:
    read: Callable[[], str]  # Gives the tokenizer.json. It is called for the first grammar.
    end_token: int | None = None  # None leaves llguidance to find it by its name.
    pieces: abc.Mapping[int, bytes] | None = None  # Each token's bytes, for budgets of reasoning.


class Constraint:
    """One reply's matcher, as the engine's thread uses it. No call waits past its timeout.

    Each mask is asked for as soon as the token before it is known. If a step has to do without it,
    the reply is `slow` for a while, and joins only steps whose mask is already there.
    """

    def __init__(
        self, sandbox: Sandbox, matcher: int, first: Future[Result], timeout: float
    ) -> None:
        self.wake: Callable[[], None] = lambda: None  # Called when a slow reply's mask has come.
        self._sandbox, self._matcher, self._timeout = sandbox, matcher, timeout
        self._next, self._asked_at = first, 0.0
        self._preview: Future[Result] | None = None
        self._taken: list[int] = []
        self._probation = 0

    @property
    def slow(self) -> bool:
        return self._probation > 0

    @property
    def ready(self) -> bool:
        return self._next.done()

    def take(self, token: int) -> None:
        """Note a sampled token. `request_mask` must follow the last of a step."""
        self._taken.append(token)

    def request_mask(self) -> None:
        tokens, self._taken = self._taken, []
        self._next = self._sandbox.send(Advance(self._matcher, tokens))
        self._asked_at = time.monotonic()
        self._probation = max(self._probation - 1, 0)
        if self.slow:
            self._wake_for(self._next)

    def request_preview(self, drafts: abc.Sequence[int]) -> None:
        """Ask for the masks that follow these drafts too."""
        self._preview = self._sandbox.send(Preview(self._matcher, list(drafts)))

    def forced(self) -> list[int]:
        """The next tokens, as far as there is known to be no choice."""
        reply = (
            None if self.slow else self._sandbox.wait(self._next, self._asked_at + self._timeout)
        )
        return reply.forced if reply else []

    def allows(self, token: int) -> bool:
        """Whether the token is known to be allowed next."""
        masks = self._next.result().masks if self.ready and not self.slow else []
        return any(mask and mask[token // 8] >> token % 8 & 1 for mask in masks)

    def masks(self, needed_at: float) -> list[Mask] | None:
        """The next mask, then one after each draft that can be sampled. None if they are late."""
        asked, self._preview = filter(None, (self._next, self._preview)), None
        masks: list[Mask] = []
        for future in asked:
            if not (reply := self._sandbox.wait(future, needed_at + self._timeout)):
                self._probation = _PROBATION
                self._wake_for(future)
                return None
            masks += reply.masks
            if reply.error:
                return [*masks, RequestError(reply.error, reply.field)]
        return masks

    def _wake_for(self, future: Future[Result]) -> None:
        self._sandbox.watch(future).add_done_callback(lambda _: self.wake())


class Grammars:
    """The grammars of a service. Any thread and event loop may call.

    At most `places` replies have a matcher at once, which bounds the processes and their memory.
    """

    def __init__(
        self,
        vocabulary: GrammarVocabulary | None,
        vocab_size: int,
        places: int,
        timeout: float = MASK_TIMEOUT,
    ) -> None:
        self._vocabulary, self._vocab_size, self._timeout = vocabulary, vocab_size, timeout
        self.pool = SandboxPool(self._load)
        self._places = FairSemaphore(places)
        self._matchers = itertools.count()
        self._lock = threading.Lock()  # Guards the next two.
        self._thread: LoopThread | None = None  # It starts with the first grammar.
        self._closed = False

    async def check(self, request: Request) -> tuple[str, ...]:
        """Compile the request's grammar and name what it leaves out, or raise a `RequestError`."""
        try:
            return await asyncio.wrap_future(self._submit(self._check(request)))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise EngineError("the engine was closed") from None

    @contextlib.asynccontextmanager
    async def constrain(self, request: Request) -> AsyncIterator[Constraint]:
        opened, held = self.open(request)
        try:
            yield await asyncio.wrap_future(opened)
        finally:
            held.cancel()

    def open(self, request: Request) -> tuple[Future[Constraint], Future[None]]:
        """Give the request's constraint to come, and a future to cancel when that is done with."""
        opened: Future[Constraint] = Future()
        opened.set_running_or_notify_cancel()
        held = self._submit(self._hold(request, opened))

        def pass_on_failure(held: Future[None]) -> None:
            error = EngineError("the engine was closed") if held.cancelled() else held.exception()
            with contextlib.suppress(InvalidStateError):  # It had opened.
                opened.set_exception(error)

        held.add_done_callback(pass_on_failure)
        return opened, held

    def erase(self, selects: Callable[[str], bool]) -> None:
        """End the processes of the selected tenants' grammars. It waits for that."""
        with contextlib.suppress(EngineError):
            if self._thread:
                self._submit(self.pool.erase(selects)).result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._thread:
            self._submit_now(self.pool.erase(lambda tenant: True)).result()
            self._thread.close()
            self._thread = None
        self.pool.close()

    async def _check(self, request: Request) -> tuple[str, ...]:
        async with (
            self.pool.compiled(request) as sandbox,
            self._matcher(request) if request.output else contextlib.nullcontext(),
        ):
            return sandbox.unenforced

    async def _hold(self, request: Request, opened: Future[Constraint]) -> None:
        async with self._places.place(request), self._matcher(request) as constraint:
            opened.set_result(constraint)
            await asyncio.Future()

    @contextlib.asynccontextmanager
    async def _matcher(self, request: Request) -> AsyncIterator[Constraint]:
        async with self.pool.compiled(request) as sandbox:
            number = next(self._matchers)
            first = sandbox.send(Open(number, list(request.output), request.stop_tokens))
            try:
                if (reply := await asyncio.wrap_future(sandbox.watch(first))).field == "output":
                    raise RequestError(str(reply.error), reply.field)
                yield Constraint(sandbox, number, first, self._timeout)
            finally:
                sandbox.watch(sandbox.send(Close(number)))

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._closed:
                work.close()
                raise EngineError("the engine is closed")
            return self._submit_now(work)

    def _submit_now(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        self._thread = self._thread or LoopThread()
        return self._thread.submit(work)

    def _load(self) -> protocol.LoadVocabulary:
        if not (vocabulary := self._vocabulary):
            raise RequestError("a grammar needs a tokenizer, and this engine has none", "grammar")
        return protocol.LoadVocabulary(vocabulary.read(), vocabulary.end_token, self._vocab_size)
