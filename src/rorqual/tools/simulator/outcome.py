"""Runs a simulation, and sums up its outcome."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from rorqual.core.errors import StartupError
from rorqual.server.metering.prices import Prices
from rorqual.tools.plan.measures import Measures, Served
from rorqual.tools.simulator.fleet import FleetSimulation
from rorqual.tools.simulator.world import ROLES, Role, Setup, Spans
from rorqual.tools.traces.timeline import Timeline


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    setup: Setup
    served: list[Served]
    measures: Measures
    refused: int
    busy: dict[Role, Spans]
    paid: dict[Role, Spans]
    loaded_bytes: float
    stored_bytes: float  # At most.
    preemptions: int

    def utilisation(self, role: Role) -> float:
        """Give the share of a role's time that its workers spent in steps."""
        return self.busy[role].seconds / (self.paid[role].seconds or 1)

    def summary(self, gpu_hour: float, prices: Prices) -> dict[str, Any]:
        measures = self.measures
        cost = sum(spans.seconds for spans in self.paid.values()) / 3600 * gpu_hour
        missed = measures.input_tokens - measures.cached_tokens
        fetched = prices.of(measures.cached_tokens, missed, measures.output_tokens)
        return {
            "profile": self.setup.profile.name,
            "balancer": self.setup.balancer,
            "prefill": self.setup.prefill,
            "decode": self.setup.decode,
            **asdict(measures),
            "refused": self.refused,
            "utilisation": {role: self.utilisation(role) for role in ROLES},
            "mean_workers": {role: self.paid[role].seconds / measures.seconds for role in ROLES},
            "preemptions": self.preemptions,
            "loaded_bytes": round(self.loaded_bytes),
            "stored_bytes": round(self.stored_bytes),
            "cost": cost,
            "cost_per_million": cost / (measures.input_tokens + measures.output_tokens) * 1e6,
            "revenue": sum(fetched.values()),
        }


def simulate(timeline: Timeline, setup: Setup) -> Outcome:
    fleet = FleetSimulation(timeline, setup)
    with _uncollected():
        fleet.run()
    if not fleet.requests:
        raise StartupError("no request of the trace fits in a worker's --memory")
    served = [
        Served(*request.arrival[:3], request.cached, request.first_at, request.done_at)
        for request in fleet.requests
    ]
    world, token_bytes = fleet.world, setup.profile.token_bytes
    return Outcome(
        setup=setup,
        served=served,
        measures=Measures.of(served),
        refused=fleet.refused,
        busy={role: pool.busy for role, pool in fleet.pools.items()},
        paid={role: pool.paid for role, pool in fleet.pools.items()},
        loaded_bytes=world.loaded_tokens * token_bytes,
        stored_bytes=world.store.most_held * world.block_tokens * token_bytes,
        preemptions=sum(worker.scheduler.preemptions for worker in fleet.workers),
    )


@contextmanager
def _uncollected() -> Iterator[None]:
    """Pause garbage collection: a run frees no cycles, and each pass walks every cached page."""
    was_on = gc.isenabled()
    gc.collect()  # An earlier run's fleet is one.
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
