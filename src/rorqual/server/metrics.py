"""These are the Prometheus metrics. A request is counted at its end, and not token by token."""

from collections.abc import Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from rorqual.core.service import DraftStats, ExpertStats, Service, ServiceStats, TierStats
from rorqual.frontend.generation import Generation
from rorqual.util import logs

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, service: Service) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_ServiceCollector(service))
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="rorqual", registry=registry)
        latency = partial(Histogram, namespace="rorqual", buckets=_SECONDS, registry=registry)
        self._requests = counter("requests", "HTTP requests.", ["route", "status"])
        tokens = counter("tokens", "Tokens served.", ["kind"])
        self._hit, self._miss, self._output = map(tokens.labels, ("hit", "miss", "output"))
        self._misses = counter(
            "cache_misses", "Requests that lost tokens which were computed before.", ["cause"]
        )
        self._lost = counter("cache_lost_tokens", "The tokens that they lost.", ["cause"])
        self._ttft = latency(
            "time_to_first_token_seconds", "From a request's arrival to a reply's first token."
        )
        self._tpot = latency(
            "time_per_output_token_seconds", "A reply's mean time from one token to the next."
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_generation(self, generation: Generation, arrived_at: float) -> None:
        usage = generation.usage()
        self._hit.inc(usage.cached_tokens)
        self._miss.inc(usage.prompt_tokens - usage.cached_tokens)
        self._output.inc(usage.output_tokens)
        if miss := generation.miss():
            self._misses.labels(miss.cause).inc()
            self._lost.labels(miss.cause).inc(miss.lost_tokens)
        for seconds in generation.ttft_seconds(arrived_at):
            self._ttft.observe(seconds)
        for seconds in generation.tpot_seconds():
            self._tpot.observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _ServiceCollector(Collector):
    """This collector reads the service's own figures when they are scraped."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        stats = self._service.stats()
        for name, meaning, value in (
            ("requests_running", "Requests being computed.", stats.running),
            ("requests_waiting", "Requests in the queue.", stats.waiting),
            ("kv_active_bytes", "KV held by running requests.", stats.kv_bytes_active),
            ("kv_cached_bytes", "KV kept for later hits.", stats.kv_bytes_cached),
            ("kv_capacity_bytes", "KV that memory may hold.", stats.kv_bytes_capacity),
        ):
            yield GaugeMetricFamily(f"rorqual_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Engine steps.", stats.steps),
            ("computed_tokens", "Tokens that went through the model.", stats.computed_tokens),
            ("preemptions", "Requests set aside for lack of memory.", stats.preemptions),
            ("log_dropped_lines", "Lines that standard error did not take.", logs.dropped_lines()),
        ):
            yield CounterMetricFamily(f"rorqual_{name}", meaning, value)
        images = CounterMetricFamily("rorqual_images", "Images in prompts.", labels=["outcome"])
        images.add_metric(["encoded"], stats.encoded_images)
        images.add_metric(["reused"], stats.reused_images)
        yield images
        yield from _by_tier(stats.tiers)
        yield from _by_source(stats.drafts)
        if stats.workers:
            yield from _of_fleet(stats)
        if stats.experts:
            yield from _of_experts(stats.experts)


def _of_experts(experts: ExpertStats) -> Iterator[Metric]:
    for kind, field, meaning in (
        (GaugeMetricFamily, "ranks", "Ranks that share the experts; 0 while the group is down."),
        (GaugeMetricFamily, "imbalance", "The busiest rank's recent load over the mean."),
        (GaugeMetricFamily, "held_bytes", "Bytes of experts on the rank that holds most."),
        (GaugeMetricFamily, "total_bytes", "Bytes of all experts, each counted once."),
        (CounterMetricFamily, "rebalances", "Times that experts were placed anew."),
        (CounterMetricFamily, "moved_experts", "Experts that a rank loaded for those."),
        (CounterMetricFamily, "idle_steps", "Steps in which a rank only served its experts."),
        (CounterMetricFamily, "restarts", "Times that the group lost a rank."),
    ):
        yield kind(f"rorqual_expert_{field}", meaning, getattr(experts, field))


def _of_fleet(stats: ServiceStats) -> Iterator[Metric]:
    workers = GaugeMetricFamily("rorqual_workers", "A fleet's workers.", labels=["role", "state"])
    for role in sorted({each.role for each in stats.workers}):
        for state in ("starting", "ready", "retiring", "lost"):
            count = sum((each.role, each.state) == (role, state) for each in stats.workers)
            workers.add_metric([role, state], count)
    wanted = GaugeMetricFamily("rorqual_wanted_workers", "As the scaler has it.", labels=["role"])
    for role, count in stats.wanted_workers.items():
        wanted.add_metric([role], count)
    moves = CounterMetricFamily("rorqual_moves", "Requests that changed worker.", labels=["cause"])
    for cause in ("handoff", "drain", "failover"):
        moves.add_metric([cause], stats.moves.get(cause, 0))
    yield from (workers, wanted, moves)


def _by_source(sources: Sequence[DraftStats]) -> Iterator[Metric]:
    for field, meaning in (
        ("drafted", "Tokens that were proposed."),
        ("verified", "Those of them that a step computed."),
        ("accepted", "Those of them that the model sampled too."),
    ):
        family = CounterMetricFamily(f"rorqual_{field}_tokens", meaning, labels=["source"])
        for each in sources:
            family.add_metric([each.source], getattr(each, field))
        yield family


def _by_tier(tiers: Sequence[TierStats]) -> Iterator[Metric]:
    for kind, field, meaning in (
        (CounterMetricFamily, "hit_tokens", "Prompt tokens found in a tier."),
        (CounterMetricFamily, "read_bytes", "Bytes loaded from a tier."),
        (CounterMetricFamily, "read_seconds", "Time spent loading them, over all readers."),
        (CounterMetricFamily, "written_bytes", "Bytes written to a tier."),
        (GaugeMetricFamily, "stored_bytes", "Bytes that a tier holds."),
    ):
        family = kind(f"rorqual_store_{field}", meaning, labels=["tier"])
        for tier in tiers:
            family.add_metric([tier.name], getattr(tier, field))
        yield family
    faults = CounterMetricFamily(
        "rorqual_store_faults", "A tier's faults.", labels=["tier", "kind"]
    )
    for tier in tiers:
        for fault, count in tier.faults.items():
            faults.add_metric([tier.name, fault], count)
    yield faults
