"""Limits how many requests each key runs at once, and charges it for their tokens."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from rorqual.core.request import DEFAULT_TENANT
from rorqual.frontend.generation import Usage
from rorqual.server.auth.key import Key
from rorqual.server.errors import HttpError
from rorqual.server.metering.ledger import Tally
from rorqual.server.metering.meter import Meter


class PeerGateways(Protocol):
    """These are the other gateways of a fleet."""

    async def count(self, name: str, running: int, limit: int = 0) -> bool:
        """Say how many of a key's requests run here. False if those of all pass the limit."""

    async def settle(self) -> None:
        """Wait until they can find this one's metadata, so that any may take the next turn."""


class Accounts:
    """This has an account for each key, or one for all callers. Only the event loop may call."""

    def __init__(
        self,
        meter: Meter | None = None,
        concurrency: int | None = None,
        peers: PeerGateways | None = None,
    ) -> None:
        self._peers = peers
        self._meter = meter
        self._concurrency = concurrency  # For keys with no limit of their own.
        self._running: Counter[str] = Counter()

    @asynccontextmanager
    async def running(self, key: Key | None) -> AsyncIterator[None]:
        """Take one of the key's concurrency slots, or raise a 429."""
        name = key.name if key else DEFAULT_TENANT
        limit = (key.concurrency if key else None) or self._concurrency
        self._running[name] += 1
        try:
            if limit and not await self._is_within(name, limit):
                message = f"too many requests at once: this key's limit is {limit}"
                raise HttpError(429, "rate_limit_exceeded", message)
            yield
        finally:
            self._running[name] -= 1
            if self._peers:
                if limit:
                    await self._peers.count(name, self._running[name])
                await self._peers.settle()

    def charge(self, key: Key | None, usage: Usage) -> None:
        if self._meter:
            name, tenant = (key.name, key.tenant) if key else (DEFAULT_TENANT, DEFAULT_TENANT)
            miss = usage.prompt_tokens - usage.cached_tokens
            self._meter.count(
                name, tenant, Tally(1, usage.cached_tokens, miss, usage.output_tokens)
            )

    async def _is_within(self, name: str, limit: int) -> bool:
        if (running := self._running[name]) > limit:
            return False
        return not self._peers or await self._peers.count(name, running, limit)
