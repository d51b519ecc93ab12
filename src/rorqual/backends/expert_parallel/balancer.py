"""Counts the load on experts, and moves them between ranks while the group serves."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.expert_parallel.lockstep import Lockstep
from rorqual.backends.expert_parallel.peers import Peers
from rorqual.backends.expert_parallel.placement import ExpertLayout, Placement, imbalance
from rorqual.core.errors import EngineError

log = logging.getLogger(__name__)

Counts = NDArray[np.int64]

_COUNTS_PER_WINDOW = 10
_STEPS_PER_COUNT = 100  # Where nothing is rebalanced, and only the metric needs them.


class Shard(Protocol):
    """A back end's share of the experts. Layers are counted over those that have experts."""

    @property
    def expert_bytes(self) -> Sequence[int]:
        """The size of one expert, for each layer."""

    def serve(self) -> Callable[[], object]:
        """Launch a step without tokens, and give what waits for it."""

    def counts(self) -> tuple[Sequence[Sequence[int]], Sequence[int]]:
        """Give two running counts for each layer.

        They are how often this rank's tokens chose each expert, and how many of any rank's choices
        were computed here.
        """

    def prepare(self, layer: int, placement: Placement) -> None:
        """Load what the placement gives this rank, while steps run on the old one."""

    def adopt(self, layer: int) -> None:
        """Have the steps launched from now on use what was prepared. It must be quick."""

    def finish(self) -> None:
        """Wait until every launched step has ended or failed."""


class ExpertBalancer:
    def __init__(
        self, peers: Peers, lockstep: Lockstep, shard: Shard, shapes: Sequence[ExpertLayout]
    ) -> None:
        """Load this rank's first experts, and wait until all ranks have theirs."""
        self.placements = [shape.first_placement() for shape in shapes]
        self.imbalance = 1.0  # Between the last two counts, as a mean over layers.
        self.rebalances = 0  # That moved anything.
        self.moved_experts = 0  # That this rank loaded for them.
        self._peers, self._lockstep, self._shard, self._shapes = peers, lockstep, shard, shapes
        for layer, placement in enumerate(self.placements):
            shard.prepare(layer, placement)
            shard.adopt(layer)
        self._first = self._count()  # Before any step, however late `run` is called.

    def run(self, window: int) -> None:
        """Until the group breaks, rebalance after each `window` of steps, unless that is 0."""
        period = -(-window // _COUNTS_PER_WINDOW) or _STEPS_PER_COUNT
        with contextlib.suppress(EngineError), self._peers.failing_together():
            began, chosen_before, served = self._first
            now, recent = began, deque([served], maxlen=2)
            while True:
                self._lockstep.await_round(now + period)
                now, chosen, served = self._count()
                recent.append(served)
                by_layer = (recent[1] - recent[0]).T.tolist()
                self.imbalance = float(np.mean([imbalance(ranks) for ranks in by_layer]))
                if window and now >= began + window:
                    self._rebalance((chosen - chosen_before).tolist())
                    began, chosen_before = now, chosen

    def _count(self) -> tuple[int, Counts, Counts]:
        """Give the group's round, its choices as [layer, expert], and its work as [rank, layer]."""
        self._peers.gather(b"")  # Or a late rank would count many more steps than the others.
        chosen, served = self._shard.counts()
        own = np.concatenate([[self._lockstep.rounds], served, *chosen], dtype=np.int64)
        table = np.stack(
            [np.frombuffer(each, np.int64) for each in self._peers.gather(own.tobytes())]
        )
        rounds, by_rank, by_expert = np.split(table, [1, 1 + len(served)], axis=1)
        return int(rounds.max()), by_expert.sum(axis=0).reshape(len(served), -1), by_rank

    def _rebalance(self, loads: list[list[int]]) -> None:
        """Move experts a layer at a time, so that a rank holds only one layer's twice."""
        index, changed = self._peers.rank.index, 0
        for layer, (shape, old) in enumerate(zip(self._shapes, self.placements, strict=True)):
            if (new := shape.improve(old, loads[layer])) is old:
                continue
            self._shard.prepare(layer, new)
            self._peers.gather(b"")  # So that no launch waits for the slowest rank's loading.
            with self._lockstep.between_rounds():
                self._shard.adopt(layer)
            self.placements[layer] = new
            self.moved_experts += len(new.held_by(index) - old.held_by(index))
            changed += 1
        self.rebalances += changed > 0
        log.debug("the experts of %d layers were placed anew", changed)
