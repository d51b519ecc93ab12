"""The scheduler decides what each step computes. It has no clock, thread or tensor.

This is continuous batching with chunked prefill: there is no prefill or decode phase, only tokens
still to compute. Steps run in launch order, so whatever is planned counts as done, and its pages
can be matched, freed and reused at once. Only a sampled token's value has to wait for `commit`.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from rorqual.backends.step import Limits, Step
from rorqual.core.events import Token
from rorqual.engine.admission import Admission, Round
from rorqual.engine.cost import CostModel
from rorqual.engine.interfaces import Drafts, KvCache, Message, S
from rorqual.engine.step_shares import StepShares

_WORTH_WAITING = 16  # Shared tokens. Fewer are quicker to compute again than to wait a step for.
# A prompt that is alone gets steps of so many rows, in which each expert's weights serve several
# tokens, unless they would take over so many usual steps, for which a newcomer would wait.
_LONE_ROWS, _LONE_STEPS = 256, 10


@dataclass(slots=True)
class StepPlan(Generic[S]):
    """A step for the back end, with the sequences that its results belong to."""

    step: Step = field(default_factory=Step)
    advanced: list[S] = field(default_factory=list)  # One for each chunk.
    receivers: list[S] = field(default_factory=list)  # One for each logits request.
    rows: int = 0
    drafts: int = 0  # Among the rows.


class Scheduler(Generic[S]):
    """Commit each plan before making the next but one, or the next if it has drafts."""

    def __init__(
        self,
        limits: Limits,
        cache: KvCache[S, Any],
        drafts: Drafts[S] | None,
        cost: CostModel,
        step_seconds: float,
    ) -> None:
        self._admission = Admission[S](limits.step_logits, limits.pages, cache.pages)
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self.preemptions = 0
        self._limits, self._cache, self._drafts = limits, cache, drafts
        self._cost, self._step_seconds = cost, step_seconds
        self._shares = StepShares[S](cost)
        self._leaders: dict[S, tuple[S, int]] = {}  # Whom each waits for, and up to which token.

    @property
    def room_for_drafts(self) -> int:
        """The rows of a step that are left when every running sequence has one."""
        return max(min(self._limits.step_logits, self._limits.step_tokens) - len(self.running), 0)

    @property
    def lone_seconds(self) -> float:
        """The time in a step for a prompt that is alone."""
        ample = self._cost.rows(_LONE_ROWS) - self._cost.fixed
        return max(self._seconds, min(ample, _LONE_STEPS * self._step_seconds))

    @property
    def _seconds(self) -> float:
        # Steps of a large model must outlast the reading of its weights, or prompts would crawl.
        return max(self._step_seconds - self._cost.fixed, 2 * self._cost.fixed)

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence, 1)

    def cancel(self, sequence: S) -> None:
        """End a sequence now. What it has computed stays cached."""
        if not sequence.finished:
            sequence.finish()
            self._remove(sequence)

    def plan(self) -> StepPlan[S] | None:
        plan = StepPlan[S]()
        if self._make_room() and self.waiting:
            self._admit(plan.step)
        self._fill(plan)
        # Last, so that no page that this frees is given out again within the step.
        for sequence in plan.advanced:
            self._cache.commit(sequence)
        assert plan.advanced or not plan.step.copies, "a sequence has begun, and needs its copies"
        return plan if plan.advanced else None

    def commit(self, plan: StepPlan[S], tokens: list[Token]) -> list[tuple[S, Message]]:
        """Give a step's results to its sequences, and return what their callers should hear."""
        events: list[tuple[S, Message]] = []
        alive = {sequence: None for sequence in plan.receivers if not sequence.finished}
        requests = plan.step.logits_requests
        for sequence, request, token in zip(plan.receivers, requests, tokens, strict=True):
            if not sequence.finished:
                for event in sequence.receive(request, token):
                    events.append((sequence, event))
        for sequence in alive:
            if sequence.running:
                self._cache.commit(sequence)
            if sequence.finished:
                self._remove(sequence)
        return events

    # Preemption.

    def _make_room(self) -> bool:
        """Give each sequence pages for its next chunk, at the cost of others. True if all fit."""
        all_fit = True
        for each in self.running.copy():
            while each.running and each.remaining and not self._reserves_next(each):
                all_fit = False
                self._cache.give_up_slow_saves()
                if self._cache.is_saving():
                    break  # It sits this step out.
                self._admission.recount()
                youngest = self.running[-1]
                self._preempt(self._admission.victim_for_pages(youngest, 0) or youngest)
        return all_fit

    def _reserves_next(self, sequence: S) -> bool:
        end = sequence.computed + sequence.least
        return self._cache.reserve(sequence, end) >= end

    def _preempt(self, sequence: S) -> None:
        """Send a sequence back to the queue. It will hit whatever of it is still cached."""
        self._remove(sequence)
        self.waiting.add(sequence, 1, first=True)
        self.preemptions += 1

    def _remove(self, sequence: S) -> None:
        self._admission.remove(sequence)
        self._cache.release(sequence)
        if self._drafts:
            self._drafts.leaves(sequence)
        self._leaders.pop(sequence, None)
        self._shares.leaves(sequence)
        sequence.stop()

    # Admission, in the order that `Admission` gives.

    def _admit(self, step: Step) -> None:
        self._admission.recount()
        round_ = Round[S]()
        while any(self._try(each, round_, step) for each in self._admission.candidates(round_)):
            pass

    def _try(self, sequence: S, round_: Round[S], step: Step) -> bool:
        """Start the sequence or make room for it, or else note why it waits and return False."""
        admission, cache = self._admission, self._cache
        if sequence.awaits_token or sequence.awaits_mask or self._follows(sequence):
            round_.passed.add(sequence)
            return False
        hit = cache.find(sequence)
        self._choose_leader(sequence, hit.covered)
        evicted = admission.victim_for_slot(sequence) if admission.full else None
        if self._follows(sequence):
            round_.passed.add(sequence)
        elif (admission.full and not evicted) or not admission.may_start(sequence, hit.pages):
            round_.misfits.add(sequence)
        # With a page to spare for each running sequence, it is not preempted straight away.
        elif not cache.fits(sequence, hit, round_.promised, spare=len(self.running)):
            if not self._frees_pages_for(sequence, hit.pages):
                round_.misfits.add(sequence)
        else:
            cache.fetch(sequence, hit)
            if cache.is_fetching(sequence):
                round_.passed.add(sequence)
                round_.promised += hit.pages
            else:
                cache.begin(sequence, hit, step)
                sequence.start(hit.start)
                self._shares.begins(sequence, self.running)
                admission.start(sequence)
                if evicted:
                    self._preempt(evicted)
        return not round_.has_tried(sequence)

    def _frees_pages_for(self, sequence: S, pages: int) -> bool:
        """Keep room for a sequence that does not fit, and preempt one that owes it some."""
        victim = self._admission.victim_for_pages(sequence, pages)
        self._admission.block(sequence, pages, at_once=victim is not None)
        self._cache.give_up_slow_saves()
        if not victim or (self._cache.is_saving() and self._admission.would_fit(pages)):
            return False
        self._preempt(victim)
        return True

    def _choose_leader(self, sequence: S, cached: int) -> None:
        """Have it wait for a running sequence that is about to compute the same tokens, if any."""
        self._leaders.pop(sequence, None)
        least = min(cached + _WORTH_WAITING, sequence.hit_limit)
        for other in self.running if cached < least else ():
            if other.computed < least and (shared := sequence.shared_prefix(other, cached, least)):
                self._leaders[sequence] = (other, shared := min(shared, sequence.hit_limit))
                self._cache.branch(other, shared)
                return

    def _follows(self, sequence: S) -> bool:
        if sequence not in self._leaders:
            return False
        leader, shared = self._leaders[sequence]
        return leader.running and leader.remaining > 0 and leader.computed < shared

    # Filling a step, in the shares that `StepShares` gives.

    def _fill(self, plan: StepPlan[S]) -> None:
        """Give streams their tokens and drafts. Prompts then share what is left of the time."""
        streams, prompts = list[S](), list[S]()
        for each in self.running:
            if (left := each.remaining) and not each.awaits_mask and self._cache.has_room(each):
                (streams if left == 1 else prompts).append(each)
        budget = self._seconds
        streams = self._shares.streams(streams, budget)
        drafts = {}
        # A drafter would run before the copies, on pages that are not yet what they should be.
        if self._drafts and not plan.step.copies:
            spare = len(self.running)  # So that no draft causes a preemption.
            drafts = self._drafts.propose(streams, self.room_for_drafts, spare)
        for sequence in streams:
            self._advance(sequence, 1, plan, drafts.get(sequence, ()))
        self._shares.planned(len(streams))
        if prompts and len(self.running) == 1 and not self.waiting:
            budget = self.lone_seconds
        if prompts:
            counts = [(len(chunk.tokens), chunk.start) for chunk in plan.step.chunks]
            spent = sum(self._cost.chunk(count, context, count) for count, context in counts)
            self._fill_with_prompts(prompts, plan, max(budget - spent, budget / 2))

    def _fill_with_prompts(self, prompts: list[S], plan: StepPlan[S], seconds: float) -> None:
        rows = self._limits.step_tokens - plan.rows
        for sequence in self._shares.prompts(prompts, seconds, rows):
            if not (count := self._most_that_fit(sequence, plan, seconds)):
                return
            end = self._cache.reserve(sequence, sequence.computed + count)
            count = sequence.round_down(end - sequence.computed)
            cost = self._cost.chunk(count, sequence.computed, sequence.logits_in(count))
            self._shares.charge(sequence, cost)
            self._advance(sequence, count, plan, ())
            self._shares.planned(count)
            seconds -= cost
            if seconds <= 0 or not sequence.awaits_token:
                return

    def _most_that_fit(self, sequence: S, plan: StepPlan[S], seconds: float) -> int:
        least = sequence.least  # It is always in time, so the slowest machine still makes progress.

        def overflows(count: int) -> bool:
            logits = sequence.logits_in(count)
            late = count > least and self._cost.chunk(count, sequence.computed, logits) > seconds
            return late or len(plan.receivers) + logits > self._limits.step_logits

        most = min(sequence.remaining, self._limits.step_tokens - plan.rows)
        return sequence.round_down(bisect_right(range(1, most + 1), False, key=overflows))

    def _advance(self, sequence: S, count: int, plan: StepPlan[S], drafts: Sequence[int]) -> None:
        self._cache.describe(sequence, sequence.advance(count, plan.step, plan.rows, drafts))
        plan.advanced.append(sequence)
        plan.receivers += [sequence] * (len(plan.step.logits_requests) - len(plan.receivers))
        plan.rows += count + len(drafts)
        plan.drafts += len(drafts)
