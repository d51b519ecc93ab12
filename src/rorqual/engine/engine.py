"""The local `Service`: the step loop on its own thread, and the way in and out of that thread."""

import asyncio
import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Self

from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.ops import Drafter, Model
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import Backend
from rorqual.core.errors import (
    EngineError,
    ErasedError,
    OverloadedError,
    RorqualError,
    UnsupportedError,
)
from rorqual.core.events import Accepted, Event, Finished, Prefilled
from rorqual.core.fairness import QueuePlaces
from rorqual.core.options import EngineOptions, phrase_file
from rorqual.core.request import Request
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.engine.connector.peer import PeerTransfer
from rorqual.engine.encoder import Encoder
from rorqual.engine.grammar import Grammars, GrammarVocabulary
from rorqual.engine.interfaces import Message
from rorqual.engine.loop import Speculation, StepLoop, speculate
from rorqual.engine.reasoning import ReasoningTracker
from rorqual.engine.sequence import Sequence
from rorqual.engine.speculative.phrases import PhraseTable
from rorqual.engine.startup import load
from rorqual.store.store import Store

log = logging.getLogger(__name__)

_NEXT_IN_LINE = 16  # Replies that may have a matcher while they wait for a stream slot.


@dataclass(frozen=True, slots=True)
class _Listener:
    loop: asyncio.AbstractEventLoop
    messages: asyncio.Queue[Message]


class Engine:
    """Runs one model's requests on one back end. Any thread and event loop may call."""

    def __init__(
        self,
        backend: Backend,
        store: Store,
        info: ServiceInfo,
        max_queue: int,
        vocabulary: GrammarVocabulary | None = None,
        speculation: Speculation | None = speculate,
        encoder: Encoder | None = None,
        member: Member | Stage | None = None,
    ) -> None:
        self.member = member  # Of a group of ranks. Once its `broken` is done, every request fails.
        self.info = info
        self.failure: Future[str] = Future()  # Done, with the cause, if the back end is lost.
        self.limits = backend.limits
        self._grammars = Grammars(
            vocabulary, info.vocab_size, self.limits.step_logits + _NEXT_IN_LINE
        )
        self._pieces = vocabulary.pieces if vocabulary else None
        self.encoder = encoder
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._wake = partial(self._inbox.put, lambda: None)
        stored = -(-store.prepare_to_load() // backend.block_bytes["kv"])
        largest = min(stored, -(-info.max_context // self.limits.page_tokens))
        self._loop = StepLoop(
            backend, store, self._wake, speculation=speculation, largest_hit=largest
        )
        self.cost = self._loop.cost
        self.peer_transfer = PeerTransfer(backend, self._loop, encoder, self._inbox.put)
        self.token_bytes = backend.block_bytes["kv"] / backend.limits.page_tokens
        self._lock = threading.Lock()  # Guards the next three.
        self._listeners: dict[Sequence, _Listener] = {}
        self._queue = QueuePlaces(max_queue)
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rorqual-engine", daemon=True)
        self._thread.start()

    @classmethod
    def open(
        cls,
        model: Model,
        options: EngineOptions,
        store: Store | None = None,
        vocabulary: GrammarVocabulary | None = None,
        drafter: Drafter | None = None,
        member: Member | Stage | None = None,
    ) -> Self:
        """Load the model. Once open, the engine owns the store and the membership."""
        store = store or Store()
        file, pieces = phrase_file(options.draft), vocabulary.pieces if vocabulary else None
        purged_since = store.erasures.purged_since
        phrases = PhraseTable.read(file, model.vocab_size, pieces, purged_since) if file else None
        backend, encoder, info = load(model, options, store, drafter, member)
        speculation = None if options.draft == "off" else partial(speculate, phrases=phrases)
        return cls(
            backend, store, info, options.max_queue, vocabulary, speculation, encoder, member
        )

    @classmethod
    def open_rank(
        cls,
        rank: Rank,
        model: Model,
        options: EngineOptions,
        store: Store | None = None,
        vocabulary: GrammarVocabulary | None = None,
        drafter: Drafter | None = None,
    ) -> Self:
        """Open a rank that shares the experts, or a pipeline's first stage. It waits for all."""
        member = Stage(rank) if options.pipeline_parallel > 1 else Member(rank, options)
        try:
            return cls.open(model, options, store, vocabulary, drafter, member)
        except BaseException:
            member.close()
            raise

    def stats(self) -> ServiceStats:
        stats = replace(self._loop.stats(), experts=self.member.stats() if self.member else None)
        if self.failure.done():
            stats = replace(stats, outage=self.failure.result())
        return self.encoder.add_to(stats) if self.encoder else stats

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        request.check(self.info.vocab_size, self.info.max_context)
        if self.encoder:
            self.encoder.check(request)
        elif request.images:
            raise UnsupportedError("images", "images: its model reads only text")
        reasoning = self._track_reasoning(request)
        async with contextlib.AsyncExitStack() as running:
            queued = running.enter_context(contextlib.ExitStack())
            first = self._join_queue(request)
            queued.callback(self._leave_queue, request)
            has_grammar = request.grammar is not None
            unenforced = await self._grammars.check(request) if has_grammar else ()
            if waits := has_grammar or bool(request.images):  # For a matcher, or for the encoder.
                yield Accepted(unenforced)
            embeddings = await self.encoder.embeddings(request) if self.encoder else ()
            constraint = None
            if has_grammar:
                constraint = await running.enter_async_context(self._grammars.constrain(request))
                constraint.wake = self._wake
            context, whole = self.info.max_context, self.limits.bidirectional
            sequence = Sequence(request, context, constraint, embeddings, reasoning, whole)
            messages = self._submit(sequence, look_up=first)
            running.callback(self._inbox.put, partial(self._cancel, sequence))
            if not waits:
                yield Accepted()
            event: Message | None = None
            while not isinstance(event, Finished):
                if isinstance(event := await messages.get(), RorqualError):
                    raise event
                if isinstance(event, Prefilled):
                    queued.close()
                yield event

    def erase(self, selects: Callable[[str], bool]) -> None:
        """End the requests of the selected tenants and forget all of theirs. It waits for that."""
        if self.encoder:
            self.encoder.erase(selects)
        done: Future[None] = Future()
        with self._lock:
            if is_open := not self._closed:
                self._inbox.put(partial(self._erase, selects, done))
        if is_open:
            done.result()
            self._grammars.erase(selects)
        else:  # Closing saves its sequences, which the store refuses only during an erasure.
            self._thread.join()

    def close(self) -> None:
        """Stop now, and flush the store. Running requests fail."""
        with self._lock:
            self._closed = True
        if self.encoder:  # First, since it needs the back end and the store.
            self.encoder.close()
        self._inbox.put(None)
        self._thread.join()
        self._grammars.close()

    def _submit(self, sequence: Sequence, look_up: bool) -> asyncio.Queue[Message]:
        listener = _Listener(asyncio.get_running_loop(), asyncio.Queue())
        with self._lock:
            if self._closed:
                raise EngineError("the engine is closed")
            if self.failure.done():
                raise OverloadedError(self.failure.result())
            self._listeners[sequence] = listener
            if look_up:  # A call's other requests ask the store when their turn comes.
                self._loop.loader.expect(sequence)
            self._inbox.put(partial(self._add, sequence))
        return listener.messages

    def _track_reasoning(self, request: Request) -> ReasoningTracker | None:
        if not request.reasoning_budget:
            return None
        if self._pieces is None:
            raise UnsupportedError("reasoning_budget", "a budget: its engine has no tokenizer")
        return ReasoningTracker(request.reasoning_budget, self._pieces, self.info.vocab_size)

    def _join_queue(self, request: Request) -> bool:
        """Take a place in the queue. True if it is the first of its call there."""
        with self._lock:
            first = request not in self._queue
            self._queue.join(request)
        return first

    def _leave_queue(self, request: Request) -> None:
        with self._lock:
            self._queue.leave(request)

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        while True:
            try:
                if not self._take_commands():
                    break
                self._deliver(self._loop.step())
            except Exception as error:
                # Pages are published before they are computed, so none can be trusted now.
                if not (self.member and self.member.broken.done()):
                    log.exception("a step failed; the engine starts afresh")
                self._loop.reset()
                self._check_backend()
                self._fail_all(f"the engine failed: {error}")
        self._fail_all("the engine was closed")
        self._loop.close()

    def _check_backend(self) -> None:
        """Give the back end up for good if it cannot compute one token, as after a CUDA fault."""
        if self.failure.done() or (self.member and self.member.broken.done()):
            return
        try:
            self._loop.probe()
        except MemoryError:
            pass  # Another program may give the memory back.
        except Exception as error:
            self.failure.set_result(f"the back end has failed: {error}")

    def _take_commands(self) -> bool:
        """Run what is in the inbox, and give False when it is time to close."""
        timeout = self._loop.idle_timeout
        if isinstance(self.member, Member):
            self.member.lockstep.expect_steps(timeout == 0)
        with contextlib.suppress(Empty):
            while command := self._inbox.get(timeout=timeout):
                command()
                timeout = 0
            return False
        return True

    def _add(self, sequence: Sequence) -> None:
        if sequence in self._listeners:
            self._loop.scheduler.add(sequence)

    def _cancel(self, sequence: Sequence) -> None:
        with self._lock:
            listener = self._listeners.pop(sequence, None)
        scheduler = self._loop.scheduler
        if listener and (sequence.running or sequence in scheduler.waiting):
            scheduler.cancel(sequence)
        elif listener:  # It has finished, or an erasure came before it was added.
            self._loop.loader.forget(sequence)

    def _erase(self, selects: Callable[[str], bool], done: Future[None]) -> None:
        try:
            with self._lock:
                theirs = [each for each in self._listeners if selects(each.request.scope.tenant)]
            self._deliver([(sequence, ErasedError()) for sequence in theirs])
            for sequence in theirs:
                self._cancel(sequence)
            self._loop.erase(selects)
        except Exception as error:
            done.set_exception(error)
            raise
        done.set_result(None)

    def _deliver(self, events: list[tuple[Sequence, Message]]) -> None:
        _post([(self._listeners[sequence], event) for sequence, event in events])

    def _fail_all(self, reason: str) -> None:
        with self._lock:
            listeners, self._listeners = self._listeners, {}
        _post([(listener, EngineError(reason)) for listener in listeners.values()])


def _post(mail: list[tuple[_Listener, Message]]) -> None:
    """Wake each event loop once, however many streams it has."""
    by_loop = defaultdict(list)
    for listener, message in mail:
        by_loop[listener.loop].append((listener.messages, message))
    for loop, batch in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is listening.
            loop.call_soon_threadsafe(_put_all, batch)


def _put_all(batch: list[tuple[asyncio.Queue[Message], Message]]) -> None:
    for messages, message in batch:
        messages.put_nowait(message)
