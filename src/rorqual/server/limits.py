"""Limits how many requests each key runs at once, and charges it for their tokens."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from rorqual.core.request import DEFAULT_TENANT
from rorqual.frontend.generation import Generation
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


def tally_of(generation: Generation) -> Tally:
    usage = generation.usage()
    miss = usage.prompt_tokens - usage.cached_tokens
    return Tally(1, usage.cached_tokens, miss, usage.output_tokens)


@dataclass(eq=False)
class Accounts:
    """This has an account for each key, or one for all callers. Only the event loop may call."""

    meter: Meter | None = None
    concurrency: int | None = None  # For keys with no limit of their own.
    peers: PeerGateways | None = None
    _running: Counter[str] = field(default_factory=Counter)

    @asynccontextmanager
    async def running(self, key: Key | None) -> AsyncIterator[None]:
        """Take one of the key's concurrency slots, or raise a 429."""
        name = key.name if key else DEFAULT_TENANT
        limit = (key.concurrency if key else None) or self.concurrency
        self._running[name] += 1
        try:
            if limit and not await self._is_within(name, limit):
                message = f"too many requests at once: this key's limit is {limit}"
                raise HttpError(429, "rate_limit_exceeded", message)
            yield
        finally:
            self._running[name] -= 1
            if self.peers:
                if limit:
                    await self.peers.count(name, self._running[name])
                await self.peers.settle()

    def charge(self, key: Key | None, model: str, generation: Generation) -> None:
        if self.meter:
            name, tenant = (key.name, key.tenant) if key else (DEFAULT_TENANT, DEFAULT_TENANT)
            self.meter.count(name, tenant, model, tally_of(generation))

    async def _is_within(self, name: str, limit: int) -> bool:
        if (running := self._running[name]) > limit:
            return False
        return not self.peers or await self.peers.count(name, running, limit)
