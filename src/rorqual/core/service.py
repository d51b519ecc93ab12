"""The one interface between the front end and whatever computes tokens."""

from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol

from rorqual.core.events import Event
from rorqual.core.request import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceInfo:
    """What stays fixed while a service runs."""

    numerics_id: str  # A digest of everything that can change a logit's bits.
    vocab_size: int
    max_context: int
    replayed: int = 0  # The last tokens of a hit that are computed again, even if nothing was lost.
    summary: str  # How the model runs, in one line for the log.


@dataclass(frozen=True, slots=True, kw_only=True)
class TierStats:
    """One place that cached tokens come from. All but `stored_bytes` count from the start."""

    name: str  # "memory", "directory" or "s3", with a number where a kind repeats.
    hit_tokens: int = 0
    read_bytes: int = 0
    read_seconds: float = 0
    written_bytes: int = 0
    stored_bytes: int = 0
    faults: Mapping[str, int] = field(default_factory=dict)  # By kind, such as "damaged".


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftStats:
    """Tokens from one source of drafts, counted from the start."""

    source: str  # "lookup", "grammar", "phrases" or "drafter".
    drafted: int = 0
    verified: int = 0
    accepted: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerStats:
    """One worker of a fleet."""

    name: str
    role: str  # "encode", "prefill", "decode" or "all".
    state: str  # "starting", "ready", "retiring" or "lost".
    host: str | None = None
    pid: int | None = None
    rank_pids: tuple[int, ...] = ()  # If it is a group of ranks that share the experts.
    numerics_id: str | None = None
    running: int = 0
    waiting: int = 0
    kv_bytes_active: int = 0
    kv_bytes_capacity: int = 0
    computed_tokens: int = 0
    received_tokens: int = 0
    encoded_images: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertStats:
    """A group of ranks that share the experts. `rebalances` and the rest count from its start."""

    ranks: int
    imbalance: float = 1.0  # The busiest rank's recent load over the mean, averaged over layers.
    held_bytes: int = 0  # Of experts, by the rank that holds most.
    total_bytes: int = 0  # Of all experts, each once.
    rebalances: int = 0  # Of the ranks, only the first counts them.
    moved_experts: int = 0
    idle_steps: int = 0  # In which a rank had no tokens, and only served its experts.
    restarts: int = 0


_NO_EXPERTS: dict[str, Any] = {"ranks": 0, "imbalance": 1.0, "held_bytes": 0, "total_bytes": 0}


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceStats:
    """A recent view of the load. `steps` and the fields after it count from the start."""

    running: int = 0
    waiting: int = 0
    kv_bytes_active: int = 0  # Held by running requests.
    kv_bytes_cached: int = 0  # Kept for later hits, and given up on demand.
    kv_bytes_capacity: int = 0
    steps: int = 0
    computed_tokens: int = 0
    preemptions: int = 0
    encoded_images: int = 0
    reused_images: int = 0  # Their rows were found, in memory or in the store.
    tiers: tuple[TierStats, ...] = ()
    drafts: tuple[DraftStats, ...] = ()
    experts: ExpertStats | None = None
    outage: str | None = None  # Why it could take no request now.
    # The rest is empty unless it is a fleet.
    workers: tuple[WorkerStats, ...] = ()
    wanted_workers: Mapping[str, int] = field(default_factory=dict)  # By role.
    moves: Mapping[str, int] = field(default_factory=dict)  # Of requests between workers, by cause.


class Service(Protocol):
    @property
    def info(self) -> ServiceInfo: ...

    def stats(self) -> ServiceStats: ...

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Serve a request; closing the generator cancels it.

        `RequestError` and `OverloadedError` are raised in place of `Accepted`, so a caller that
        waits for that event can still choose its HTTP status. `EngineError` may come at any time.
        """


def add_up(parts: Sequence[ServiceStats]) -> ServiceStats:
    """Several engines as one. They may share a store, so its size is the largest that any saw."""
    tiers = []
    for name in dict.fromkeys(tier.name for part in parts for tier in part.tiers):
        same = [tier for part in parts for tier in part.tiers if tier.name == name]
        sums = _sums(TierStats, same)
        if name != "memory":
            sums["stored_bytes"] = max(tier.stored_bytes for tier in same)
        faults = sum((Counter(tier.faults) for tier in same), Counter[str]())
        tiers.append(TierStats(name=name, faults=dict(faults), **sums))
    drafts = []
    for source in dict.fromkeys(each.source for part in parts for each in part.drafts):
        alike = [each for part in parts for each in part.drafts if each.source == source]
        drafts.append(DraftStats(source=source, **_sums(DraftStats, alike)))
    experts = None
    if ranks := [part.experts for part in parts if part.experts]:
        largest = {name: max(getattr(each, name) for each in ranks) for name in _NO_EXPERTS}
        experts = ExpertStats(**_sums(ExpertStats, ranks) | largest)
    sums = _sums(ServiceStats, parts)
    return ServiceStats(tiers=tuple(tiers), drafts=tuple(drafts), experts=experts, **sums)


def counts_of(stats: ServiceStats) -> ServiceStats:
    """What is left of an engine that has gone, so that totals never fall."""
    tiers = tuple(replace(tier, stored_bytes=0) for tier in stats.tiers)
    stats = replace(stats, kv_bytes_active=0, kv_bytes_cached=0, kv_bytes_capacity=0)
    experts = stats.experts and replace(stats.experts, **_NO_EXPERTS)
    return replace(stats, running=0, waiting=0, tiers=tiers, experts=experts)


def _sums(kind: type, parts: Sequence[object]) -> dict[str, Any]:
    numbers = [each.name for each in fields(kind) if each.type in (int, float)]
    return {name: sum(getattr(part, name) for part in parts) for name in numbers}
