"""The prefix index of a gateway: its own, the shared one, and the prompts being computed now."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

from rorqual.distributed.index.local import LocalIndex, Sightings
from rorqual.distributed.index.prefix import Key
from rorqual.store.erasure import Selection


class Index:
    """Says which workers hold a request's prefixes, or are about to."""

    def __init__(self, url: str | None = None, fleet: str = "", **intervals: float) -> None:
        """With a `url`, it is shared through Valkey. The `intervals` are `SharedIndex`'s."""
        self._local = LocalIndex()
        self.shared = None
        if url:
            from rorqual.distributed.index.shared import SharedIndex  # It needs the extra `fleet`.

            self.shared = SharedIndex(url, fleet, self._local, **intervals)
        self._coming: dict[bytes, asyncio.Event] = {}
        self._noting: set[asyncio.Task[None]] = set()

    async def find(self, keys: Sequence[Key]) -> Sightings:
        """Find the workers that hold any of these prefixes, which come longest first."""
        found = await self.shared.find(keys) if self.shared else {}
        for worker, here in self._local.find(keys, time.monotonic()).items():
            if worker not in found or here.tokens > found[worker].tokens:
                found[worker] = here
        return found

    def note(self, keys: Sequence[Key], worker: str) -> None:
        self._local.note(keys, worker, time.monotonic())
        for _, key in keys:
            if key in self._coming:
                self._coming.pop(key).set()
        if self.shared and keys:
            self._noting.add(task := asyncio.create_task(self.shared.note(keys, worker)))
            task.add_done_callback(self._noting.discard)

    async def settle(self) -> None:
        """Wait until other gateways can find what has been noted."""
        if self._noting:
            await asyncio.wait(self._noting)

    async def erase(self, selection: Selection) -> None:
        """Forget the tenants' prefixes. It raises `OSError` if the shared index is away."""
        self._local.erase(selection)
        if self.shared:
            await self.settle()
            await self.shared.erase(selection)

    @contextlib.contextmanager
    def expecting(self, keys: Sequence[Key]) -> Iterator[None]:
        """Let others wait for these prefixes, until they are noted or the block ends."""
        own = {key: asyncio.Event() for _, key in keys if key not in self._coming}
        self._coming.update(own)
        try:
            yield
        finally:
            for key, event in own.items():
                if self._coming.get(key) is event:
                    self._coming.pop(key).set()

    def coming(self, keys: Sequence[Key], beyond: int) -> asyncio.Event | None:
        """Give an event for the longest of these prefixes that another request will compute."""
        expected = (self._coming.get(key) for tokens, key in keys if tokens > beyond)
        return next(filter(None, expected), None)
