"""A request as the scheduler sees it, with block ids in place of tokens.

All counts are exact, and no work here grows with the number of tokens.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.events import Token
from rorqual.core.request import DEFAULT_TENANT, Sampling, Scope
from rorqual.engine.cache.prefix_cache import common_prefix
from rorqual.engine.interfaces import Message
from rorqual.tools.traces.timeline import Arrival

_LOGITS = LogitsRequest(0, Sampling())


@dataclass(eq=False, slots=True)
class SimulatedRequest:
    """This follows one request through its whole life, over however many workers."""

    arrival: Arrival
    blocks: list[int]  # Those of the trace, and then ids of its own up to the end of its reply.
    found: int = 0  # Tokens that a worker can fetch from another.
    produced: int = 0
    cached: int = 0
    first_at: float = 0
    done_at: float = 0


class SimulatedSequence:
    """This is a `Schedulable` that samples so many more tokens of a request, on one worker."""

    least = 1

    def __init__(
        self, request: SimulatedRequest, samples: int, block_tokens: int, page_tokens: int
    ) -> None:
        self.request, self.block_tokens = request, block_tokens
        self.tenant = DEFAULT_TENANT
        self.call: Hashable = request
        self.scope = Scope(salt=str(request.arrival.space))
        self.length = self.known = request.arrival.input_tokens + request.produced
        # Plain values in place of properties, since the scheduler asks all the time.
        self.computed, self.remaining, self.hit_limit = 0, self.length, self.length - 1
        if request.produced:  # Only whole pages are handed over.
            self.hit_limit -= self.hit_limit % page_tokens
        self.running = self.finished = self.awaits_mask = False
        self.cached: int | None = None
        self._samples_left, self._end = samples, self.known + samples

    @property
    def awaits_token(self) -> bool:
        return self.known < self.length

    def blocks_in(self, tokens: int) -> int:
        """Count the blocks in `tokens`. One that others may share counts only once it is whole."""
        whole, rest = divmod(tokens, self.block_tokens)
        return whole + 1 if rest and whole >= len(self.request.arrival.blocks) else whole

    def shared_prefix(self, other: Self, start: int, least: int) -> int:
        ours, theirs, size = self.request.blocks, other.request.blocks, self.block_tokens
        stretch = slice(start // size, -(-least // size))
        if self.scope != other.scope or ours[stretch] != theirs[stretch]:
            return 0
        shared = min(common_prefix(ours, theirs) * size, self.length, other.length)
        return shared if shared >= least else 0

    def round_down(self, count: int) -> int:
        return count

    def logits_in(self, count: int) -> int:
        return 1 if count == self.remaining else 0

    def start(self, position: int) -> None:
        self.running = True
        self.cached = position if self.cached is None else self.cached
        self._move_to(position)

    def advance(self, count: int, step: Step, first_row: int, drafts: Sequence[int]) -> Chunk:
        step.chunks.append(chunk := Chunk(range(count), self.computed))
        if count == self.remaining:
            step.logits_requests.append(_LOGITS)
            self._sample(1)
        self._move_to(self.computed + count)
        return chunk

    def receive(self, request: LogitsRequest, token: Token) -> list[Message]:
        self.known += 1
        self.request.produced += 1
        self.hit_limit = self.known - 1
        self.finished = self.known == self._end
        return [token]

    def finish(self) -> None:
        self.finished = True

    def stop(self) -> None:
        self.running = False
        self._move_to(0)

    def most_repeats(self, room: int) -> int:
        """Count further steps in which it needs only its next token, with pages for `room`."""
        return min(self._samples_left, room - self.computed) if self.remaining == 1 else 0

    def repeat(self, steps: int) -> None:
        self._sample(steps)
        self._move_to(self.computed + steps)
        self.known += steps
        self.request.produced += steps

    def _sample(self, count: int) -> None:
        self.length += count
        self._samples_left -= count

    def _move_to(self, position: int) -> None:
        self.computed = position
        self.remaining = self.length - position if self._samples_left else 0
