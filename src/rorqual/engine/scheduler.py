"""Decides what each step computes. It has no clock, thread or tensor.

Steps run in launch order, so whatever is planned counts as done: its pages can be matched, freed
and reused at once. Only a drawn token's value has to wait for `commit`.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rorqual.backends.step import Limits, Step
from rorqual.core.events import Token
from rorqual.engine.admission import Admission, Round
from rorqual.engine.cache.prefix_cache import PrefixCache, PrefixHit, common_prefix
from rorqual.engine.cache.sliding_window import Start, Windows
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Message, Sequence
from rorqual.engine.step_shares import StepShares

_WORTH_WAITING = 16  # Shared tokens. Fewer are quicker to compute again than to wait a step for.


@dataclass(slots=True)
class StepPlan:
    step: Step = field(default_factory=Step)
    readers: list[Sequence] = field(default_factory=list)  # One for each read.
    rows: int = 0
    advanced: list[Sequence] = field(default_factory=list)
    drafts: int = 0  # Among the rows.


class KvConnector(Protocol):
    """Whatever keeps pages beyond the pool. It may hold and allocate pages in these calls."""

    def delays(self, sequence: Sequence, hit: PrefixHit, start: Start) -> bool:
        """The sequence fits, and could compute from `start`. True if a longer hit may come."""

    def advanced(self, sequence: Sequence) -> None:
        """It has published more tokens."""

    def leaves(self, sequence: Sequence) -> None:
        """It is about to let go of its pages, for good if it is finished."""

    def frees_pages_soon(self) -> bool:
        """Pages are short. True if some that are held here will come back."""


class Drafts(Protocol):
    """Whatever guesses the next tokens of streams. A step has `room` for so many guesses."""

    def expects(self, streams: list[Sequence], room: int) -> bool:
        """Whether it is worth waiting for the tokens that are being drawn."""

    def propose(
        self, streams: list[Sequence], room: int, reserve: Callable[[Sequence, int], int]
    ) -> dict[Sequence, list[int]]:
        """`reserve` finds pages for up to so many drafts, and gives how many."""

    def leaves(self, sequence: Sequence) -> None: ...


class Scheduler:
    """Each plan must be committed before the next but one is made, or sooner if it `awaits`."""

    def __init__(
        self,
        limits: Limits,
        pool: PrefixCache,
        windows: Windows,
        tiers: KvConnector,
        drafts: Drafts | None,
        cost: CostModel,
        step_seconds: float,
    ) -> None:
        self.pool, self.windows = pool, windows
        self._admission = Admission(limits.step_reads, limits.pages)
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self._shares = StepShares(cost)
        self.preemptions = 0
        self._limits = limits
        self._tiers, self._drafts = tiers, drafts
        self._cost = cost
        self._step_seconds = step_seconds
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, 1)

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence now. What it has computed stays cached."""
        if not sequence.finished:
            sequence.finished = True
            self._remove(sequence)

    def awaits(self, plan: StepPlan) -> bool:
        """Whether the next plan should be made only after this one is committed."""
        if plan.drafts or not self._drafts:
            return plan.drafts > 0
        return self._drafts.expects([s for s in self.running if s.remaining == 1], self._room)

    def plan(self) -> StepPlan | None:
        plan = StepPlan()
        if self._make_room() and self.waiting:
            self._admit(plan.step)
        plan.advanced = self._fill(plan)
        # Last, so that no page that publishing frees is given out again within this step.
        for sequence in plan.advanced:
            self._publish(sequence)
        return plan if plan.advanced else None

    def commit(self, plan: StepPlan, tokens: list[Token]) -> list[tuple[Sequence, Message]]:
        events: list[tuple[Sequence, Message]] = []
        alive = [sequence for sequence in dict.fromkeys(plan.readers) if not sequence.finished]
        for sequence, read, token in zip(plan.readers, plan.step.reads, tokens, strict=True):
            if not sequence.finished:
                events += [(sequence, event) for event in sequence.receive(read, token)]
        for sequence in alive:
            self._publish(sequence)
            if sequence.finished:
                self._remove(sequence)
        return events

    @property
    def _room(self) -> int:
        """For drafts, when every running sequence has a row and a read."""
        return max(min(self._limits.step_reads, self._limits.step_tokens) - len(self.running), 0)

    def _make_room(self) -> bool:
        """Give each sequence pages for its tokens, at the cost of others. True if all fit."""
        all_fit = True
        for sequence in self.running.copy():
            while sequence.pages and sequence.remaining and self._reserve(sequence, 0, 0) < 0:
                all_fit = False
                if self._tiers.frees_pages_soon():
                    break  # It sits this step out.
                self._admission.recount()
                youngest = self.running[-1]
                self._preempt(self._admission.gives_up_pages(youngest, 0) or youngest)
        return all_fit

    def _reserve(self, sequence: Sequence, drafts: int, spare: int) -> int:
        """Find pages for its tokens and drafts. Gives how many drafts fit: -1 if no token does."""
        size, length = self.pool.page_tokens, len(sequence.tokens)
        while len(sequence.pages) * size < length + drafts and self.pool.available() > spare:
            sequence.pages.append(self.pool.allocate())
        drafts = max(min(drafts, len(sequence.pages) * size - length), -1)
        following = sequence.computed + 1
        return min(drafts, self.windows.cover(sequence, following + drafts, spare) - following)

    def _preempt(self, sequence: Sequence) -> None:
        """It starts again later like any request, and hits whatever of it is still cached."""
        self._remove(sequence)
        self.waiting.add(sequence, 1, first=True)
        self.preemptions += 1

    def _remove(self, sequence: Sequence) -> None:
        self._admission.remove(sequence)
        self._tiers.leaves(sequence)
        if self._drafts:
            self._drafts.leaves(sequence)
        self.windows.leave(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = sequence.published = 0
        self._leaders.pop(sequence, None)
        self._shares.leaves(sequence)

    def _admit(self, step: Step) -> None:
        self._admission.recount()
        round_ = Round()
        while any(self._try(each, round_, step) for each in self._admission.candidates(round_)):
            pass

    def _try(self, sequence: Sequence, round_: Round, step: Step) -> bool:
        """Start the sequence or make room for it, or else note why it waits and return False."""
        if sequence.drawing or self._still_follows(sequence):
            round_.passed.add(sequence)
            return False
        admission = self._admission
        hit = self.pool.match(sequence.request.scope, sequence.tokens, sequence.hit_limit)
        start = self.windows.start_for(sequence, hit)
        has = hit.length if start.position == start.goal else start.position
        if self._starts_following(sequence, has):
            round_.passed.add(sequence)
            return False
        needed = self._missing(sequence, hit.shared)
        takes = needed + self.pool.available() - self.pool.available(sparing=hit.shared)
        # With a page to spare for each running sequence, it is not preempted straight away.
        spare = len(self.running)
        fits = takes + round_.promised + spare <= self.pool.available()
        evicted = admission.gives_up_slot(sequence) if admission.full else None
        if (admission.full and not evicted) or not admission.may_start(sequence, takes):
            round_.misfits.add(sequence)
        elif not fits or not self.windows.fits(sequence, start, spare):
            victim = admission.gives_up_pages(sequence, takes)
            admission.block(sequence, takes, at_once=victim is not None)
            returning = self._tiers.frees_pages_soon()
            if not victim or (returning and admission.would_fit(takes)):
                round_.misfits.add(sequence)
            else:
                self._preempt(victim)
        elif self._tiers.delays(sequence, hit, start):
            round_.passed.add(sequence)
            round_.promised += needed
        else:
            self._start(sequence, hit, start, step)
            if evicted:
                self._preempt(evicted)
        return not round_.has_tried(sequence)

    def _start(self, sequence: Sequence, hit: PrefixHit, start: Start, step: Step) -> None:
        self.pool.hold(hit.shared)
        fresh = [self.pool.allocate() for _ in range(self._missing(sequence, hit.shared))]
        if hit.copy_source is not None:
            # Even if it has just been evicted: copies come before all of a step's writes.
            step.copies.append((hit.copy_source, fresh[0]))
        sequence.pages = hit.shared + fresh
        sequence.computed, sequence.published = start.position, hit.length
        self.windows.begin(sequence, hit, start, step)
        if sequence.cached is None:
            sequence.cached = start.position
        self._shares.begins(sequence, self.running)
        self._admission.start(sequence)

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
                self._leaders[sequence] = (other, shared := min(shared, sequence.hit_limit))
                self.windows.branches(other, shared)
                return self._still_follows(sequence)
        return False

    def _still_follows(self, sequence: Sequence) -> bool:
        if sequence in self._leaders:
            leader, shared = self._leaders[sequence]
            if leader.pages and leader.remaining and leader.computed < shared:
                return True
            del self._leaders[sequence]
        return False

    def _fill(self, plan: StepPlan) -> list[Sequence]:
        """Streams get their tokens. Longer stretches then share what is left of the time."""
        ready = [
            each
            for each in self.running
            if each.remaining and not each.awaits_mask and self._has_pages(each)
        ]
        longer = [sequence for sequence in ready if sequence.remaining > 1]
        # Steps of a large model must outlast the reading of its weights, or prompts would crawl.
        budget = max(self._step_seconds - self._cost.fixed, 2 * self._cost.fixed)
        streams = [sequence for sequence in ready if sequence.remaining == 1]
        advanced = self._shares.streams(streams, budget)
        drafts = self._propose(advanced, plan.step)
        for sequence in advanced:
            self._advance(sequence, 1, plan, drafts.get(sequence, []))
        if longer:
            counts = [(len(chunk.tokens), chunk.start) for chunk in plan.step.chunks]
            spent = sum(self._cost.chunk(count, context, count) for count, context in counts)
            advanced += self._fill_prompts(longer, plan, max(budget - spent, budget / 2))
        return advanced

    def _fill_prompts(
        self, prompts: list[Sequence], plan: StepPlan, seconds: float
    ) -> list[Sequence]:
        """Chunked prefill. Short prompts go first in half of the step, then all in fair order."""
        prompts = sorted(prompts, key=self._shares.prompt_order)
        short, time, rows = [], seconds / 2, (self._limits.step_tokens - plan.rows) / 2
        for each in prompts:
            cost = self._cost.chunk(each.remaining, each.computed, each.reads_in(each.remaining))
            if cost <= time and each.remaining <= rows:
                short.append(each)
                time, rows = time - cost, rows - each.remaining
        advanced = []
        for sequence in dict.fromkeys(short + prompts):
            count = self._most_that_fit(sequence, plan, seconds)
            if count == 0:
                break
            count = self.windows.cover(sequence, sequence.computed + count) - sequence.computed
            cost = self._cost.chunk(count, sequence.computed, sequence.reads_in(count))
            self._shares.charge(sequence, cost)
            self._advance(sequence, count, plan, [])
            advanced.append(sequence)
            seconds -= cost
            if seconds <= 0 or sequence.known > sequence.computed:
                break
        return advanced

    def _has_pages(self, sequence: Sequence) -> bool:
        covered = len(sequence.window_pages) * self.pool.page_tokens > sequence.computed
        return self._missing(sequence, sequence.pages) <= 0 and (covered or not self.windows)

    def _propose(self, streams: list[Sequence], step: Step) -> dict[Sequence, list[int]]:
        # A drafter would run before the copies, on pages that are not yet what they should be.
        if not self._drafts or step.copies:
            return {}
        spare = len(self.running)  # So that no draft causes a preemption.
        return self._drafts.propose(streams, self._room, lambda s, n: self._reserve(s, n, spare))

    def _most_that_fit(self, sequence: Sequence, plan: StepPlan, seconds: float) -> int:
        def overflows(count: int) -> bool:
            reads = sequence.reads_in(count)
            # One token is always in time, so that the slowest machine still makes progress.
            late = count > 1 and self._cost.chunk(count, sequence.computed, reads) > seconds
            return late or len(plan.readers) + reads > self._limits.step_reads

        most = min(sequence.remaining, self._limits.step_tokens - plan.rows)
        return bisect_right(range(1, most + 1), False, key=overflows)

    def _advance(self, sequence: Sequence, count: int, plan: StepPlan, drafts: list[int]) -> None:
        sequence.advance(count, plan.step, plan.rows, drafts)
        plan.readers += [sequence] * (len(plan.step.reads) - len(plan.readers))
        plan.rows += count + len(drafts)
        plan.drafts += len(drafts)
        self._shares.planned(count)

    def _publish(self, sequence: Sequence) -> None:
        start, end = sequence.published, min(sequence.computed, sequence.known)
        if start < end:
            scope = sequence.request.scope
            self.pool.publish(scope, sequence.pages, sequence.tokens, start, end)
            sequence.published = end
            self._tiers.advanced(sequence)
        self.windows.advanced(sequence)

    def _missing(self, sequence: Sequence, pages: list[int]) -> int:
        return -(-len(sequence.tokens) // self.pool.page_tokens) - len(pages)
