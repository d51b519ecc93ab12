"""Submits a request's replies to the service, and gathers their events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from rorqual.core.errors import EngineError, RequestError
from rorqual.core.events import Accepted, Event, Token
from rorqual.core.service import Service
from rorqual.frontend.miss_analysis.miss import ExpectedHit, Miss
from rorqual.frontend.reply import Delta, Reply
from rorqual.frontend.scoring import ScoredPrompt


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0  # Among the output tokens.


@dataclass(eq=False, repr=False)
class Generation:
    """A generation is all the replies to one API request, running together.

    Entering it submits them, or raises the service's refusal. Leaving cancels those that still run.
    Events are taken in as they come, whatever the reader's pace: a stop string ends its reply at
    once, and a slow reader gets fewer, longer deltas.
    """

    service: Service
    by_prompt: Sequence[Sequence[Reply]]
    expected_hits: Sequence[ExpectedHit | None]  # By prompt.
    max_unread_logprobs: float

    def __post_init__(self) -> None:
        self.replies = [reply for replies in self.by_prompt for reply in replies]
        self.unenforced: Sequence[str] = ()  # Keywords of its schemas; known once it is entered.
        self.on_computed: Callable[[], object] = lambda: None  # When the service has done its part.
        self._unread_logprobs = 0
        self._streams: list[AsyncGenerator[Event, None]] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._unread: dict[Reply, None] = {}  # An ordered set.
        self._unfinished = self._computing = len(self.replies)  # One that fails stays unfinished.
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    async def __aenter__(self) -> Self:
        try:
            for reply, events in zip(self.replies, self._generate(), strict=True):
                if self._streams:
                    await asyncio.sleep(0)  # Checking many long prompts must not stall others.
                self._streams.append(events)
                if isinstance(accepted := await anext(events), Accepted):
                    self.unenforced = accepted.unenforced  # All replies have one grammar.
                self._tasks.append(asyncio.create_task(self._follow(reply, events)))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        if running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running)
        for events in self._streams:  # A task that was cancelled before it ran has closed nothing.
            await events.aclose()
        for reply in self.replies:
            reply.end()

    async def read(self) -> list[Delta]:
        """Wait for what is new. The list is empty once every reply has been read to its end."""
        while not self._unread:
            if self._error:
                raise self._error
            if not self._unfinished:
                return []
            self._changed.clear()
            await self._changed.wait()
        deltas = [reply.read() for reply in self._unread]
        self._unread.clear()
        self._unread_logprobs = 0
        return deltas

    async def whole(self) -> list[Delta]:
        """Wait for the end, and give every reply in one piece."""
        if self._unfinished:
            await self._ended.wait()
        if self._error:
            raise self._error
        return [reply.read() for reply in self.replies]

    def usage(self) -> Usage:
        """Count the tokens. A prompt counts once for all its replies, as far as it is computed."""
        prompt = cached = 0
        for replies in self.by_prompt:
            if (hit := _cached_tokens(replies)) is not None:
                prompt += len(replies[0].request.prompt)
                cached += hit
            elif begun := [reply.progress for reply in replies if reply.progress.done_tokens]:
                prompt += max(each.done_tokens for each in begun)
                cached += min(each.cached_tokens for each in begun)
        output = sum(reply.output_tokens for reply in self.replies)
        return Usage(prompt, cached, output, sum(reply.reasoning_tokens for reply in self.replies))

    def ttft_seconds(self, since: float) -> list[float]:
        return [reply.first_token_at - since for reply in self.replies if reply.output_tokens]

    def tpot_seconds(self) -> list[float]:
        """Give each reply's mean time per output token."""
        streams = (reply for reply in self.replies if reply.output_tokens > 1)
        return [(s.last_token_at - s.first_token_at) / (s.output_tokens - 1) for s in streams]

    def miss(self, prompt: int = 0) -> Miss | None:
        """Say why a chat's prompt lost tokens that were computed before, if it did.

        A difference from an earlier request is known from the start. That the cache has let go of
        tokens is known only once the prompt is computed.
        """
        expected, cached = self.expected_hits[prompt], _cached_tokens(self.by_prompt[prompt])
        return expected.miss(cached, self.service.info.replayed) if expected else None

    def _generate(self) -> Iterator[AsyncGenerator[Event, None]]:
        """Yield each reply's events. Its request is submitted when the first is asked for."""
        for replies in self.by_prompt:
            first, *others = requests = [reply.request for reply in replies]
            if first.score_prompt:
                prompt = ScoredPrompt(self.service)
                yield prompt.lead(first)
                yield from map(prompt.follow, others)
            else:
                yield from map(self.service.generate, requests)

    def _count_logprobs(self, token: Token) -> None:
        self._unread_logprobs += 1 + len(token.top)
        if self._unread_logprobs > self.max_unread_logprobs:
            raise RequestError(
                f"over {self.max_unread_logprobs} log-probabilities are waiting to be sent, which"
                " is the limit: ask for fewer, or stream the answer and read it as it comes",
                "logprobs",
            )

    async def _follow(self, reply: Reply, events: AsyncGenerator[Event, None]) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    if isinstance(event, Token) and event.logprob is not None:
                        self._count_logprobs(event)
                    if reply.add(event):
                        self._unread[reply] = None
                        self._changed.set()
                        if reply.finished:
                            break
                else:
                    raise EngineError("the engine ended the reply without finishing it")
            self._unfinished -= 1
        except Exception as error:
            self._error = self._error or error
        self._changed.set()
        if self._error or not self._unfinished:
            self._ended.set()
        self._computing -= 1
        if not self._computing:
            self.on_computed()


def _cached_tokens(replies: Sequence[Reply]) -> int | None:
    """Give the hit of the reply that computed the prompt, since the others then found it."""
    return min((r.cached_tokens for r in replies if r.cached_tokens is not None), default=None)
