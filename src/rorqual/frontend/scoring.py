"""Computes a prompt's own log-probabilities once, for all of its choices."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from rorqual.core.events import Event, Prefilled, Prefilling
from rorqual.core.request import Request
from rorqual.core.service import Service


class ScoredPrompt:
    """The first choice leads, and scores the prompt. The others follow, and hit the cache.

    Each choice's events are as if it had scored the prompt itself.
    """

    _scored: Prefilled

    def __init__(self, service: Service) -> None:
        self._service = service
        self._is_scored = asyncio.Event()

    async def lead(self, request: Request) -> AsyncGenerator[Event, None]:
        if not self._service.info.replayed or request.max_tokens == 0:
            async with aclosing(self._score(request)) as events:
                async for event in events:
                    yield event
            return
        # Under decoder replay, a request that scores gets another reply than one that does not.
        # So one without a reply scores, and this choice follows it too.
        async with (
            aclosing(self._score(replace(request, max_tokens=0, grammar=None))) as scoring,
            aclosing(self.follow(request)) as events,
        ):
            await anext(scoring)
            yield await anext(events)
            async for event in scoring:
                if isinstance(event, Prefilling):
                    yield event
            async for event in events:
                yield event

    async def follow(self, request: Request) -> AsyncGenerator[Event, None]:
        async with aclosing(self._service.generate(replace(request, score_prompt=False))) as events:
            yield await anext(events)
            await self._is_scored.wait()
            async for event in events:
                if not isinstance(event, Prefilling):
                    yield self._scored if isinstance(event, Prefilled) else event

    async def _score(self, request: Request) -> AsyncGenerator[Event, None]:
        async with aclosing(self._service.generate(request)) as events:
            async for event in events:
                if isinstance(event, Prefilled):
                    self._scored = event
                    self._is_scored.set()
                yield event
