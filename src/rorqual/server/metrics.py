"""These are the Prometheus metrics. A request is counted at its end, and not token by token."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from rorqual.core.service import DraftStats, ExpertStats, ServiceStats, TierStats
from rorqual.frontend.generation import Generation
from rorqual.server.registry.model import ModelStatus
from rorqual.server.registry.registry import ModelRegistry
from rorqual.util import logs

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TOKEN_KINDS = ("hit", "miss", "output")
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    """The server's metrics. With several models, most have the label `model`."""

    def __init__(self, models: ModelRegistry) -> None:
        self.names_models = models.has_several
        self._registry = registry = CollectorRegistry()
        registry.register(_ServiceCollector(models))
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="rorqual", registry=registry)
        latency = partial(Histogram, namespace="rorqual", buckets=_SECONDS, registry=registry)
        model = self._label("model")
        self._requests = counter("requests", "HTTP requests.", ["route", "status", *model])
        self._tokens = counter("tokens", "Tokens served.", ["kind", *model])
        for kind, each in product(_TOKEN_KINDS, models.models):
            self._tokens.labels(kind, *self._label(each.name))
        self._misses = counter(
            "cache_misses",
            "Requests that lost tokens which were computed before.",
            ["cause", *model],
        )
        self._lost = counter("cache_lost_tokens", "The tokens that they lost.", ["cause", *model])
        self._ttft = latency(
            "time_to_first_token_seconds",
            "From a request's arrival to a reply's first token.",
            model,
        )
        self._tpot = latency(
            "time_per_output_token_seconds",
            "A reply's mean time from one token to the next.",
            model,
        )

    def count_request(self, model: str, route: str, status: int) -> None:
        self._requests.labels(route, status, *self._label(model)).inc()

    def count_generation(self, model: str, generation: Generation, arrived_at: float) -> None:
        usage, label = generation.usage(), self._label(model)
        counts = usage.cached_tokens, usage.prompt_tokens - usage.cached_tokens, usage.output_tokens
        for kind, count in zip(_TOKEN_KINDS, counts, strict=True):
            self._tokens.labels(kind, *label).inc(count)
        if miss := generation.miss():
            self._misses.labels(miss.cause, *label).inc()
            self._lost.labels(miss.cause, *label).inc(miss.lost_tokens)
        for histogram, times in (
            (self._ttft, generation.ttft_seconds(arrived_at)),
            (self._tpot, generation.tpot_seconds()),
        ):
            for seconds in times:
                (histogram.labels(*label) if label else histogram).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _label(self, model: str) -> list[str]:
        return [model] if self.names_models else []


class _ServiceCollector(Collector):
    """This collector reads the services' own figures when they are scraped."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        total = self._models.stats()
        if self._models.has_several:
            yield from _by_model({each.name: each.status() for each in self._models.models})
        else:
            yield from _of_service(total)
        yield from _by_tier(total.tiers)
        meaning = "Lines that standard error did not take."
        yield CounterMetricFamily("rorqual_log_dropped_lines", meaning, logs.dropped_lines())


def _by_model(statuses: Mapping[str, ModelStatus]) -> Iterator[Metric]:
    merged: dict[str, Metric] = {}
    for model, status in statuses.items():
        for family in (*_of_residency(status), *_of_service(status.stats)):
            own = [s._replace(labels={**s.labels, "model": model}) for s in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += own
    yield from merged.values()


def _of_residency(status: ModelStatus) -> Iterator[Metric]:
    for kind, name, meaning, value in (
        (GaugeMetricFamily, "loaded", "1 while it is in memory.", status.state == "loaded"),
        (GaugeMetricFamily, "memory_bytes", "Its part of the budget.", status.memory_bytes),
        (CounterMetricFamily, "loads", "Times that it was loaded.", status.loads),
        (CounterMetricFamily, "load_seconds", "The time that those took.", status.load_seconds),
        (CounterMetricFamily, "failed_loads", "Times that it failed to.", status.failed_loads),
    ):
        yield kind(f"rorqual_model_{name}", meaning, value)


def _of_service(stats: ServiceStats) -> Iterator[Metric]:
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
    ):
        yield CounterMetricFamily(f"rorqual_{name}", meaning, value)
    images = CounterMetricFamily("rorqual_images", "Images in prompts.", labels=["outcome"])
    images.add_metric(["encoded"], stats.encoded_images)
    images.add_metric(["reused"], stats.reused_images)
    yield images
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
