"""Routes one request through a fleet: to a prefill worker, a decode worker, and on if they go.

Each attempt submits the request with its tokens so far. Before that, the worker is told where their
KV is, which only saves it time.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field, replace

from rorqual.core.errors import EngineError, OverloadedError, RorqualError
from rorqual.core.events import Accepted, Event, Finished, Prefilled, Prefilling, Token
from rorqual.core.request import Request
from rorqual.distributed.failover import Failover
from rorqual.distributed.gateway.images import ImageRouter
from rorqual.distributed.gateway.registry import WorkerRegistry
from rorqual.distributed.gateway.worker_pool import Needs, Reservation, WorkerPool
from rorqual.distributed.index.index import Index
from rorqual.distributed.index.prefix import Prefixes
from rorqual.distributed.messages import Fetch, Generate, Moved, prefix_of
from rorqual.distributed.policies.decode import SHORT_SUFFIX
from rorqual.distributed.policies.work import Job, Load
from rorqual.distributed.rpc.client import LostError

_BUSY_SECONDS = 0.25  # Before trying again where other gateways have filled a worker's queue.


@dataclass(frozen=True, slots=True)
class RoutingContext:
    """What the routers of one gateway's requests share."""

    registry: WorkerRegistry
    index: Index
    index_key: bytes
    fetch_seconds: float  # The least that a request waits for KV from another worker.
    retention: float
    images: ImageRouter = field(default_factory=ImageRouter)
    moves: Counter[str] = field(default_factory=Counter)


class RequestRouter:
    """Makes the attempts at one request, and tells the index where its KV is."""

    def __init__(self, request: Request, pool: WorkerPool, context: RoutingContext) -> None:
        self._failover = Failover(request, pool.info.max_context)
        self._request, self._pool, self._context = request, pool, context
        self._index, self._so_far = context.index, self._failover.so_far
        self._output, self._most = self._failover.output, self._failover.max_tokens
        self._job: Job | None = None  # From the last `survey`, until an attempt has used it.
        self._prefixes = Prefixes(request, pool.info.numerics_id, context.index_key)
        self._embeddings_from: list[str | None] = [None] * len(request.images)
        self._leading = ExitStack()  # Others wait for its prompt until this closes.
        self.is_streaming = False  # From the worker that is to finish it, so it waits no more.

    async def survey(self) -> Job:
        """Look up where the request's tokens are, as far as the index knows."""
        self._prefixes.continue_with(self._output)
        request, workers = self._request, self._context.registry.by_address
        tokens = len(request.prompt) + len(self._output)
        self._job = job = Job(request.tenant, tokens, call=request.id)
        if request.score_prompt:
            return job
        retention = self._context.retention if request.retention is None else request.retention
        stores = any(each.report.stores for each in self._pool.workers.values())
        job.held = held = {}
        for address, seen in (await self._index.find(self._prefixes.sought())).items():
            worker = workers.get(address)
            if worker and worker.alive and seen.age <= worker.report.cache_seconds:
                held[address] = seen.tokens
            if address in held or (stores and seen.age < retention):
                job.found = max(job.found, seen.tokens)
        return job

    async def encode_images(self) -> None:
        if self._request.images:
            self._embeddings_from = await self._context.images.encode(self._request, self._pool)
            self._job = None

    def events(self) -> AsyncGenerator[Event, None]:
        """Stream all the events that follow `Accepted`."""
        return self._failover.events(self._attempt)

    async def _let_others_lead(self, job: Job) -> Job:
        """Wait for a request that is computing this one's prefix, so that it is computed once."""
        while not self._request.score_prompt and (
            coming := self._index.coming(self._prefixes.sought(), job.found + SHORT_SUFFIX)
        ):
            await coming.wait()
            job = await self.survey()
        return job

    async def _attempt(self) -> AsyncGenerator[Event, None]:
        job, self._job = await self._let_others_lead(self._job or await self.survey()), None
        pool, suspect = self._pool, self._failover.is_suspect
        separate = pool.needs_prefill(job)
        # Under replay, scoring a prompt changes its reply, so no later worker could leave it out.
        hands_off = separate and self._most > len(self._output) + 1
        hands_off &= not self._request.score_prompt
        with ExitStack() as stack:
            expected = [] if suspect else self._prefixes.noted(job.found + 1, job.tokens - 1)
            stack.enter_context(self._leading).enter_context(self._index.expecting(expected))
            needs = Needs(len(self._request.prompt) + self._most, suspect)
            place = await pool.reserve(pool.prefill if separate else pool.decode, job, needs)
            if not place:
                return
            stack.callback(place.close)
            await self._fetch(place, job)
            if hands_off:
                handoff = _Handoff(pool, place, self._so_far(), job, needs)
                stack.callback(handoff.close)
                first = self._submit(place, job, len(self._output) + 1)
                async with aclosing(first) as events:
                    async for event in events:
                        yield event
                whole = len(self._request.prompt) + len(self._output) > job.tokens
                if self._failover.finished or not whole:
                    return
                if not (place := await handoff.complete(self._fetch_timeout(job))):
                    return
                self._context.moves["handoff"] += 1
            async with aclosing(self._submit(place, job, self._most)) as events:
                async for event in events:
                    yield event

    async def _fetch(self, place: Reservation, job: Job) -> None:
        """Fetch the prefix from the worker that has most of it, if that beats computing it."""
        costs, has = self._pool.costs, job.held.get(place.worker.address, 0)
        source = max(job.held, key=job.held.__getitem__, default=None)
        if source and costs.loading(has, job.held[source]) < costs.computing(has, job.held[source]):
            with contextlib.suppress(RorqualError, TimeoutError):
                async with asyncio.timeout(self._fetch_timeout(job)):
                    await place.client.finish(Fetch(prefix_of(self._so_far()), source, False))

    async def _submit(self, place: Reservation, job: Job, most: int) -> AsyncGenerator[Event, None]:
        """Stream what one worker adds. It ends early if the request must go elsewhere."""
        if place.client.broken:  # Before the request came, so through no fault of its own.
            return
        request, worker = replace(self._so_far(), max_tokens=most), place.worker
        address = worker.address
        prompt, noted, done = len(request.prompt), job.held.get(address, 0), 0
        call = Generate(request, place.share.load, tuple(self._embeddings_from))
        try:
            async with aclosing(place.client.call(call)) as replies:
                async for reply in replies:
                    place.follow(reply, prompt)
                    match reply:
                        case Token():
                            done = prompt + len(self._output)
                            if most == self._most:
                                self._failover.progressed()
                                place.clear_suspicion()
                                self.is_streaming = True
                            yield reply
                        case Prefilling() | Prefilled():
                            done = reply.done_tokens if isinstance(reply, Prefilling) else prompt
                            if isinstance(reply, Prefilled):
                                # The same prompt, sent again, is sought without its last token.
                                self._note(address, noted, prompt - 1)
                                self._leading.close()
                            if done > noted + SHORT_SUFFIX or done == prompt:
                                noted = self._note(address, noted, done)
                            yield reply
                        case Finished("length") if len(self._output) < most:
                            raise EngineError("no worker is left whose context holds it")
                        case Finished() if reply.reason == "stop" or most == self._most:
                            noted = self._note(address, noted, done)
                            yield reply
                        case Moved():
                            self._context.moves["drain"] += 1
                            worker.mark(replace(worker.report, retiring=True))
                        case Accepted():
                            self._embeddings_from = [address] * len(request.images)
        except OverloadedError:
            await asyncio.sleep(_BUSY_SECONDS)
        except EngineError as error:
            self._context.moves["failover"] += 1
            if isinstance(error, LostError):  # What it computed has gone with it.
                done = 0
            raise
        finally:
            if done > noted:
                self._note(address, noted, done)

    def _note(self, address: str, start: int, end: int) -> int:
        self._prefixes.continue_with(self._output)
        self._index.note(self._prefixes.noted(start, end), address)
        return end

    def _fetch_timeout(self, job: Job) -> float:
        return max(self._pool.costs.computing(0, job.tokens), self._context.fetch_seconds)


class _Handoff:
    """Reserves a decode worker, which reads the KV while the prefill worker is computing it."""

    def __init__(
        self, pool: WorkerPool, source: Reservation, request: Request, job: Job, needs: Needs
    ) -> None:
        self._source, self._job, self._computing = source, job, True
        computed = replace(job, found=job.tokens)
        self._reserving = asyncio.create_task(pool.reserve(pool.decode, computed, needs))
        self._fetching = asyncio.create_task(self._fetch(prefix_of(request)))

    def close(self) -> None:
        def release(task: asyncio.Task[Reservation | None]) -> None:
            if not task.cancelled() and not task.exception() and (place := task.result()):
                place.close()

        self._fetching.cancel()
        self._reserving.cancel()
        self._reserving.add_done_callback(release)

    async def complete(self, timeout: float) -> Reservation | None:
        """Once the prompt is computed, wait for its KV to arrive, for `timeout` at most."""
        self._computing = False
        self._source.close()
        place = await self._reserving
        await asyncio.wait([self._fetching], timeout=timeout)
        self._fetching.cancel()
        return place

    async def _fetch(self, request: Request) -> None:
        with contextlib.suppress(RorqualError):
            place = await asyncio.shield(self._reserving)
            if place and place.worker is not self._source.worker:
                load = Load(streams=1, tokens=self._job.tokens)
                source = self._source.worker.address
                await place.client.finish(Fetch(request, source, self._computing, load))
