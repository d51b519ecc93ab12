"""Sends images to the encode pool. Their rows go from there straight to the worker that asks."""

import asyncio
from collections import OrderedDict
from dataclasses import replace

from rorqual.core.errors import EngineError
from rorqual.core.request import Image, Request, Scope
from rorqual.distributed.gateway.worker_pool import WorkerPool
from rorqual.distributed.messages import Encode

_REMEMBERED = 1 << 14
_TRIES = 2


class Encodings:
    def __init__(self) -> None:
        # Each gives the worker that has the rows. Every turn of a chat brings its images again.
        self._known: OrderedDict[tuple[Scope, bytes], asyncio.Task[str | None]] = OrderedDict()

    async def prepare(self, request: Request, worker_pool: WorkerPool) -> list[str | None]:
        """Where there is no encoder, the worker that computes the prompt does it."""
        tasks = [self._task(image, request, worker_pool) for image in request.images]
        return await asyncio.gather(*map(asyncio.shield, tasks))

    def _task(
        self, image: Image, request: Request, worker_pool: WorkerPool
    ) -> asyncio.Task[str | None]:
        task = self._known.pop(name := (request.scope, image.digest), None)
        if not task or (
            task.done() and (task.exception() or task.result() not in worker_pool.members)
        ):
            alone = Request(id=request.id, prompt=(), images=[image], scope=request.scope)
            task = asyncio.create_task(
                _encode(replace(alone, retention=request.retention), worker_pool)
            )
        self._known[name] = task
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return task


async def _encode(request: Request, worker_pool: WorkerPool) -> str | None:
    failed: list[str] = []
    while claim := worker_pool.claim_encoder(len(request.images[0].positions), failed):
        try:
            await claim.link.finish(Encode(request, claim.share.load))
            return claim.member.address
        except EngineError:
            failed.append(claim.member.address)
            if len(failed) == _TRIES:
                raise EngineError("an image failed on every encoder that it was sent to") from None
        finally:
            claim.close()
    return None
