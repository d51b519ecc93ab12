"""One request's way through the fleet.

Handoff, draining and failover are the same thing here: the request is submitted again with its
tokens so far. Before that, the next worker is told where their KV is, which only saves it time.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace

from rorqual.core.errors import EngineError, OverloadedError, RorqualError
from rorqual.core.events import Accepted, Event, Finished, Prefilled, Prefilling, Token
from rorqual.core.request import Request
from rorqual.distributed.gateway.handoff import Handoff, patience
from rorqual.distributed.gateway.images import Encodings
from rorqual.distributed.gateway.registry import WorkerRegistry
from rorqual.distributed.gateway.worker_pool import Needs, Reservation, WorkerPool
from rorqual.distributed.index.index import Index
from rorqual.distributed.index.prefix import Prefixes
from rorqual.distributed.messages import Fetch, Generate, Moved, prefix_of
from rorqual.distributed.policies.decode import SHORT_SUFFIX
from rorqual.distributed.policies.retry import RetryPolicy
from rorqual.distributed.policies.work import Job
from rorqual.distributed.rpc.client import LostError

_BUSY_SECONDS = 0.25  # Before trying again where other gateways have filled a worker's queue.


@dataclass(frozen=True, slots=True)
class RoutingContext:
    """What journeys share."""

    registry: WorkerRegistry
    index: Index
    encodings: Encodings
    secret: bytes
    retention: float
    moves: Counter[str]


class RequestRouter:
    def __init__(self, request: Request, worker_pool: WorkerPool, fleet: RoutingContext) -> None:
        # Workers may differ in their memory, which must not decide where a reply ends.
        self._most = request.most_tokens(worker_pool.info.max_context)
        self._request = replace(request, max_tokens=self._most)
        self._worker_pool, self._fleet = worker_pool, fleet
        self._output = list(request.output)
        self._prefixes = Prefixes(request, worker_pool.info.numerics_id, fleet.secret)
        self._rows_from: list[str | None] = [None] * len(request.images)
        self._retry_policy = RetryPolicy()
        self._prefilled = self._finished = False
        self._leading = ExitStack()  # Others wait for its prompt until this closes.
        self.is_streaming = False  # From the worker that is to finish it, so it waits no more.

    async def survey(self) -> Job:
        """Where its tokens are, as far as the index knows."""
        self._prefixes.continue_with(self._output)
        request, members = self._request, self._fleet.registry.by_address
        job = Job(request.tenant, len(request.prompt) + len(self._output), call=request.id)
        if request.score_prompt:
            return job
        retention = self._fleet.retention if request.retention is None else request.retention
        stores = any(each.report.stores for each in self._worker_pool.members.values())
        job.held = held = {}
        for address, seen in (await self._fleet.index.find(self._prefixes.sought())).items():
            member = members.get(address)
            if member and member.alive and seen.age <= member.report.remembers:
                held[address] = seen.tokens
            if address in held or (stores and seen.age < retention):
                job.found = max(job.found, seen.tokens)
        return job

    async def events(self, job: Job) -> AsyncGenerator[Event, None]:
        """All that follow `Accepted`."""
        if self._request.images:
            self._rows_from = await self._fleet.encodings.prepare(self._request, self._worker_pool)
            job = await self.survey()
        while True:
            try:
                async with aclosing(self._attempt(await self._let_others_lead(job))) as events:
                    async for event in events:
                        yield event
            except EngineError as error:
                self._fleet.moves["failover"] += 1
                if not self._retry_policy.may_retry():
                    cause = "its workers died" if isinstance(error, LostError) else error
                    raise EngineError(f"the request failed on every try: {cause}") from None
            if self._finished:
                return
            job = await self.survey()

    async def _let_others_lead(self, job: Job) -> Job:
        """Two workers would each compute a prefix that two requests share."""
        while not self._request.score_prompt and (
            coming := self._fleet.index.coming(self._prefixes.sought(), job.found + SHORT_SUFFIX)
        ):
            await coming.wait()
            job = await self.survey()
        return job

    async def _attempt(self, job: Job) -> AsyncGenerator[Event, None]:
        worker_pool, suspect = self._worker_pool, self._retry_policy.isolates
        separate = worker_pool.needs_prefill(job)
        # Under replay, scoring a prompt changes its reply, so no later worker could leave it out.
        hands_off = separate and self._most > len(self._output) + 1
        hands_off &= not self._request.score_prompt
        with ExitStack() as stack:
            expected = [] if suspect else self._prefixes.noted(job.found + 1, job.tokens - 1)
            stack.enter_context(self._leading).enter_context(self._fleet.index.expecting(expected))
            needs = Needs(len(self._request.prompt) + self._most, suspect)
            claim = await worker_pool.claim(
                worker_pool.prefill if separate else worker_pool.decode, job, needs
            )
            if not claim:
                return
            stack.callback(claim.close)
            await self._bring(claim, job)
            if hands_off:
                handoff = stack.enter_context(
                    Handoff(worker_pool, claim, self._so_far(), job, needs)
                )
                async with aclosing(self._leg(claim, job, len(self._output) + 1)) as events:
                    async for event in events:
                        yield event
                whole = len(self._request.prompt) + len(self._output) > job.tokens
                if self._finished or not whole or not (claim := await handoff.complete()):
                    return
                self._fleet.moves["handoff"] += 1
            async with aclosing(self._leg(claim, job, self._most)) as events:
                async for event in events:
                    yield event

    async def _bring(self, claim: Reservation, job: Job) -> None:
        """From the worker that has most of the prefix, if that is quicker than computing."""
        costs, has = self._worker_pool.costs, job.held.get(claim.member.address, 0)
        source = max(job.held, key=job.held.__getitem__, default=None)
        if source and costs.loading(has, job.held[source]) < costs.computing(has, job.held[source]):
            with contextlib.suppress(RorqualError, TimeoutError):
                async with asyncio.timeout(patience(self._worker_pool, job)):
                    await claim.link.finish(Fetch(prefix_of(self._so_far()), source, False))

    async def _leg(self, claim: Reservation, job: Job, most: int) -> AsyncGenerator[Event, None]:
        """What one worker adds. It ends early if the request must go elsewhere."""
        if claim.link.broken:  # Before the request came, so through no fault of its own.
            return
        request, address = replace(self._so_far(), max_tokens=most), claim.member.address
        prompt, noted, done = len(request.prompt), job.held.get(address, 0), 0
        call = Generate(request, claim.share.load, tuple(self._rows_from))
        try:
            async with aclosing(claim.link.call(call)) as replies:
                async for reply in replies:
                    claim.follow(reply, prompt)
                    match reply:
                        case Token():
                            self._output.append(reply.id)
                            done = prompt + len(self._output) - 1
                            if most == self._most:
                                self._retry_policy.progressed()
                                claim.acquit()
                                self.is_streaming = True
                            yield reply
                        case Prefilling() | Prefilled():
                            done = reply.done_tokens if isinstance(reply, Prefilling) else prompt
                            if isinstance(reply, Prefilled):
                                self._note(address, noted, prompt - 1)  # As the same prompt seeks.
                                self._leading.close()
                            if done > noted + SHORT_SUFFIX or done == prompt:
                                noted = self._note(address, noted, done)
                            if not self._prefilled:
                                self._prefilled = isinstance(reply, Prefilled)
                                yield reply
                        case Finished("length") if len(self._output) < most:
                            raise EngineError("no worker is left whose context holds it")
                        case Finished() if reply.reason == "stop" or most == self._most:
                            self._finished = True
                            noted = self._note(address, noted, done)
                            yield reply
                        case Moved():
                            self._fleet.moves["drain"] += 1
                            claim.member.mark(replace(claim.member.report, retiring=True))
                        case Accepted():
                            self._rows_from = [address] * len(request.images)
        except OverloadedError:
            await asyncio.sleep(_BUSY_SECONDS)
        except LostError:
            done = 0  # What it computed has gone with it.
            raise
        finally:
            if done > noted:
                self._note(address, noted, done)

    def _note(self, address: str, start: int, end: int) -> int:
        self._prefixes.continue_with(self._output)
        self._fleet.index.note(self._prefixes.noted(start, end), address)
        return end

    def _so_far(self) -> Request:
        return replace(self._request, output=self._output.copy())
