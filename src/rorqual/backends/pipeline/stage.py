"""One rank's place in a pipeline: how it agrees with the others on layers and on pages."""

import logging
import socket
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import msgspec
import numpy as np

from rorqual.backends.expert_parallel.member import connect
from rorqual.backends.expert_parallel.peers import Peers
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.layout import Layout
from rorqual.backends.ops import Matrix
from rorqual.backends.pipeline.balance import balance
from rorqual.backends.pipeline.cuts import Span, check_stages, joined
from rorqual.backends.step import Chunk, LogitsRequest, Part, Step
from rorqual.backends.tracer import Value, find
from rorqual.core.errors import StartupError
from rorqual.core.request import Sampling
from rorqual.core.service import ExpertStats

log = logging.getLogger(__name__)

T = TypeVar("T")
Trial = Callable[[Step], float]  # Runs a step, and gives its seconds.

TRIAL_STREAMS, TRIAL_PAGES = 8, 8  # Of the step by which layers are timed.
_TRIALS, _TRIAL_SECONDS = 8, 0.2


class Stage:
    """A rank's connections to the other stages.

    A back end calls `choose_span` and then `choose_cache`, as do all the others at that time.
    """

    held_bytes: list[int]  # Of weights, by stage.
    sections: list[dict[Part, int]]  # How many of each part's layers each stage holds.

    def __init__(self, rank: Rank) -> None:
        """Connect to the other stages, and wait until all have met."""
        self.rank, self.is_last = rank, rank.index == rank.world_size - 1
        self._communicator = connect(rank, shares_memory=True)
        self.peers = Peers(rank, self._communicator)
        self.broken = self.peers.broken

    def gather(self, own: T, kind: type[T]) -> list[T]:
        pieces = self.peers.gather(msgspec.msgpack.encode(own))
        return [msgspec.msgpack.decode(each, type=kind) for each in pieces]

    def sharing(self, device: str) -> list[int]:
        """List the stages that share this one's memory."""
        places = self.gather(f"{socket.gethostname()} {device}", str)
        return [index for index, each in enumerate(places) if each == places[self.rank.index]]

    def choose_span(
        self,
        segments: list[Span],
        widths: Mapping[Value, int],
        open_span: Callable[[Span], Trial],
        size: Callable[[Matrix], int],
        drafter: Sequence[Matrix],
    ) -> Span:
        """Time one segment of each kind here, and take this stage's share of them all."""
        check_stages(segments, self.rank.world_size)
        kinds = [each.kind for each in segments]
        samples = dict(zip(kinds, segments, strict=True))
        seconds = {kind: _time(open_span(each), each, widths) for kind, each in samples.items()}
        matrices = [find(Matrix, each.nodes) for each in segments]
        matrices[-1] += drafter
        weights: list[dict[Hashable, int]] = [{m: size(m) for m in own} for own in matrices]
        if len(set(self.gather(len(segments), int))) > 1:
            raise StartupError("the stages have different models")
        bounds = balance(self.gather([seconds[kind] for kind in kinds], list[float]), weights)
        shares = list(map(slice, bounds, bounds[1:]))
        self.held_bytes = [
            sum({m: n for each in weights[share] for m, n in each.items()}.values())
            for share in shares
        ]
        log.debug("stages begin at segments %s of %d", bounds[:-1], len(segments))
        return joined(segments[shares[self.rank.index]])

    def choose_cache(self, whole: Layout, own: Layout, own_bytes: int, wanted: int | None) -> int:
        """Give the size of the whole model's cache, of which every stage has room for its layers.

        `wanted` is an even share of a size that was asked for.
        """
        ratio = min(size / own.block_bytes[pool] for pool, size in whole.block_bytes.items())
        size = wanted * self.rank.world_size if wanted else int(own_bytes * ratio)
        self.sections = self.gather({p: len(s) for p, s in own.parts.items()}, dict[Part, int])
        return min(self.gather(size, int))

    def agree(self, ids: str) -> None:
        """Refuse stages that differ in the ids of their parts. It returns once all have called."""
        for index, theirs in enumerate(self.gather(ids, str)):
            if theirs != ids:
                raise StartupError(
                    f"stages {self.rank.index} and {index} differ in their numerics id: "
                    "they need the same model files, and devices of one kind"
                )

    def stats(self) -> ExpertStats:
        return ExpertStats(ranks=self.rank.world_size)

    def close(self) -> None:
        """Leave the pipeline, which breaks it."""
        self.peers.close()
        self._communicator.close()


def _time(trial: Trial, span: Span, widths: Mapping[Value, int]) -> float:
    """Time a step of a few streams. It needs only the first block of each kind."""
    pages, streams, random = [0] * TRIAL_PAGES, range(TRIAL_STREAMS), np.random.default_rng(0)
    step = Step([Chunk([row], 200, pages, pages) for row in streams])
    step.logits_requests = [LogitsRequest(row, Sampling()) for row in streams]
    step.received = [random.random(TRIAL_STREAMS * widths[x], np.float32) for x in span.inputs]
    seconds = [trial(step), trial(step)]  # The first may have to fetch weights or to compile.
    while len(seconds) < _TRIALS and sum(seconds[1:]) < _TRIAL_SECONDS:
        seconds.append(trial(step))
    return min(seconds)
