"""A request as the scheduler sees it, with block ids in place of tokens.

All counts are exact, and no work here grows with the number of tokens.
"""

from collections import abc
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, cast

from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.events import Token
from rorqual.core.request import DEFAULT_TENANT, Sampling, Scope
from rorqual.engine.sequence import Message, Sequence
from rorqual.tools.traces.timeline import Arrival

_READ = LogitsRequest(0, Sampling())


@dataclass(eq=False, slots=True)
class SimulatedRequest:
    """A request's whole life, over however many workers."""

    arrival: Arrival
    blocks: list[int]  # Those of the trace, and then ids of its own up to the end of its reply.
    found: int = 0  # Tokens that a worker can fetch from another.
    produced: int = 0
    cached: int = 0
    first_at: float = 0
    done_at: float = 0


class Tokens:
    """Two stretches are equal if their blocks are."""

    __slots__ = ("_named", "block_tokens", "blocks", "length", "space")

    def __init__(self, call: SimulatedRequest, block_tokens: int) -> None:
        self.space, self.blocks, self.block_tokens = call.arrival.space, call.blocks, block_tokens
        self.length = call.arrival.input_tokens + call.produced
        self._named = len(call.arrival.blocks)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, stretch: slice) -> list[int]:
        end = min(stretch.stop, self.length)
        return self.blocks[stretch.start // self.block_tokens : -(-end // self.block_tokens)]

    def __iter__(self) -> Iterator[int]:
        each = map(repeat, self.blocks, repeat(self.block_tokens))
        return islice(chain.from_iterable(each), self.length)

    def blocks_in(self, tokens: int) -> int:
        """A block that others may share counts once it is whole, and one of its own at once."""
        whole, rest = divmod(tokens, self.block_tokens)
        return whole + (rest > 0 and whole >= self._named)


class _Request(NamedTuple):
    scope: Scope


class SimulatedSequence(Sequence):
    """It draws `draws` more tokens for a call, on one worker."""

    tenant, awaits_mask = DEFAULT_TENANT, False
    call: SimulatedRequest
    remaining = hit_limit = 0  # Plain values, since the scheduler asks all the time.

    def __init__(
        self, call: SimulatedRequest, draws: int, block_tokens: int, page_tokens: int
    ) -> None:
        self.call, self.text = call, Tokens(call, block_tokens)
        self.tokens = cast(Any, self.text)
        self.request = cast(Any, _Request(Scope(salt=str(call.arrival.space))))
        self.known = self.remaining = self.text.length
        self.hit_limit = self.known - 1
        if call.produced:  # Only whole pages are handed over.
            self.hit_limit -= self.hit_limit % page_tokens
        self.pages, self.window_pages = [], []
        self.published = self._computed = 0
        self.cached, self.finished = None, False
        self._draws_left, self._end = draws, self.known + draws

    @property
    def computed(self) -> int:
        return self._computed

    @computed.setter
    def computed(self, tokens: int) -> None:
        self._computed = tokens
        self.remaining = self.text.length - tokens if self._draws_left else 0

    def reads_in(self, count: int) -> int:
        return count == self.remaining

    def advance(
        self, count: int, step: Step, first_row: int, drafts: abc.Sequence[int] = ()
    ) -> None:
        step.chunks.append(Chunk(cast(Any, range(count)), self._computed, self.pages))
        if count == self.remaining:
            step.reads.append(_READ)
            self._draw(1)
        self.computed += count

    def receive(self, read: LogitsRequest, token: Token) -> list[Message]:
        self.known += 1
        self.call.produced += 1
        self.hit_limit = self.known - 1
        self.finished = self.known == self._end
        return [token]

    def most_repeats(self, page_tokens: int) -> int:
        """Further steps in which it needs nothing but its next token."""
        room = len(self.pages) * page_tokens - self._computed
        return min(self._draws_left, room) if self.remaining == 1 else 0

    def repeat(self, steps: int) -> None:
        self._draw(steps)
        self.computed += steps
        self.known += steps
        self.call.produced += steps

    def _draw(self, count: int) -> None:
        self.text.length += count
        self._draws_left -= count
