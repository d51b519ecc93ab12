"""Describes the fleet to simulate, and holds what all the workers of one run share."""

import heapq
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.step import Limits
from rorqual.distributed.policies.work import Costs
from rorqual.tools.plan.profile import V41, Profile
from rorqual.tools.plan.store import BlockStore
from rorqual.tools.traces.timeline import Timeline


class Spans:
    """Stretches of time, such as those in which workers were busy."""

    def __init__(self) -> None:
        self._starts, self._ends = array("d"), array("d")

    def add(self, start: float, end: float) -> None:
        self._starts.append(start)
        self._ends.append(end)

    @property
    def seconds(self) -> float:
        return float(np.subtract(self._ends, self._starts).sum())

    def most_at_once(self) -> int:
        ended = np.searchsorted(np.sort(self._ends), np.sort(self._starts), side="right")
        return int((np.arange(1, len(ended) + 1) - ended).max(initial=0))

    def mean_between(self, edges: NDArray[np.float64]) -> NDArray[np.float64]:
        """Count how many are open, on average, from each edge to the next."""

        def since(timestamps: "array[float]") -> NDArray[np.float64]:
            ordered = np.sort(timestamps)
            passed = np.searchsorted(ordered, edges)
            return np.asarray(passed * edges - np.append(0.0, ordered.cumsum())[passed])

        return np.diff(since(self._starts) - since(self._ends)) / np.diff(edges)


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, moment: float, action: Callable[[], object]) -> None:
        """Schedule an action. Those of one moment run in the order that they were added."""
        heapq.heappush(self._events, (max(moment, self.now), next(self._order), action))

    def run(self) -> None:
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()


Role = Literal["prefill", "decode"]
PageKey = tuple[int, int]  # A space, and the last block of a full page.
ROLES: tuple[Role, ...] = ("prefill", "decode")
MOST_WORKERS = 4096  # In a pool.

# Pages are made larger than the engine's, since a run's time goes by their number. Hits stay
# exact, and a request holds on average a thirtieth more memory than it would.
_PAGES_IN_A_PROMPT = 16
_FEWEST_PAGES = 128


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    prefill: int  # With none, the decode workers compute the prompts too.
    decode: int
    most_prefill: int = 0  # Above those numbers, the scaler may add workers up to these.
    most_decode: int = 0
    profile: Profile = V41
    balancer: str = "ours"
    store_bytes: float = math.inf
    retention: float = math.inf

    def workers(self, role: Role) -> tuple[int, int]:
        """Give the least and the most workers of a role."""
        if role == "prefill":
            return self.prefill, max(self.prefill, self.most_prefill)
        return self.decode, max(self.decode, self.most_decode)

    def store(self, block_tokens: int) -> BlockStore:
        return BlockStore(block_tokens, self.store_bytes / self.profile.token_bytes, self.retention)


class PageIndex:
    """The index says which workers hold each full page, with a bit for each one's number."""

    def __init__(self, page_blocks: int, block_tokens: int) -> None:
        self.page_blocks, self.page_tokens = page_blocks, page_blocks * block_tokens
        self._holders: dict[PageKey, int] = {}

    def add(self, key: PageKey, worker: int) -> None:
        self._holders[key] = self._holders.get(key, 0) | 1 << worker

    def remove(self, key: PageKey, worker: int) -> None:
        if rest := self._holders.pop(key, 0) & ~(1 << worker):
            self._holders[key] = rest

    def held(self, space: int, blocks: Sequence[int]) -> dict[str, int]:
        """Give the tokens of this prefix that each worker holds, by its name."""
        held: dict[str, int] = {}
        seen = 0
        lasts = blocks[self.page_blocks - 1 :: self.page_blocks]
        for pages in range(len(lasts), 0, -1):
            if workers := self._holders.get((space, lasts[pages - 1]), 0) & ~seen:
                seen |= workers
                held |= dict.fromkeys(_names(workers), pages * self.page_tokens)
        return held


@lru_cache(maxsize=256)
def _names(workers: int) -> tuple[str, ...]:
    """Name a set of workers. Large sets recur, since every worker holds a common opening."""
    names = []
    while workers:
        workers ^= 1 << (number := workers.bit_length() - 1)
        names.append(str(number))
    return tuple(names)


class World:
    def __init__(self, timeline: Timeline, setup: Setup) -> None:
        self.profile = profile = setup.profile
        self.block_tokens = block = timeline.block_tokens
        self.clock, self.store = Clock(), setup.store(block)
        self.cost = profile.cost()
        self.costs = Costs(profile.row, profile.pair, profile.token_bytes / profile.link)
        self.loaded_tokens = 0

        room = int(profile.memory / profile.token_bytes)
        mean = timeline.input_tokens / len(timeline.arrivals)
        page = min(mean / _PAGES_IN_A_PROMPT, room / _FEWEST_PAGES)
        self.index = PageIndex(max(round(page / block), 1), block)
        self.limits = Limits(
            pages=room // self.index.page_tokens,
            page_tokens=self.index.page_tokens,
            step_tokens=profile.step_tokens,
            step_logits=profile.streams,
        )
