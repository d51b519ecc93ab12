"""What the balancers weigh: a job, the workers' loads, and what tokens cost."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rorqual.core.events import Prefilled, Prefilling, Token

Column = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Costs:
    """What tokens cost on one worker, in seconds."""

    token: float  # To compute a prompt's token, beside its attention.
    pair: float  # For each query and key.
    loaded_token: float  # To bring a token's KV from another worker or the store.
    latency: float = 0  # Before the first of those.

    def computing(self, start: int, end: int) -> float:
        return (end - start) * (self.token + self.pair * (start + end) / 2)

    def loading(self, start: int, end: int) -> float:
        return self.latency + (end - start) * self.loaded_token

    def reaching(self, start: int, end: int) -> float:
        """Give the time to load or to compute these tokens, whichever is quicker."""
        return min(self.computing(start, end), self.loading(start, end)) if start < end else 0


@dataclass(eq=False, slots=True)
class Job:
    """A request as the balancers see it."""

    tenant: str
    tokens: int  # Its whole context.
    found: int = 0  # The longest prefix that the store or any worker has.
    held: Mapping[str, int] = field(default_factory=dict)  # In each worker's memory.
    barred: Collection[str] = ()  # Workers that must not take it.
    call: Hashable = field(default_factory=object)  # Shared by the jobs of one call.

    def least_seconds(self, costs: Costs) -> float:
        """Give the time for the tokens that nobody has cached."""
        return costs.computing(self.found, self.tokens)

    def seconds(self, costs: Costs, worker: str | None = None) -> float:
        """Give its TTFT alone on this worker, or else on one that holds none of it."""
        held = self.held.get(worker, 0) if worker else 0
        return costs.reaching(held, self.found) + self.least_seconds(costs)


class Load(NamedTuple):
    """What a worker has taken on."""

    seconds: float = 0  # Of prompts that are still to be computed.
    longest: float = 0  # Of those, the most in one prompt.
    streams: int = 0
    tokens: int = 0  # The contexts of those streams.
    patches: int = 0  # Of images that wait to be encoded.

    def plus(self, other: Self) -> "Load":
        return Load(
            self.seconds + other.seconds,
            max(self.longest, other.longest),
            self.streams + other.streams,
            self.tokens + other.tokens,
            self.patches + other.patches,
        )

    def per_rank(self, ranks: int) -> "Load":
        """Give a group's load as that of one rank, since it has room while any rank has."""
        seconds, counts = self.seconds / ranks, (self.streams // ranks, self.tokens // ranks)
        return Load(seconds, min(self.longest, seconds), *counts, self.patches)


class RequestLoad:
    """One request's part of a worker's load, as both the worker and its gateway count it."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._grown = 0

    @property
    def load(self) -> Load:
        return self._load._replace(tokens=self._load.tokens + self._grown * self._load.streams)

    def follow(self, reply: object, prompt: int, costs: Costs) -> bool:
        """Count a reply, and tell whether the worker may now have room for another prompt."""
        if isinstance(reply, Token):
            self._grown += 1
        elif isinstance(reply, Prefilling | Prefilled):
            done = reply.done_tokens if isinstance(reply, Prefilling) else prompt
            seconds = costs.computing(done, prompt)
            self._load = self._load._replace(seconds=seconds, longest=seconds)
            return True
        return False


class LoadTable:
    """The workers that may take one kind of work. Loads are columns, to weigh many at once."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._places: dict[str, int] = {}
        self._use(np.zeros((len(Load._fields) + 1, 0)))

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def add(self, name: str, capacity: float = np.inf) -> None:
        """`capacity` is the tokens of KV that its memory holds."""
        self._places[name] = len(self.names)
        self.names.append(name)
        self._use(np.column_stack([self._table, (*Load(), capacity)]))

    def remove(self, name: str) -> None:
        self._use(np.delete(self._table, self._places[name], axis=1))
        self.names.remove(name)
        self._places = {each: place for place, each in enumerate(self.names)}

    def load(self, name: str) -> Load:
        seconds, longest, *counts = self._table[:-1, self._places[name]].tolist()
        return Load(seconds, longest, *map(int, counts))

    def set(self, name: str, load: Load) -> None:
        self._table[:-1, self._places[name]] = load

    def places(self, names: Collection[str]) -> list[int]:
        """Give the columns of those workers that are in this table."""
        return [self._places[name] for name in names if name in self._places]

    def seconds_for(self, job: Job, costs: Costs) -> Column:
        """Give the job's own time on each worker, which is infinite where it is barred."""
        seconds = np.full(len(self), job.seconds(costs))
        by_length: dict[int, float] = {}  # Every worker may hold the same opening.
        for name, held in job.held.items():
            if name in self._places:
                if held not in by_length:
                    by_length[held] = job.seconds(costs, name)
                seconds[self._places[name]] = by_length[held]
        seconds[self.places(job.barred)] = np.inf
        return seconds

    def least(self, scores: Column) -> str | None:
        """Give the worker with the lowest score, unless all are infinite."""
        if not len(self) or scores[best := scores.argmin()] == np.inf:
            return None
        return self.names[best]

    def _use(self, table: Column) -> None:
        self._table = table
        self.seconds, self.longest, self.streams, self.tokens, self.patches, self.capacity = table


def choose_encoder(pool: LoadTable, barred: Collection[str] = ()) -> str | None:
    patches = pool.patches.copy()
    patches[pool.places(barred)] = np.inf
    return pool.least(patches)
