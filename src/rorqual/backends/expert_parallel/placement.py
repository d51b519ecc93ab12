"""Which ranks hold which of a layer's experts (EPLB). It is pure, so all ranks find the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from rorqual.core.errors import StartupError

Loads = Sequence[float]  # For each expert, the tokens that chose it.

_WORTH_MOVING = 1.01  # A smaller gain is mostly noise.


@dataclass(frozen=True)
class Placement:
    slots: tuple[int, ...]  # The expert in each. Ranks have equal, consecutive shares of them.
    ranks: int

    @cached_property
    def slots_of(self) -> list[list[int]]:
        """For each expert, the slots of its copies."""
        found: list[list[int]] = [[] for _ in range(max(self.slots) + 1)]
        for slot, expert in enumerate(self.slots):
            found[expert].append(slot)
        return found

    @cached_property
    def holders(self) -> list[list[int]]:
        """For each expert, the rank of each copy. Two may be on one rank."""
        each = len(self.slots) // self.ranks
        return [[slot // each for slot in slots] for slots in self.slots_of]

    def of_rank(self, rank: int) -> tuple[int, ...]:
        each = len(self.slots) // self.ranks
        return self.slots[rank * each : (rank + 1) * each]

    def held_by(self, rank: int) -> set[int]:
        return set(self.of_rank(rank))

    def rank_loads(self, loads: Loads) -> list[float]:
        """Give each rank's load, if an expert's copies take equal shares of its tokens."""
        shares = [load / len(slots) for load, slots in zip(loads, self.slots_of, strict=True)]
        return [sum(shares[expert] for expert in self.of_rank(r)) for r in range(self.ranks)]


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """A layer's experts, and the group that shares them."""

    experts: int
    ranks: int
    redundant: int = 0  # The least number of further copies.
    groups: int = 1  # The router's, of consecutive experts.
    nodes: int = 1  # Machines, with equal and consecutive shares of the ranks.

    def __post_init__(self) -> None:
        if self.ranks > self.experts:
            raise StartupError(
                f"expert-parallel is {self.ranks}, but a layer has only {self.experts} experts"
            )

    @property
    def slots(self) -> int:
        """The slots of all ranks. Each has as many, and no more than there are experts."""
        return self.ranks * min(-(-(self.experts + self.redundant) // self.ranks), self.experts)

    def first_placement(self) -> Placement:
        return self.place([1] * self.experts)

    def place(self, loads: Loads) -> Placement:
        """Place the experts. A router's groups each stay on one node, if they divide evenly."""
        size = self.experts // self.groups
        groups = [range(first, first + size) for first in range(0, self.experts, size)]
        by_node = [list(range(self.experts))]
        if self._nodes > 1:
            packed = pack([sum(loads[e] for e in group) for group in groups], self._nodes)
            by_node = [[expert for g in node for expert in groups[g]] for node in packed]
        slots: list[int] = []
        for experts in by_node:
            own = [loads[expert] for expert in experts]
            copies = replicate(own, self.slots // self._nodes)
            shares = [own[each] / copies.count(each) for each in copies]
            for rank in pack(shares, self.ranks // self._nodes):
                slots += [experts[copies[each]] for each in rank]
        return Placement(tuple(slots), self.ranks)

    def improve(self, old: Placement, loads: Loads) -> Placement:
        """Give `old`, unless another is clearly better. In that, ranks keep what they can."""
        new = self.place(loads)
        if max(old.rank_loads(loads)) <= _WORTH_MOVING * max(new.rank_loads(loads)):
            return old
        each = self.ranks // self._nodes
        held = [(old.held_by(rank), new.held_by(rank)) for rank in range(self.ranks)]
        pairs = [(a, b) for a, b in product(range(self.ranks), repeat=2) if a // each == b // each]
        takes: dict[int, int] = {}
        for a, b in sorted(pairs, key=lambda pair: -len(held[pair[0]][0] & held[pair[1]][1])):
            if a not in takes and b not in takes.values():
                takes[a] = b
        slots = (expert for rank in range(self.ranks) for expert in new.of_rank(takes[rank]))
        return Placement(tuple(slots), self.ranks)

    @property
    def _nodes(self) -> int:
        return 1 if self.groups % self.nodes or self.ranks % self.nodes else self.nodes


def shapes_of(
    layers: Sequence[tuple[int, int]], ranks: int, redundant: int = 0, nodes: int = 1
) -> list[ExpertLayout]:
    """Lay out the layers, given each one's number of experts and of its router's groups."""
    if not layers:
        raise StartupError(
            f"expert-parallel is {ranks}, but this model is dense: it has no experts"
        )
    return [
        ExpertLayout(experts=experts, ranks=ranks, redundant=redundant, groups=groups, nodes=nodes)
        for experts, groups in layers
    ]


def pack(weights: Sequence[float], count: int) -> list[list[int]]:
    """Fill `count` equal bins with indices: the heaviest first, into the lightest with room."""
    size = len(weights) // count
    if size == 1:
        return [[index] for index in range(count)]
    bins: list[list[int]] = [[] for _ in range(count)]
    totals = dict.fromkeys(range(count), 0.0)  # Of those with room.
    for index in sorted(range(len(weights)), key=lambda index: -weights[index]):
        lightest = min(totals, key=totals.__getitem__)
        bins[lightest].append(index)
        totals[lightest] += weights[index]
        if len(bins[lightest]) == size:
            del totals[lightest]
    return bins


def replicate(loads: Loads, slots: int) -> list[int]:
    """List every expert once, and then again whichever has the most load for each copy."""
    listed, copies = list(range(len(loads))), [1] * len(loads)
    while len(listed) < slots:
        listed.append(hottest := max(range(len(loads)), key=lambda e: loads[e] / copies[e]))
        copies[hottest] += 1
    return listed


def imbalance(rank_loads: Loads) -> float:
    """Give the busiest rank's load over the mean. A layer takes as long as that rank does."""
    return max(rank_loads) * len(rank_loads) / total if (total := sum(rank_loads)) else 1.0
