"""Gathers the status page's figures: each tenant's own requests, and the service's load."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from decimal import Decimal

from rorqual.server.common.encoding import Json
from rorqual.server.context import RequestContext
from rorqual.server.limits import tally_of
from rorqual.server.metering.ledger import PERIOD_SECONDS, Tally
from rorqual.server.metering.prices import V41_PRICES, PriceSheet
from rorqual.server.registry.model import ServedModel
from rorqual.server.registry.registry import ModelRegistry
from rorqual.util.percentiles import percentiles

_TIMED = 1000  # The latest replies, for percentiles.
_LISTED = 10
_V41_SHEET = PriceSheet.flat(V41_PRICES)


@dataclass(slots=True)
class _Tenant:
    running: dict[str, RequestContext] = field(default_factory=dict)
    ended: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))  # By model.
    money_saved: Decimal = Decimal()
    ttft: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED))
    tpot: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED))
    requests: deque[Json] = field(default_factory=lambda: deque(maxlen=_LISTED))
    misses: deque[Json] = field(default_factory=lambda: deque(maxlen=_LISTED))


class StatusBoard:
    """The board observes requests as they begin and end. It keeps none of their text."""

    def __init__(self, models: ModelRegistry, prices: PriceSheet | None) -> None:
        self._models = models
        self._prices = prices or _V41_SHEET
        self._tenants: dict[str, _Tenant] = defaultdict(_Tenant)
        self._ended = Tally()
        # For a prompt's token, by model. The least that was seen, since that has no waiting in it.
        self._token_seconds: dict[str, float] = {}
        models.records.erasures.subscribe(self._erase)

    def begins(self, context: RequestContext) -> None:
        self._tenants[context.tenant].running[context.id] = context

    def ends(self, context: RequestContext) -> None:
        tenant = self._tenants[context.tenant]
        if not tenant.running.pop(context.id, None):  # Its tenant was purged while it ran.
            tenant = _Tenant()
        if not (generation := context.generation):
            return
        now, tally, model = time.time(), tally_of(generation), context.model
        tenant.ended[model] += tally
        self._ended += tally
        period = int(now) // PERIOD_SECONDS * PERIOD_SECONDS  # As the bill has it.
        as_misses, as_hits = Tally(miss=tally.hit), Tally(hit=tally.hit)
        tenant.money_saved += self._prices.cost(period, as_misses, model)
        tenant.money_saved -= self._prices.cost(period, as_hits, model)
        waits = generation.ttft_seconds(context.arrived_at)
        tenant.ttft += waits
        tenant.tpot += generation.tpot_seconds()
        if tally.miss and waits and len(waits) == len(generation.replies):
            best = self._token_seconds.get(model, math.inf)
            self._token_seconds[model] = min(best, max(waits) / tally.miss)
        entry = {"id": context.id, "at": now, "model": model}
        outcome = {"failure": context.failure and context.failure.code, **asdict(tally)}
        tenant.requests.appendleft(entry | outcome | {"first_token": min(waits, default=None)})
        if miss := generation.miss():
            tenant.misses.appendleft(entry | asdict(miss))

    def shown_to(self, viewer: RequestContext) -> Json:
        tenant, stats = self._tenants[viewer.tenant], self._models.stats()
        running = [context.generation for context in tenant.running.values() if context.generation]
        ended, speeds = sum(tenant.ended.values(), Tally()), self._token_seconds
        models = [_describe(each, viewer, tenant) for each in self._models.offered_to(viewer.key)]
        only = self._models.models[0].name if not self._models.has_several else ""
        default = self._models.default
        hits = Counter({tier.name: tier.hit_tokens for tier in stats.tiers})
        # In a fleet, a prompt is found again by its decode worker. So tiers give only shares.
        scale = self._ended.hit / max(self._ended.hit + self._ended.miss, 1) / (hits.total() or 1)
        return {
            "model": only,
            "summary": "" if viewer.key else self._models.summary,  # It names the store.
            "models": models,
            "default_model": next((m["name"] for m in models if m["name"] == default), None),
            "tenant": viewer.key and viewer.key.tenant,
            "now": time.time(),
            "running": len(running),
            "tokens": asdict(sum(map(tally_of, running), ended)),
            "saved": {
                "seconds": sum(t.hit * speeds.get(name, 0) for name, t in tenant.ended.items()),
                "money": float(tenant.money_saved),
                "currency": self._prices.currency,
                "own_prices": self._prices is not _V41_SHEET,
            },
            "first_token_seconds": percentiles(tenant.ttft),
            "per_token_seconds": percentiles(tenant.tpot),
            "requests": list(tenant.requests),
            "misses": list(tenant.misses),
            "hit_rate_by_tier": {name: tokens * scale for name, tokens in hits.items()},
            "service": stats,
        }

    def _erase(self, selects: Callable[[str], bool]) -> None:
        for name in filter(selects, self._tenants.copy()):
            del self._tenants[name]


def _describe(model: ServedModel, viewer: RequestContext, tenant: _Tenant) -> Json:
    status = model.status()
    is_private = viewer.key is not None  # It may not see the server's paths.
    return {
        "name": model.name,
        "kind": model.kind,
        "state": status.state,
        "summary": "" if is_private or not status.info else status.info.summary,
        "fault": None if is_private else status.fault,
        "memory_bytes": status.memory_bytes,
        "loads": status.loads,
        "tokens": asdict(tenant.ended.get(model.name, Tally())),
        "service": status.stats,
    }
