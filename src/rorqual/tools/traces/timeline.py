"""A timeline is a trace as arrivals on one clock, ready to be replayed or simulated."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self

from rorqual.tools.traces import read_trace
from rorqual.tools.traces.request import TraceError

CONVERSATION_SECONDS = 30  # Between the starts of conversations, which their trace leaves out.

_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, and in step with no period.


class Arrival(NamedTuple):
    seconds: float
    input_tokens: int
    output_tokens: int
    space: int  # Block ids hold only within one. They count up from 0.
    blocks: Sequence[int]  # The input's whole blocks, and then any that the reply completes.


@dataclass(frozen=True, slots=True)
class Timeline:
    arrivals: Sequence[Arrival]  # In order, from 0 seconds. There is at least one.
    block_tokens: int
    conversational: bool = False  # Each space is one caller, who awaits each reply.

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a trace. Each request gets at least one token of input and one of output."""
        arrivals, sizes = [], set()
        ids: dict[int, int] = defaultdict(count().__next__)  # Also saves memory where they recur.
        for each in read_trace(path):
            space, named = each.conversation or 0, [*each.blocks, *each.reply_blocks]
            seconds = each.seconds + CONVERSATION_SECONDS * space
            lengths = max(each.input_tokens, 1), max(each.output_tokens, 1)
            blocks = list(map(ids.__getitem__, named))
            arrivals.append(Arrival(seconds, *lengths, space, blocks))
            sizes.add(each.block_tokens)
        if not arrivals:
            raise TraceError(f"{path} holds no requests")
        if len(sizes) > 1:
            raise TraceError(f"{path} mixes blocks of {min(sizes)} and {max(sizes)} tokens")
        return cls(_in_order(arrivals), sizes.pop(), any(each.space for each in arrivals))

    @property
    def seconds(self) -> float:
        return self.arrivals[-1].seconds

    @property
    def input_tokens(self) -> int:
        return sum(each.input_tokens for each in self.arrivals)

    @property
    def output_tokens(self) -> int:
        return sum(each.output_tokens for each in self.arrivals)

    def first(self, requests: int) -> Self:
        return replace(self, arrivals=self.arrivals[:requests])

    def faster(self, speed: float) -> Self:
        arrivals = [each._replace(seconds=each.seconds / speed) for each in self.arrivals]
        return replace(self, arrivals=arrivals)

    def shrunk(self, factor: int) -> Self:
        """Divide all lengths by a factor of the block size. Prompts share the same blocks still."""
        block = self.block_tokens // factor

        def shrink(each: Arrival) -> Arrival:
            prompt, output = (max(tokens // factor, 1) for tokens in each[1:3])
            blocks = each.blocks[: (prompt + output) // block]
            return Arrival(each.seconds, prompt, output, each.space, blocks)

        if factor == 1:
            return self
        return replace(self, arrivals=list(map(shrink, self.arrivals)), block_tokens=block)

    def multiplied(self, copies: int) -> Self:
        """Run several copies at once, which share no block and start at different moments."""
        spaces = max(each.space for each in self.arrivals) + 1
        spread = self.arrivals[len(self.arrivals) // 2].seconds / 5
        arrivals = [
            each._replace(
                seconds=each.seconds + copy * _GOLDEN % 1 * spread, space=each.space + copy * spaces
            )
            for copy in range(copies)
            for each in self.arrivals
        ]
        return replace(self, arrivals=_in_order(arrivals))


def _in_order(arrivals: list[Arrival]) -> list[Arrival]:
    arrivals.sort(key=attrgetter("seconds"))
    return [each._replace(seconds=each.seconds - arrivals[0].seconds) for each in arrivals]
