"""How tenants and calls share the time of steps. It has no clock or tensor."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate
from typing import Generic

from rorqual.core.fairness import VirtualTime, max_min_shares
from rorqual.engine.cost import CostModel
from rorqual.engine.interfaces import S


class StepShares(Generic[S]):
    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._usage = VirtualTime()  # Seconds of prompts.
        # Time is counted in planned tokens. A prompt is due when it would be done if its call were
        # alone, so short ones overtake long ones, but not for ever.
        self._clock = 0
        self._due: dict[S, int] = {}
        self._sat_out: dict[S, int] = {}  # Streams, with the clock when that began.

    def begins(self, sequence: S, running: Iterable[S]) -> None:
        siblings = (self._due[each] for each in running if each.call == sequence.call)
        self._due[sequence] = max((self._clock, *siblings)) + sequence.remaining

    def leaves(self, sequence: S) -> None:
        self._due.pop(sequence, None)
        self._sat_out.pop(sequence, None)

    def planned(self, tokens: int) -> None:
        self._clock += tokens

    def charge(self, sequence: S, seconds: float) -> None:
        self._usage.charge(sequence.tenant, seconds)

    def prompts(self, prompts: list[S], seconds: float, rows: int) -> list[S]:
        """Order prompts for a step: those that end within half of it, then all in fair order."""
        prompts = sorted(prompts, key=lambda each: (self._usage.of(each.tenant), self._due[each]))
        # The first in fair order keeps room for its least chunk.
        short, seconds, rows = [], seconds / 2, min(rows // 2, rows - prompts[0].least)
        for each in prompts:
            cost = self._cost.chunk(each.remaining, each.computed, each.logits_in(each.remaining))
            if cost <= seconds and each.remaining <= rows:
                short.append(each)
                seconds, rows = seconds - cost, rows - each.remaining
        return list(dict.fromkeys(short + prompts))

    def streams(self, ready: list[S], seconds: float) -> list[S]:
        """Those that get a token in this step: all, unless some would slow others past `seconds`.

        A tenant or call that takes more than its share then has its streams take turns.
        """
        context = sum(each.computed for each in ready) // max(len(ready), 1)
        if len(ready) * self._cost.chunk(1, context, 1) <= seconds:
            return ready
        costs = {each: self._cost.chunk(1, each.computed, 1) for each in ready}
        in_turn = sorted(ready, key=lambda each: self._sat_out.get(each, self._clock + 1))
        tenants = _grouped(in_turn, lambda each: each.tenant)
        chosen: set[S] = set()
        for tenant, share in _shares(tenants, costs, seconds).items():
            calls = _grouped(tenants[tenant], lambda each: each.call)
            allowed = set[S]()
            for call, own in _shares(calls, costs, min(share, seconds)).items():
                allowed.update(_within(calls[call], costs, own))
            chosen.update(_within([s for s in tenants[tenant] if s in allowed], costs, share))
        self._sat_out = {
            each: self._sat_out.get(each, self._clock) for each in ready if each not in chosen
        }
        return [each for each in ready if each in chosen]


def _grouped(streams: list[S], key: Callable[[S], Hashable]) -> dict[Hashable, list[S]]:
    groups = defaultdict(list)
    for stream in streams:
        groups[key(stream)].append(stream)
    return groups


def _shares(
    groups: dict[Hashable, list[S]], costs: dict[S, float], seconds: float
) -> dict[Hashable, float]:
    demands = {key: sum(map(costs.__getitem__, streams)) for key, streams in groups.items()}
    return max_min_shares(demands, seconds)


def _within(streams: list[S], costs: dict[S, float], seconds: float) -> list[S]:
    """The first stream, and as many more as fit."""
    totals = accumulate(map(costs.__getitem__, streams))
    return streams[: max(sum(total <= seconds * (1 + 1e-9) for total in totals), 1)]
