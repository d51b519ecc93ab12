"""The `Service` of a group: it starts the ranks, deals out requests, and outlives any rank."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from dataclasses import replace
from typing import TypeVar

from rorqual.backends.cpu import check_width
from rorqual.backends.ops import Model
from rorqual.core.errors import EngineError, OverloadedError, RorqualError, StartupError
from rorqual.core.events import Accepted, Event, Finished, Prefilled, Prefilling, Token
from rorqual.core.fairness import QueuePlaces
from rorqual.core.request import Request
from rorqual.core.service import ExpertStats, ServiceInfo, ServiceStats, add_up, counts_of
from rorqual.distributed.group.messages import Generate, LostError, Recipe, call
from rorqual.distributed.group.team import Team
from rorqual.distributed.policies.retry import RetryPolicy
from rorqual.util.loop_thread import LoopThread

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 30  # Between tries to start a group that is down.
RESTART_SECONDS = 600
_NOTICE_SECONDS = 5  # For the end of a rank to be noticed, once its call has been cut.
_OUTAGE = "no group of ranks is running"
_ONE_RESTART = ServiceStats(experts=ExpertStats(ranks=0, restarts=1))


class Group:
    """Generate from one event loop at a time. The processes are minded on a thread of its own."""

    info: ServiceInfo

    def __init__(self, model: Model, recipe: Recipe) -> None:
        """It returns when all ranks have loaded their experts."""
        check_width(model, recipe.options.expert_parallel)  # Before so many processes are started.
        self._recipe = recipe
        self._queue = QueuePlaces(recipe.options.max_queue)
        self._next: Future[Team | str] = Future()  # Pending in a restart. Text says why it is down.
        self._past = ServiceStats(experts=ExpertStats(ranks=0))  # Of the teams that have ended.
        self._counting = threading.Lock()  # So that a team that ends is counted exactly once.
        self._thread = LoopThread()
        try:
            self._thread.submit(self._mind(range(recipe.options.expert_parallel), self._next))
            self._next.result()
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in team.ranks] if (team := self._team) else []

    def stats(self) -> ServiceStats:
        """The ranks' latest reports. It asks for new ones, but does not wait for them."""
        with self._counting:
            if not (team := self._team):
                return replace(self._past, waiting=len(self._queue), outage=_OUTAGE)
            stats = self._total(team)
        self.refresh()
        return stats

    def refresh(self) -> Future[None]:
        """Ask the ranks for their figures. They are also asked each second while they are busy."""
        return self._thread.submit(self._refresh())

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        request.check(self.info.vocab_size, self.info.max_context)
        # Ranks may differ in their memory, which must not decide where a reply ends.
        most = request.most_tokens(self.info.max_context)
        accepted = prefilled = False
        with ExitStack() as running, ExitStack() as queued:
            running.callback(self.refresh)
            queued.enter_context(self._queue.place(request, retry_after=1))
            async with aclosing(self._attempts(replace(request, max_tokens=most))) as events:
                async for event in events:
                    if isinstance(event, Accepted):
                        if accepted:
                            continue
                        accepted = True
                    elif isinstance(event, Prefilling | Prefilled):
                        if prefilled:
                            continue
                        if prefilled := isinstance(event, Prefilled):
                            queued.close()
                    yield event

    def close(self) -> None:
        """Stop the ranks, which flush the store. Running requests fail."""
        self._thread.close()

    @property
    def _team(self) -> Team | None:
        state = self._next
        return found if state.done() and isinstance(found := state.result(), Team) else None

    async def _attempts(self, request: Request) -> AsyncGenerator[Event, None]:
        """After a restart, it is submitted again with its tokens so far."""
        output, retry_policy = list(request.output), RetryPolicy()
        while True:
            if isinstance(team := await _wait_for(self._next), str):
                raise OverloadedError(f"the group of ranks is down: {team}", RETRY_SECONDS)
            with contextlib.suppress(LostError), team.dp_router.deal(request, output) as ticket:
                self._thread.submit(team.stir())
                source = None if ticket.source is None else team.ranks[ticket.source].address
                question = Generate(replace(request, output=output.copy()), source)
                async with aclosing(call(team.ranks[ticket.rank].address, question)) as events:
                    async for event in events:
                        assert isinstance(event, Event)
                        if isinstance(event, Token):
                            output.append(event.id)
                            retry_policy.progressed()
                        elif isinstance(event, Prefilled):
                            ticket.coming.clear()
                        yield event
                        if isinstance(event, Finished):
                            return
            if not retry_policy.may_retry():
                raise EngineError("the request failed on every try: its ranks died")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_NOTICE_SECONDS):
                    await _wait_for(team.over)

    # The rest runs on the group's own thread.

    async def _mind(self, places: Sequence[int], first: Future[Team | str]) -> None:
        try:
            healthy = await self._run(places)
            while True:
                try:
                    if not healthy:
                        raise StartupError("no rank is left")
                    log.warning("the group restarts on %d of %d ranks", len(healthy), len(places))
                    healthy = await self._run(healthy)
                except (RorqualError, OSError) as error:
                    log.error(
                        "the group is down, and starts again in %d s: %s", RETRY_SECONDS, error
                    )
                    self._announce(str(error))
                    await asyncio.sleep(RETRY_SECONDS)
                    healthy = places
        except Exception as error:
            if first.done():
                log.exception("the group met a bug")
            else:
                first.set_exception(error)
        finally:
            if not first.done() or not first.exception():
                self._announce("it was closed")

    async def _run(self, places: Sequence[int]) -> Sequence[int]:
        """One team's life. It gives the places of the ranks that were healthy at its end."""
        team = Team(self._recipe, places)
        try:
            try:  # The first start may have to fetch and pack the weights, but no request waits.
                await asyncio.wait_for(
                    team.open(), RESTART_SECONDS if hasattr(self, "info") else None
                )
            except TimeoutError:
                raise StartupError(f"its ranks did not start in {RESTART_SECONDS} s") from None
            self._adopt(team.info, len(places))
            self._announce(team)
            try:
                await team.watch()
            finally:
                with self._counting:
                    self._next = Future()
                    self._past = add_up([counts_of(self._total(team)), _ONE_RESTART])
                team.over.set_result(None)
        finally:
            healthy = await team.close()
        return healthy

    def _adopt(self, info: ServiceInfo, width: int) -> None:
        if not hasattr(self, "info"):
            self.info = replace(info, summary=f"{width} ranks, each with {info.summary}")
            options = replace(self._recipe.options, max_context=info.max_context)
            self._recipe = replace(self._recipe, options=options)
        elif info.numerics_id != self.info.numerics_id:
            raise StartupError("the model's files have changed since the server started")

    def _announce(self, state: Team | str) -> None:
        known = Future[Team | str]() if self._next.done() else self._next
        known.set_result(state)
        self._next = known

    async def _refresh(self) -> None:
        if team := self._team:
            await team.refresh()

    def _total(self, team: Team) -> ServiceStats:
        return add_up([self._past, *(rank.stats for rank in team.ranks)])


async def _wait_for(future: Future[T]) -> T:
    """Others wait for it too, so it must not be cancelled."""
    return future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))
