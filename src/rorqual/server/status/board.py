"""Gathers the status page's figures: each tenant's own requests, and the service's load."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from decimal import Decimal

from rorqual.frontend.pipeline import Pipeline
from rorqual.server.common.encoding import Json
from rorqual.server.context import RequestContext
from rorqual.server.limits import tally_of
from rorqual.server.metering.ledger import PERIOD_SECONDS, Tally
from rorqual.server.metering.prices import V41_PRICES, PriceSheet
from rorqual.util.percentiles import percentiles

_TIMED = 1000  # The latest replies, for percentiles.
_LISTED = 10
_V41_SHEET = PriceSheet.flat(V41_PRICES)


@dataclass(slots=True)
class _Tenant:
    running: dict[str, RequestContext] = field(default_factory=dict)
    ended: Tally = field(default_factory=Tally)
    money_saved: Decimal = Decimal()
    ttft: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED))
    tpot: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED))
    requests: deque[Json] = field(default_factory=lambda: deque(maxlen=_LISTED))
    misses: deque[Json] = field(default_factory=lambda: deque(maxlen=_LISTED))


class StatusBoard:
    """The board observes requests as they begin and end. It keeps none of their text."""

    def __init__(self, pipeline: Pipeline, prices: PriceSheet | None) -> None:
        self._model, self._service = pipeline.model_name, pipeline.service
        self._prices = prices or _V41_SHEET
        self._tenants: dict[str, _Tenant] = defaultdict(_Tenant)
        self._ended = Tally()
        # For a prompt's token. The least that was seen, since that has no waiting in it.
        self._token_seconds = math.inf
        pipeline.erasures.subscribe(self._erase)

    def begins(self, context: RequestContext) -> None:
        self._tenants[context.tenant].running[context.id] = context

    def ends(self, context: RequestContext) -> None:
        tenant = self._tenants[context.tenant]
        if not tenant.running.pop(context.id, None):  # Its tenant was purged while it ran.
            tenant = _Tenant()
        if not (generation := context.generation):
            return
        now, tally = time.time(), tally_of(generation)
        tenant.ended += tally
        self._ended += tally
        period = int(now) // PERIOD_SECONDS * PERIOD_SECONDS  # As the bill has it.
        as_misses, as_hits = Tally(miss=tally.hit), Tally(hit=tally.hit)
        tenant.money_saved += self._prices.cost(period, as_misses)
        tenant.money_saved -= self._prices.cost(period, as_hits)
        waits = generation.ttft_seconds(context.arrived_at)
        tenant.ttft += waits
        tenant.tpot += generation.tpot_seconds()
        if tally.miss and waits and len(waits) == len(generation.replies):
            self._token_seconds = min(self._token_seconds, max(waits) / tally.miss)
        entry = {"id": context.id, "at": now}
        outcome = {"failure": context.failure and context.failure.code, **asdict(tally)}
        tenant.requests.appendleft(entry | outcome | {"first_token": min(waits, default=None)})
        if miss := generation.miss():
            tenant.misses.appendleft(entry | asdict(miss))

    def shown_to(self, viewer: RequestContext) -> Json:
        tenant, stats = self._tenants[viewer.tenant], self._service.stats()
        running = [context.generation for context in tenant.running.values() if context.generation]
        speed = self._token_seconds if self._token_seconds < math.inf else 0
        hits = Counter({tier.name: tier.hit_tokens for tier in stats.tiers})
        # In a fleet, a prompt is found again by its decode worker. So tiers give only shares.
        scale = self._ended.hit / max(self._ended.hit + self._ended.miss, 1) / (hits.total() or 1)
        return {
            "model": self._model,
            "summary": "" if viewer.key else self._service.info.summary,  # It names the store.
            "tenant": viewer.key and viewer.key.tenant,
            "now": time.time(),
            "running": len(running),
            "tokens": asdict(sum(map(tally_of, running), tenant.ended)),
            "saved": {
                "seconds": tenant.ended.hit * speed,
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
