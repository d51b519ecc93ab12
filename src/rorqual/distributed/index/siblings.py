"""What a gateway owes the others."""

import asyncio

from rorqual.distributed.index.index import Index
from rorqual.store.metadata import PATIENCE
from rorqual.store.store import Store


class Siblings:
    def __init__(self, index: Index, store: Store) -> None:
        self._index, self._store = index, store

    async def count(self, name: str, running: int, limit: int = 0) -> bool:
        return not self._index.shared or await self._index.shared.count(name, running, limit)

    async def settle(self) -> None:
        writes = [asyncio.wrap_future(each) for each in self._store.flush()]
        await self._index.settle()
        if writes:
            await asyncio.wait(writes, timeout=PATIENCE)
