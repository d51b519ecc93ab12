"""Sends images to the encode pool. Their embeddings go straight to the worker that asks."""

import asyncio
from dataclasses import replace
from weakref import WeakValueDictionary

from rorqual.core.errors import EngineError
from rorqual.core.request import Image, Request
from rorqual.distributed.gateway.worker_pool import WorkerPool
from rorqual.distributed.messages import Encode
from rorqual.util.lru import Key, ScopedLru

_TRIES = 2


class ImageRouter:
    """Remembers which encoder has each image, since every turn of a chat brings them again."""

    def __init__(self) -> None:
        self.encoders = ScopedLru[str | None](4 << 20)
        self._locks = WeakValueDictionary[Key, asyncio.Lock]()

    async def encode(self, request: Request, pool: WorkerPool) -> list[str | None]:
        """Have each image encoded, and give its encoder's address, or None if there is none."""
        tasks = [asyncio.create_task(self._once(each, request, pool)) for each in request.images]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _once(self, image: Image, request: Request, pool: WorkerPool) -> str | None:
        key = request.scope, image.digest
        async with self._locks.setdefault(key, asyncio.Lock()):
            if (address := self.encoders.get(key)) not in pool.workers:
                alone = Request(id=request.id, prompt=(), images=[image], scope=request.scope)
                address = await _encode(replace(alone, retention=request.retention), pool)
                self.encoders.put(key, address)
            return address


async def _encode(request: Request, pool: WorkerPool) -> str | None:
    failed: list[str] = []
    while reservation := pool.reserve_encoder(len(request.images[0].positions), failed):
        try:
            await reservation.client.finish(Encode(request, reservation.share.load))
            return reservation.worker.address
        except EngineError:
            failed.append(reservation.worker.address)
            if len(failed) == _TRIES:
                raise EngineError("an image failed on every encoder that it was sent to") from None
        finally:
            reservation.close()
    return None
