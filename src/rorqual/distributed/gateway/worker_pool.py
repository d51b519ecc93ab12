"""The workers of one numerics id, between which a request may move, and the queues for them."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rorqual.core.errors import OverloadedError
from rorqual.core.service import ServiceInfo
from rorqual.distributed.gateway.registry import WorkerHandle
from rorqual.distributed.messages import RpcReply
from rorqual.distributed.policies.decode import DecodeBalancer, choose_decoder, skips_prefill
from rorqual.distributed.policies.prefill import PrefillBalancer
from rorqual.distributed.policies.work import (
    Costs,
    Job,
    Load,
    LoadTable,
    RequestLoad,
    choose_encoder,
)

Balancer = PrefillBalancer | DecodeBalancer


class Reservation:
    """A request's place on a worker, which counts as that worker's load until it is closed."""

    def __init__(self, pool: "WorkerPool", worker: WorkerHandle, load: Load, suspect: bool) -> None:
        self.worker, self.client = worker, worker.client
        self.share = RequestLoad(load)
        self.on_close: Callable[[], None] = lambda: None
        self._pool, self._suspect = pool, suspect
        worker.requests.add(self.share)
        if suspect:
            pool.suspected.add(worker.address)
        pool.weigh(worker)

    def follow(self, reply: RpcReply, prompt: int) -> None:
        if self.share.follow(reply, prompt, self._pool.costs):
            self._pool.update(self.worker)

    def clear_suspicion(self) -> None:
        if self._suspect:
            self._suspect = False
            self._pool.suspected.discard(self.worker.address)
            self._pool.update(self.worker)

    def close(self) -> None:
        if self.share in self.worker.requests:
            self.worker.requests.remove(self.share)
            self.on_close()
            self.clear_suspicion()
            self._pool.update(self.worker)


class Needs(NamedTuple):
    """What limits the workers that a request may go to."""

    context: int  # Tokens, at its end. A worker that joined after it began may have too few.
    suspect: bool


class _Waiter(NamedTuple):
    granted: asyncio.Future[Reservation | None]
    needs: Needs


class WorkerPool:
    """Runs the balancers over its workers' loads, and grants reservations as they decide."""

    def __init__(self, info: ServiceInfo, costs: Costs, absence_seconds: float) -> None:
        """Requests wait for `absence_seconds` while there is no worker."""
        self.info, self.costs, self._absence_seconds = info, costs, absence_seconds
        self.workers: dict[str, WorkerHandle] = {}  # Those that are ready, by address.
        self.encoders, self.prefillers, self.decoders = LoadTable(), LoadTable(), LoadTable()
        self.prefill, self.decode = PrefillBalancer(), DecodeBalancer()
        self.suspected: set[str] = set()  # Workers with a request that may have killed others.
        self._waiters: dict[Job, _Waiter] = {}
        self._absence: asyncio.TimerHandle | None = None

    def update(self, worker: WorkerHandle) -> None:
        """Take note of a worker's new state or load, and start the jobs that now fit."""
        if self._admits(worker) != (self.workers.get(worker.address) is worker):
            if self._admits(worker):
                self.workers[worker.address] = worker
            else:
                del self.workers[worker.address]
            self._regroup()
        self.weigh(worker)
        self._assign()

    def weigh(self, worker: WorkerHandle) -> None:
        if self.workers.get(worker.address) is worker:
            load = worker.load
            for table in (self.encoders, self.prefillers, self.decoders):
                if worker.address in table:
                    table.set(worker.address, load)

    def learn(self, worker: WorkerHandle) -> None:
        """Update the costs, a running mean over the workers that compute most prompts."""
        if worker.address in (table := self.prefillers or self.decoders):
            new, old, count = worker.report.costs, self.costs, len(table)
            self.costs = replace(
                old,
                token=old.token + (new.token - old.token) / count,
                pair=old.pair + (new.pair - old.pair) / count,
                loaded_token=old.loaded_token + (new.loaded_token - old.loaded_token) / count,
            )

    def needs_prefill(self, job: Job) -> bool:
        if skips_prefill(job) or not self.prefillers:
            return False
        likely = choose_decoder(job, self.decoders, self.costs)
        return not likely or self.workers[likely].report.role == "decode"

    def wait(self, job: Job) -> float:
        """Estimate how long it would be until a new job's prompt was begun."""
        if self.needs_prefill(job):
            return self.prefill.wait(job, self.prefillers, self.costs)
        if skips_prefill(job) or not self.decoders:
            return 0
        if self.decode.cut_in(job, self.decoders, self.costs):
            return 0
        return float((self.decoders.seconds - self.decoders.longest).min())

    def reserve_encoder(self, patches: int, barred: list[str]) -> Reservation | None:
        if not (address := choose_encoder(self.encoders, barred)):
            return None
        return Reservation(self, self.workers[address], Load(patches=patches), False)

    async def reserve(self, balancer: Balancer, job: Job, needs: Needs) -> Reservation | None:
        """Wait for a place. Give None if no prefill worker is left, so a decoder must do."""
        job = replace(job, barred=self._barred(needs))
        granted = asyncio.get_running_loop().create_future()
        self._waiters[job] = _Waiter(granted, needs)
        balancer.add(job, self.costs)
        try:
            self._assign()
            self._cut_in(balancer, [job])
            reservation: Reservation | None = await asyncio.shield(granted)
            return reservation
        except asyncio.CancelledError:
            if granted.done() and not granted.exception() and (unused := granted.result()):
                unused.close()
            raise
        finally:
            if self._waiters.pop(job, None):
                balancer.queue.remove(job)

    def _barred(self, needs: Needs) -> Collection[str]:
        if needs.context <= self.info.max_context:
            return self.suspected if needs.suspect else ()
        small = {a for a, w in self.workers.items() if w.report.info.max_context < needs.context}
        tables = filter(None, (self.prefillers, self.decoders))
        return small.difference(*(each.names for each in tables if small.issuperset(each.names)))

    def _admits(self, worker: WorkerHandle) -> bool:
        return worker.ready and worker.report.info.numerics_id == self.info.numerics_id

    def _regroup(self) -> None:
        def of(*roles: str) -> list[str]:
            return [name for name, each in self.workers.items() if each.report.role in roles]

        # Any engine can serve a stream, so the prefill pool stands in for a lost decode pool.
        streaming = of("decode", "all") or of("prefill")
        for table, wanted in (
            (self.encoders, of("encode")),
            (self.prefillers, of("prefill")),
            (self.decoders, streaming),
        ):
            for address in set(table.names).difference(wanted):
                table.remove(address)
            for address in wanted:
                if address not in table:
                    table.add(address, self.workers[address].report.capacity)
                    table.set(address, self.workers[address].load)
        if streaming:
            context = min(self.workers[each].report.info.max_context for each in self.workers)
            self.info = replace(self.workers[streaming[0]].report.info, max_context=context)
        for job, waiter in self._waiters.items():
            job.barred = self._barred(waiter.needs)

    def _assign(self) -> None:
        if not self._waiters:
            return
        for balancer in (self.prefill, self.decode):
            for job, address in balancer.assign(self._table_of(balancer), self.costs):
                self._grant(balancer, job, address)
            self._cut_in(balancer, list(balancer.queue.heads()))
        if not self.prefillers:
            self._dismiss(self.prefill, None)
        self._watch_absence()

    def _cut_in(self, balancer: Balancer, jobs: list[Job]) -> None:
        table = self._table_of(balancer)
        for job in jobs:
            if job in self._waiters and (address := balancer.cut_in(job, table, self.costs)):
                balancer.queue.serve(job)
                self._grant(balancer, job, address)

    def _table_of(self, balancer: Balancer) -> LoadTable:
        return self.prefillers if balancer is self.prefill else self.decoders

    def _grant(self, balancer: Balancer, job: Job, address: str) -> None:
        waiter, seconds = self._waiters.pop(job), job.seconds(self.costs, address)
        streams = 1 if balancer is self.decode else 0
        load = Load(seconds, seconds, streams, streams * job.tokens)
        reservation = Reservation(self, self.workers[address], load, waiter.needs.suspect)
        balancer.hold(job, load)
        reservation.on_close = partial(balancer.release, job, load)
        waiter.granted.set_result(reservation)

    def _watch_absence(self) -> None:
        def give_up() -> None:
            self._absence = None
            if not self.decoders:
                error = OverloadedError("no worker is left that could carry the request on")
                self._dismiss(self.decode, error)

        if self.decoders and self._absence:
            self._absence.cancel()
            self._absence = None
        elif not self.decoders and not self._absence:
            self._absence = asyncio.get_running_loop().call_later(self._absence_seconds, give_up)

    def _dismiss(self, balancer: Balancer, error: Exception | None) -> None:
        for job in [job for job in self._waiters if job in balancer.queue]:
            balancer.queue.remove(job)
            granted = self._waiters.pop(job).granted
            if error:
                granted.set_exception(error)
            else:
                granted.set_result(None)
