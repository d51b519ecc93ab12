"""Admission: the order in which waiting sequences start, and which running ones give way.

Sequences are tried in the order of a fair queue. The first that does not fit is the *blocked* one.
Short ones may overtake it while any sequence runs that did not; after that, they give way to it, so
it starts in bounded time. A tenant or a call that holds far more than a newcomer would gives up a
stream slot or pages to it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic

from rorqual.core.fairness import LOOKAHEAD, FairQueue, Holdings, Owned, Owner, is_short
from rorqual.engine.interfaces import S

_QUANTUM = 8  # Tokens that a preempted sequence gains before it gives way again.


@dataclass(slots=True)
class _Blocked(Generic[S]):
    sequence: S
    pages: int
    overtakers: list[S] = field(default_factory=list)


@dataclass(slots=True)
class Round(Generic[S]):
    """One pass over the queue, in which each sequence is tried at most once."""

    passed: set[S] = field(default_factory=set)  # They wait for something other than room.
    misfits: set[S] = field(default_factory=set)
    promised: int = 0  # Pages for those that wait for a load, which keep their turn.

    def has_tried(self, sequence: S) -> bool:
        return sequence in self.passed or sequence in self.misfits


class Admission(Generic[S]):
    """The scheduler's waiting and running sequences."""

    def __init__(self, slots: int, pages: int, pages_of: Callable[[S], Sequence[int]]) -> None:
        self.waiting = FairQueue[S]()
        self.running: list[S] = []  # Those that hold pages, oldest first.
        self._slots, self._pages, self._pages_of = slots, pages, pages_of
        self._slot_holdings = Holdings()
        self._page_holdings: Holdings | None = None  # Counted when asked for, since that is slow.
        self._blocked: _Blocked[S] | None = None
        # A sequence gives way only once it has got further than ever, so it always makes progress.
        self._furthest: dict[S, int] = {}

    @property
    def full(self) -> bool:
        return len(self.running) >= self._slots

    def start(self, sequence: S) -> None:
        self.waiting.serve(sequence)
        self.waiting.usage.adjust(sequence.tenant, sequence.remaining)
        self.running.append(sequence)
        self._slot_holdings.add(sequence, 1)
        self._furthest[sequence] = max(self._furthest.get(sequence, 0), sequence.computed)
        self.recount()
        if self._blocked and self._blocked.sequence is sequence:
            self._blocked = None
        elif self._blocked:
            self._blocked.overtakers.append(sequence)

    def remove(self, sequence: S) -> None:
        """Take a sequence out, before it lets go of its pages."""
        if sequence.running:
            self.running.remove(sequence)
            self._slot_holdings.remove(sequence, 1)
            self._furthest[sequence] = max(self._furthest[sequence], sequence.computed + _QUANTUM)
            self.recount()
        else:
            self.waiting.remove(sequence)
        if sequence.finished:
            self._furthest.pop(sequence, None)
        if (blocked := self._blocked) and blocked.sequence is sequence:
            self._blocked = None
        elif blocked and sequence in blocked.overtakers:
            blocked.overtakers.remove(sequence)

    def recount(self) -> None:
        """Note that the running sequences' pages may have changed."""
        self._page_holdings = None

    def candidates(self, round_: Round[S]) -> Iterator[S]:
        """The untried sequences that could have a stream slot. Stop once the queue has changed.

        A round looks only so far into a call or a tenant, so a long queue slows no step.
        """
        blocked = self._blocked and self._blocked.sequence
        if blocked and not round_.has_tried(blocked) and self._has_slot(blocked):
            yield blocked
        for tenant, calls in self.waiting.by_tenant():
            misfits = 0
            for sequences in calls if self._has_slot(Owner(tenant, None)) else ():
                for sequence in islice(sequences, LOOKAHEAD):
                    if not self._has_slot(sequence):
                        break
                    if not round_.has_tried(sequence):
                        yield sequence
                    if sequence in round_.misfits:
                        misfits += 1
                        break
                if misfits == LOOKAHEAD:
                    break

    def block(self, sequence: S, pages: int, *, at_once: bool = False) -> None:
        """Keep room for a sequence that does not fit, unless an earlier one is waiting for that."""
        if not self._blocked or (at_once and self._blocked.sequence is not sequence):
            self._blocked = _Blocked(sequence, pages)

    def may_start(self, sequence: S, pages: int) -> bool:
        """Whether taking so many pages is fair to the blocked sequence."""
        if not (blocked := self._blocked) or blocked.sequence is sequence:
            return True
        if self._gives_way(sequence, blocked.sequence, blocked.pages):
            return False
        if is_short(pages, blocked.pages) and not self._only_overtakers_run(blocked):
            return True
        return self._gives_way(blocked.sequence, sequence, pages)

    def victim_for_slot(self, claimant: S) -> S | None:
        return self._victim(self._slot_holdings, claimant, 1)

    def victim_for_pages(self, claimant: S, pages: int) -> S | None:
        if self._has_rivals(claimant) and (
            found := self._victim(self._holdings(), claimant, pages)
        ):
            return found
        blocked = self._blocked
        if blocked and blocked.sequence is claimant and self._only_overtakers_run(blocked):
            return next(filter(self._has_progressed, reversed(self.running)), None)
        return None

    def would_fit(self, pages: int) -> bool:
        """Whether so many pages would be free if only running sequences held any."""
        return self._holdings().total + pages + len(self.running) <= self._pages

    def _only_overtakers_run(self, blocked: _Blocked[S]) -> bool:
        return len(blocked.overtakers) == len(self.running)

    def _has_progressed(self, sequence: S) -> bool:
        return sequence.computed > self._furthest[sequence]

    def _has_slot(self, claimant: Owned) -> bool:
        return not self.full or self._slot_holdings.is_owed(claimant, 1)

    def _has_rivals(self, claimant: S) -> bool:
        """Whether anyone runs who might have to give way to it."""
        return any(
            each.tenant != claimant.tenant
            or (each.call != claimant.call and self._slot_holdings.weight(each)[1])
            for each in self.running
        )

    def _gives_way(self, holder: S, claimant: S, pages: int) -> bool:
        return self._has_rivals(claimant) and self._holdings().gives_way(holder, claimant, pages)

    def _victim(self, holdings: Holdings, claimant: S, amount: int) -> S | None:
        """The youngest sequence of whoever holds most, if that one gives way to the claimant."""
        owing = (
            each
            for each in reversed(self.running)
            if self._has_progressed(each) and holdings.gives_way(each, claimant, amount)
        )
        return max(owing, key=holdings.weight, default=None)

    def _holdings(self) -> Holdings:
        """Pages that several sequences share count for the oldest."""
        if self._page_holdings is None:
            self._page_holdings, seen = Holdings(), set[int]()
            for sequence in self.running:
                before = len(seen)
                seen.update(self._pages_of(sequence))
                self._page_holdings.add(sequence, len(seen) - before)
        return self._page_holdings
