"""Sends images to the encode pool. Their embeddings go straight to the worker that asks."""

import asyncio
from collections import OrderedDict
from dataclasses import replace

from rorqual.core.errors import EngineError
from rorqual.core.request import Image, Request, Scope
from rorqual.distributed.gateway.worker_pool import WorkerPool
from rorqual.distributed.messages import Encode

_REMEMBERED = 1 << 14
_TRIES = 2


class ImageRouter:
    """Remembers which encoder has each image, since every turn of a chat brings them again."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[Scope, bytes], asyncio.Task[str | None]] = OrderedDict()

    async def encode(self, request: Request, pool: WorkerPool) -> list[str | None]:
        """Have each image encoded, and give its encoder's address, or None if there is none."""
        tasks = [self._task(image, request, pool) for image in request.images]
        return await asyncio.gather(*map(asyncio.shield, tasks))

    def _task(self, image: Image, request: Request, pool: WorkerPool) -> asyncio.Task[str | None]:
        task = self._known.pop(name := (request.scope, image.digest), None)
        if not task or (task.done() and (task.exception() or task.result() not in pool.workers)):
            alone = Request(id=request.id, prompt=(), images=[image], scope=request.scope)
            task = asyncio.create_task(_encode(replace(alone, retention=request.retention), pool))
        self._known[name] = task
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return task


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
