"""A ledger's periods summed by key."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal

from rorqual.server.metering.ledger import Entry, Tally
from rorqual.server.metering.prices import PriceSheet


@dataclass(slots=True)
class Line:
    tally: Tally = field(default_factory=Tally)
    cost: Decimal = Decimal(0)  # It stays 0 without prices.


@dataclass(frozen=True, slots=True)
class Statement:
    lines: dict[tuple[str, str], Line]  # By key and tenant, in that order.
    total: Line

    @classmethod
    def of(cls, periods: Iterable[tuple[Entry, Tally]], prices: PriceSheet | None) -> "Statement":
        lines: dict[tuple[str, str], Line] = {}
        total = Line()
        for entry, tally in periods:
            cost = prices.cost(entry.period, tally) if prices else 0
            for line in (lines.setdefault((entry.key, entry.tenant), Line()), total):
                line.tally += tally
                line.cost += cost
        return cls({name: lines[name] for name in sorted(lines)}, total)
