"""The workers of one numerics id, between which a request may move. It runs the balancers."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from rorqual.core.errors import OverloadedError
from rorqual.core.service import ServiceInfo
from rorqual.distributed.gateway.registry import WorkerHandle
from rorqual.distributed.messages import Reply
from rorqual.distributed.policies.decode import DecodeBalancer, choose_decoder, skips_prefill
from rorqual.distributed.policies.prefill import PrefillBalancer
from rorqual.distributed.policies.work import Costs, Job, Load, LoadTable, choose_encoder
from rorqual.distributed.tally import Share

ABSENCE_SECONDS = 120  # How long requests wait for a worker while there is none.

Balancer = PrefillBalancer | DecodeBalancer


class Reservation:
    """A place on a worker, until it is closed."""

    def __init__(
        self, worker_pool: "WorkerPool", member: WorkerHandle, load: Load, suspect: bool
    ) -> None:
        self.member, self.link = member, member.link
        self.share = Share(load)
        self.on_close: Callable[[], None] = lambda: None
        self._worker_pool, self._suspect = worker_pool, suspect
        member.shares.add(self.share)
        if suspect:
            worker_pool.suspected.add(member.address)
        worker_pool.weigh(member)

    def follow(self, reply: Reply, prompt: int) -> None:
        if self.share.follow(reply, prompt, self._worker_pool.costs):
            self._worker_pool.update(self.member)

    def acquit(self) -> None:
        if self._suspect:
            self._suspect = False
            self._worker_pool.suspected.discard(self.member.address)
            self._worker_pool.update(self.member)

    def close(self) -> None:
        if self.share in self.member.shares:
            self.member.shares.remove(self.share)
            self.on_close()
            self.acquit()
            self._worker_pool.update(self.member)


@dataclass(frozen=True, slots=True)
class Needs:
    context: int  # Tokens, at its end. A worker that joined after it began may have too few.
    suspect: bool


@dataclass(frozen=True, slots=True)
class _Waiter:
    granted: asyncio.Future[Reservation | None]
    needs: Needs


class WorkerPool:
    def __init__(self, info: ServiceInfo, costs: Costs) -> None:
        self.info, self.costs = info, costs
        self.members: dict[str, WorkerHandle] = {}  # Those that are ready, by address.
        self.encoders, self.prefillers, self.decoders = LoadTable(), LoadTable(), LoadTable()
        self.prefill, self.decode = PrefillBalancer(), DecodeBalancer()
        self.suspected: set[str] = set()  # Workers with a request that may have killed others.
        self._waiters: dict[Job, _Waiter] = {}
        self._absence: asyncio.TimerHandle | None = None

    def update(self, member: WorkerHandle) -> None:
        """Call it whenever a worker's state or load has changed."""
        if self._admits(member) != (self.members.get(member.address) is member):
            if self._admits(member):
                self.members[member.address] = member
            else:
                del self.members[member.address]
            self._regroup()
        self.weigh(member)
        self._assign()

    def weigh(self, member: WorkerHandle) -> None:
        if self.members.get(member.address) is member:
            load = member.load
            for pool in (self.encoders, self.prefillers, self.decoders):
                if member.address in pool:
                    pool.set(member.address, load)

    def learn(self, member: WorkerHandle) -> None:
        """Costs are a running mean over the workers that compute most prompts."""
        if member.address in (pool := self.prefillers or self.decoders):
            new, old, count = member.report.costs, self.costs, len(pool)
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
        return not likely or self.members[likely].report.role == "decode"

    def wait(self, job: Job) -> float:
        """About how long it would be until a new job's prompt was begun."""
        if self.needs_prefill(job):
            return self.prefill.wait(job, self.prefillers, self.costs)
        if skips_prefill(job) or not self.decoders:
            return 0
        if self.decode.cut_in(job, self.decoders, self.costs):
            return 0
        return float((self.decoders.seconds - self.decoders.longest).min())

    def claim_encoder(self, patches: int, barred: list[str]) -> Reservation | None:
        address = choose_encoder(self.encoders, barred)
        return (
            Reservation(self, self.members[address], Load(patches=patches), False)
            if address
            else None
        )

    async def claim(self, balancer: Balancer, job: Job, needs: Needs) -> Reservation | None:
        """Wait for a place. None if the pool has emptied, and another must do."""
        job = replace(job, barred=self._barred(needs))
        granted = asyncio.get_running_loop().create_future()
        self._waiters[job] = _Waiter(granted, needs)
        balancer.add(job, self.costs)
        try:
            self._assign()
            self._cut_in(balancer, [job])
            claim: Reservation | None = await asyncio.shield(granted)
            return claim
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
        small = {a for a, m in self.members.items() if m.report.info.max_context < needs.context}
        pools = filter(None, (self.prefillers, self.decoders))
        return small.difference(*(pool.names for pool in pools if small.issuperset(pool.names)))

    def _admits(self, member: WorkerHandle) -> bool:
        return member.ready and member.report.info.numerics_id == self.info.numerics_id

    def _regroup(self) -> None:
        def of(*roles: str) -> list[str]:
            return [name for name, each in self.members.items() if each.report.role in roles]

        # Any engine can serve a stream, so the prefill pool stands in for a lost decode pool.
        streaming = of("decode", "all") or of("prefill")
        for pool, wanted in (
            (self.encoders, of("encode")),
            (self.prefillers, of("prefill")),
            (self.decoders, streaming),
        ):
            for address in set(pool.names).difference(wanted):
                pool.remove(address)
            for address in wanted:
                if address not in pool:
                    pool.add(address, self.members[address].report.capacity)
                    pool.set(address, self.members[address].load)
        if streaming:
            context = min(self.members[each].report.info.max_context for each in self.members)
            self.info = replace(self.members[streaming[0]].report.info, max_context=context)
        for job, waiter in self._waiters.items():
            job.barred = self._barred(waiter.needs)

    def _assign(self) -> None:
        if not self._waiters:
            return
        for balancer in (self.prefill, self.decode):
            for job, address in balancer.assign(self._pool_of(balancer), self.costs):
                self._grant(balancer, job, address)
            self._cut_in(balancer, list(balancer.queue.heads()))
        if not self.prefillers:
            self._dismiss(self.prefill, lambda granted: granted.set_result(None))
        self._watch_absence()

    def _cut_in(self, balancer: Balancer, jobs: list[Job]) -> None:
        pool = self._pool_of(balancer)
        for job in jobs:
            if job in self._waiters and (address := balancer.cut_in(job, pool, self.costs)):
                balancer.queue.serve(job)
                self._grant(balancer, job, address)

    def _pool_of(self, balancer: Balancer) -> LoadTable:
        return self.prefillers if balancer is self.prefill else self.decoders

    def _grant(self, balancer: Balancer, job: Job, address: str) -> None:
        waiter, seconds = self._waiters.pop(job), job.seconds(self.costs, address)
        streams = 1 if balancer is self.decode else 0
        load = Load(seconds, seconds, streams, streams * job.tokens)
        claim = Reservation(self, self.members[address], load, waiter.needs.suspect)
        balancer.hold(job, load)
        claim.on_close = partial(balancer.release, job, load)
        waiter.granted.set_result(claim)

    def _watch_absence(self) -> None:
        def give_up() -> None:
            self._absence = None
            if not self.decoders:
                error = OverloadedError("no worker is left that could carry the request on")
                self._dismiss(self.decode, lambda granted: granted.set_exception(error))

        if self.decoders and self._absence:
            self._absence.cancel()
            self._absence = None
        elif not self.decoders and not self._absence:
            self._absence = asyncio.get_running_loop().call_later(ABSENCE_SECONDS, give_up)

    def _dismiss(
        self,
        balancer: Balancer,
        tell: Callable[[asyncio.Future[Reservation | None]], None],
    ) -> None:
        for job in [job for job in self._waiters if job in balancer.queue]:
            balancer.queue.remove(job)
            tell(self._waiters.pop(job).granted)
