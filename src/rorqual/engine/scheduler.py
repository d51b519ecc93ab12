"""Decides what each step computes. It has no clock, thread or tensor.

Steps run in launch order, so whatever is planned counts as done: its pages can be matched, freed
and reused at once. Only a drawn token's value has to wait for `commit`.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Protocol

from rorqual.backends.step import Limits, Step
from rorqual.engine.cost import CostModel
from rorqual.engine.pages import Match, PagePool, common_prefix
from rorqual.engine.sequence import Message, Sequence
from rorqual.events import Token

_WORTH_WAITING = 16  # Shared tokens. Fewer are quicker to compute again than to wait a step for.


@dataclass(slots=True)
class Plan:
    step: Step = field(default_factory=Step)
    readers: list[Sequence] = field(default_factory=list)  # One for each read.
    rows: int = 0
    advanced: list[Sequence] = field(default_factory=list)


class Tiers(Protocol):
    """Whatever keeps pages beyond the pool. It may hold and allocate pages in these calls."""

    def delays(self, sequence: Sequence, hit: Match) -> bool:
        """The sequence fits and could start with this hit. True if a longer one may come."""

    def advanced(self, sequence: Sequence) -> None:
        """It has published more tokens."""

    def leaves(self, sequence: Sequence) -> None:
        """It is about to let go of its pages, for good if it is finished."""

    def frees_pages_soon(self) -> bool:
        """Pages are short. True if some that are held here will come back."""


class Scheduler:
    """Each plan must be committed before the next but one is made."""

    def __init__(
        self, limits: Limits, pool: PagePool, tiers: Tiers, cost: CostModel, step_seconds: float
    ) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # Those that hold pages, oldest first.
        self.preemptions = 0
        self._limits = limits
        self._tiers = tiers
        self._cost = cost
        self._step_seconds = step_seconds
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}
        # Time is counted in planned tokens. A prompt is due when it would be done if it were
        # alone, so short ones overtake long ones, but not for ever.
        self._clock = 0
        self._due: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence now. What it has computed stays cached."""
        if not sequence.finished:
            sequence.finished = True
            self._remove(sequence)

    def plan(self) -> Plan | None:
        plan = Plan()
        if self._make_room():
            self._admit(plan.step)
        plan.advanced = self._fill(plan)
        # Last, so that no page that publishing frees is given out again within this step.
        for sequence in plan.advanced:
            self._publish(sequence)
        return plan if plan.advanced else None

    def commit(self, plan: Plan, tokens: list[Token]) -> list[tuple[Sequence, Message]]:
        events: list[tuple[Sequence, Message]] = []
        for sequence, read, token in zip(plan.readers, plan.step.reads, tokens, strict=True):
            if sequence.finished:
                continue
            events += [(sequence, event) for event in sequence.receive(read, token)]
            self._publish(sequence)
            if sequence.finished:
                self._remove(sequence)
        return events

    def _make_room(self) -> bool:
        """Give each sequence pages for its tokens, at the cost of the youngest. True if all fit."""
        all_fit = True
        for sequence in self.running:  # Preemption shortens the list from its end.
            while sequence.pages and sequence.remaining and self._missing(sequence, sequence.pages):
                if self.pool.available():
                    sequence.pages.append(self.pool.allocate())
                    continue
                all_fit = False
                if self._tiers.frees_pages_soon():
                    break  # It sits this step out.
                self._preempt(self.running[-1])
        return all_fit

    def _preempt(self, sequence: Sequence) -> None:
        """It starts again later like any request, and hits whatever of it is still cached."""
        self._remove(sequence)
        self.waiting.insert(0, sequence)
        self.preemptions += 1

    def _remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._tiers.leaves(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = sequence.published = 0
        self._leaders.pop(sequence, None)
        self._due.pop(sequence, None)

    def _admit(self, step: Step) -> None:
        promised = 0  # Pages for those that the tiers delay, which keep their turn.
        for sequence in self.waiting.copy():
            if len(self.running) == self._limits.step_reads:
                return
            if sequence.drawing or self._still_follows(sequence):
                continue
            hit = self.pool.match(sequence.request.scope, sequence.tokens, sequence.hit_limit)
            if self._starts_following(sequence, hit.length):
                continue
            # With a page to spare for each running sequence, it is not preempted straight away.
            needed = self._missing(sequence, hit.shared)
            if needed + promised + len(self.running) > self.pool.available(sparing=hit.shared):
                self._tiers.frees_pages_soon()
                return
            if self._tiers.delays(sequence, hit):
                promised += needed
            else:
                self._start(sequence, hit, step)

    def _start(self, sequence: Sequence, hit: Match, step: Step) -> None:
        self.pool.hold(hit.shared)
        fresh = [self.pool.allocate() for _ in range(self._missing(sequence, hit.shared))]
        if hit.donor is not None:
            # Even if it has just been evicted: copies come before all of a step's writes.
            step.copies.append((hit.donor, fresh[0]))
        sequence.pages = hit.shared + fresh
        sequence.computed = sequence.published = hit.length
        if sequence.cached is None:
            sequence.cached = hit.length
        self._due[sequence] = self._clock + sequence.remaining
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _starts_following(self, sequence: Sequence, hit: int) -> bool:
        """Wait for a running sequence that is about to compute the same tokens, if there is one."""
        goal = min(hit + _WORTH_WAITING, sequence.hit_limit)
        for other in self.running if hit < goal else ():
            if (
                other.computed < goal
                and other.request.scope == sequence.request.scope
                and other.tokens[hit:goal] == sequence.tokens[hit:goal]
                and (shared := common_prefix(other.tokens, sequence.tokens)) >= goal
            ):
                self._leaders[sequence] = (other, min(shared, sequence.hit_limit))
                return self._still_follows(sequence)
        return False

    def _still_follows(self, sequence: Sequence) -> bool:
        if sequence in self._leaders:
            leader, shared = self._leaders[sequence]
            if leader.pages and leader.remaining and leader.computed < shared:
                return True
            del self._leaders[sequence]
        return False

    def _fill(self, plan: Plan) -> list[Sequence]:
        """Every stream gets its token. Longer stretches then share what is left of the time."""
        ready = [each for each in self.running if not self._missing(each, each.pages)]
        advanced = [sequence for sequence in ready if sequence.remaining == 1]
        longer = [sequence for sequence in ready if sequence.remaining > 1]
        for sequence in advanced:
            self._advance(sequence, 1, plan)
        if not longer:
            return advanced

        # Steps of a large model must outlast the reading of its weights, or prompts would crawl.
        budget = max(self._step_seconds - self._cost.fixed, 2 * self._cost.fixed)
        spent = sum(self._cost.chunk(1, sequence.computed, 1) for sequence in advanced)
        seconds = max(budget - spent, budget / 2)
        for sequence in sorted(longer, key=self._due.__getitem__):
            count = self._most_that_fit(sequence, plan, seconds)
            if count == 0:
                break
            seconds -= self._cost.chunk(count, sequence.computed, sequence.reads_in(count))
            self._advance(sequence, count, plan)
            advanced.append(sequence)
            if seconds <= 0 or sequence.known > sequence.computed:
                break
        return advanced

    def _most_that_fit(self, sequence: Sequence, plan: Plan, seconds: float) -> int:
        def overflows(count: int) -> bool:
            reads = sequence.reads_in(count)
            # One token is always in time, so that the slowest machine still makes progress.
            late = count > 1 and self._cost.chunk(count, sequence.computed, reads) > seconds
            return late or len(plan.readers) + reads > self._limits.step_reads

        most = min(sequence.remaining, self._limits.step_tokens - plan.rows)
        return bisect_right(range(1, most + 1), False, key=overflows)

    def _advance(self, sequence: Sequence, count: int, plan: Plan) -> None:
        sequence.advance(count, plan.step, plan.rows)
        plan.readers += [sequence] * (len(plan.step.reads) - len(plan.readers))
        plan.rows += count
        self._clock += count

    def _publish(self, sequence: Sequence) -> None:
        start, end = sequence.published, min(sequence.computed, sequence.known)
        if start < end:
            scope = sequence.request.scope
            self.pool.publish(scope, sequence.pages, sequence.tokens, start, end)
            sequence.published = end
            self._tiers.advanced(sequence)

    def _missing(self, sequence: Sequence, pages: list[int]) -> int:
        return -(-len(sequence.tokens) // self.pool.page_tokens) - len(pages)
