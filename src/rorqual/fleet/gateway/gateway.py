"""Admits requests, and gives each to the workers of one numerics id."""

import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace

from rorqual.engine.grammar import Grammars, Vocabulary
from rorqual.errors import OverloadedError
from rorqual.events import Accepted, Event
from rorqual.fairness import QueuePlaces
from rorqual.fleet.gateway.cohort import Cohort
from rorqual.fleet.gateway.images import Encodings
from rorqual.fleet.gateway.journey import Fleet, Journey
from rorqual.fleet.gateway.members import Member, Roster
from rorqual.fleet.index.index import Index
from rorqual.fleet.net.sockets import Sockets
from rorqual.fleet.secret import Secret
from rorqual.options import EngineOptions, StoreOptions
from rorqual.request import Request
from rorqual.service import ServiceInfo, ServiceStats

_LONGEST_RETRY_AFTER = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class Admission:
    max_queue: int = EngineOptions().max_queue
    max_wait: float = math.inf  # Seconds before a prompt would be begun.
    retention: float = StoreOptions().retention


class Gateway:
    """It belongs to the running event loop. Give its `roster` the cluster's list of workers."""

    def __init__(
        self,
        model: str,
        secret: Secret,
        index: Index,
        admission: Admission,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self._sockets = Sockets(secret)
        self.roster = Roster(self._sockets, self._changed)
        self.cohort: Cohort | None = None  # The one that new requests go to.
        self.wanted: dict[str, int] = {}
        self._model, self._admission, self._vocabulary = model, admission, vocabulary
        self._cohorts: dict[str, Cohort] = {}
        self._queue = QueuePlaces(admission.max_queue)
        self._grammars: Grammars | None = None
        key, retention = secret.key("index"), admission.retention
        self._fleet = Fleet(self.roster, index, Encodings(), key, retention, Counter())

    @property
    def info(self) -> ServiceInfo:
        assert self.cohort, "no worker has reported"
        return self.cohort.info

    def stats(self) -> ServiceStats:
        queued = sum(len(c.prefill.queue) + len(c.decode.queue) for c in self._cohorts.values())
        stats = self.roster.stats()
        moves = dict(self._fleet.moves)
        return replace(
            stats,
            waiting=stats.waiting + queued,
            outage=None if self.cohort and self.cohort.decoders else "no worker is ready",
            wanted_workers=self.wanted,
            moves=moves,
        )

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        if not (cohort := self.cohort) or not cohort.decoders:
            raise OverloadedError("no worker is ready", retry_after=5)
        request.check(cohort.info.vocab_size, cohort.info.max_context)
        if request.grammar:  # A bad one must be refused while the status is still open.
            self._grammars = self._grammars or Grammars(self._vocabulary, cohort.info.vocab_size, 0)
            await self._grammars.check(request)
        journey = Journey(request, cohort, self._fleet)
        job = await journey.survey()
        wait = 0 if request in self._queue else cohort.wait(job)
        if (excess := wait - self._admission.max_wait) > 0:
            complaint = f"the fleet is overloaded: this prompt would wait {wait:.0f} seconds"
            raise OverloadedError(complaint, _retry_after(excess))
        with ExitStack() as queued:
            queued.enter_context(self._queue.place(request, _retry_after(wait / 2)))
            yield Accepted()
            async with aclosing(journey.events(job)) as events:
                async for event in events:
                    if journey.is_streaming:
                        queued.close()
                    yield event

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Drop the selected tenants' grammars. Any thread may call."""
        if self._grammars:
            self._grammars.erase(selects)

    def close(self) -> None:
        if self._grammars:
            self._grammars.close()
        self.roster.close()
        self._sockets.close()

    def _changed(self, member: Member) -> None:
        if not member.reported or member.report.model != self._model:
            return
        report = member.report
        if not (cohort := self._cohorts.get(report.info.numerics_id)):
            cohort = self._cohorts[report.info.numerics_id] = Cohort(report.info, report.costs)
        cohort.update(member)
        cohort.learn(member)
        # Of equals the latest, which is where an upgrade is going.
        self.cohort = max(reversed(self._cohorts.values()), key=_strength)


def _strength(cohort: Cohort) -> tuple[bool, int]:
    return bool(cohort.decoders), len(cohort.members)


def _retry_after(seconds: float) -> int:
    return min(max(math.ceil(seconds), 1), _LONGEST_RETRY_AFTER)
