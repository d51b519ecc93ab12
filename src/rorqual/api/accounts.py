"""What each key is running now, and what it has used."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rorqual.access.key import Key
from rorqual.access.metering.ledger import Tally
from rorqual.access.metering.meter import Meter
from rorqual.api.failures import HttpError
from rorqual.prompt.generation import Usage
from rorqual.request import DEFAULT_TENANT


class Accounts:
    """Without keys, all callers share one account. Only the event loop may call."""

    def __init__(self, meter: Meter | None = None, concurrency: int | None = None) -> None:
        self._meter = meter
        self._concurrency = concurrency  # For keys with no limit of their own.
        self._running: Counter[str] = Counter()

    @contextmanager
    def running(self, key: Key | None) -> Iterator[None]:
        """Take one of the key's places, or raise a 429."""
        name = key.name if key else DEFAULT_TENANT
        limit = (key.concurrency if key else None) or self._concurrency
        if limit and self._running[name] >= limit:
            message = f"too many requests at once: this key's limit is {limit}"
            raise HttpError(429, "rate_limit_exceeded", message)
        self._running[name] += 1
        try:
            yield
        finally:
            self._running[name] -= 1

    def charge(self, key: Key | None, usage: Usage) -> None:
        if self._meter:
            name, tenant = (key.name, key.tenant) if key else (DEFAULT_TENANT, DEFAULT_TENANT)
            miss = usage.prompt_tokens - usage.cached_tokens
            self._meter.count(
                name, tenant, Tally(1, usage.cached_tokens, miss, usage.output_tokens)
            )
