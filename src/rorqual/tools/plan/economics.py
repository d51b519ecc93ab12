"""Works out the devices, money and storage for a day's traffic. Devices count in fractions."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from rorqual.server.metering.prices import Prices
from rorqual.tools.plan.store import BlockStore, hits
from rorqual.tools.traces import TraceError
from rorqual.tools.traces.timeline import Timeline

_HOUR = 3600
DAY = 24 * _HOUR
HIT_RATES = (0.0, 0.5, 0.8, 0.9, 0.96, 0.99)


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanInputs:
    input_tokens: float  # A day's.
    output_tokens: float
    hit_rate: float
    prefill_rate: float  # Tokens a second on one device.
    decode_rate: float
    prices: Prices
    gpu_hour: float
    utilisation: float = 1  # The share of its rate that a device reaches in the peak hours.
    peak_hours: float = 24
    peak_share: float = 1  # Of the day's tokens.
    peak_price: float = 1  # Prices are so many times higher then.
    gpus: float | None = None  # Those that are paid for, if not just those that are needed.
    gpus_per_machine: int = 8
    retention: float = 3 * DAY
    token_bytes: float = 890

    @property
    def peak_factor(self) -> float:
        """The rate in the peak hours, over the day's mean."""
        return self.peak_share * 24 / self.peak_hours


@dataclass(frozen=True, slots=True, kw_only=True)
class BreakEven:
    """These are the points where serving costs what its tokens fetch. None means there is none."""

    gpu_hour: float  # The most that a device may cost.
    utilisation: float | None  # The least share of the day that devices must be busy.
    tokens_per_day: float | None  # The least that pays for one machine in each pool.


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    hit_rate: float
    hit_tokens: float
    miss_tokens: float
    output_tokens: float
    prefill_gpus: float
    decode_gpus: float
    prefill_machines: int
    decode_machines: int
    busy_gpu_seconds: float
    store_bytes: int
    cost_per_day: float
    cost_of_whole_machines: float  # A day's.
    revenue_per_day: float
    revenue_by_kind: dict[str, float]
    profit_per_day: float
    margin: float | None  # Profit over revenue.
    markup: float | None  # Profit over cost.
    cost_per_million: float
    revenue_per_million: float
    break_even: BreakEven


def make_plan(given: PlanInputs) -> Plan:
    """Plan pools that are sized for the peak hours, and paid for all day."""
    hit = given.input_tokens * given.hit_rate
    miss, output = given.input_tokens - hit, given.output_tokens
    tokens = given.input_tokens + output
    busy = miss / given.prefill_rate, output / given.decode_rate
    prefill, decode = (each / DAY * given.peak_factor / given.utilisation for each in busy)
    loads = [gpus / given.gpus_per_machine for gpus in (prefill, decode)]
    machines = list(map(_whole, loads))
    gpu_hours = (given.gpus or prefill + decode) * 24
    machine_day = given.gpus_per_machine * given.gpu_hour * 24
    cost = gpu_hours * given.gpu_hour

    surcharge = 1 + given.peak_share * (given.peak_price - 1)
    by_kind = given.prices.of(hit * surcharge, miss * surcharge, output * surcharge)
    revenue = sum(by_kind.values())
    least_busy = sum(busy) / 3600 * given.gpu_hour / revenue if revenue else math.inf
    can_pay = least_busy * given.peak_factor / given.utilisation <= 1
    paying = _least_paying(loads, machine_day / revenue) if can_pay else None
    return Plan(
        hit_rate=given.hit_rate,
        hit_tokens=hit,
        miss_tokens=miss,
        output_tokens=output,
        prefill_gpus=prefill,
        decode_gpus=decode,
        prefill_machines=machines[0],
        decode_machines=machines[1],
        busy_gpu_seconds=sum(busy),
        store_bytes=round((miss + output) * given.retention / DAY * given.token_bytes),
        cost_per_day=cost,
        cost_of_whole_machines=sum(machines) * machine_day,
        revenue_per_day=revenue,
        revenue_by_kind=by_kind,
        profit_per_day=revenue - cost,
        margin=1 - cost / revenue if revenue else None,
        markup=revenue / cost - 1 if cost else None,
        cost_per_million=cost / tokens * 1e6,
        revenue_per_million=revenue / tokens * 1e6,
        break_even=BreakEven(
            gpu_hour=revenue / gpu_hours if gpu_hours else 0,
            utilisation=least_busy if least_busy <= 1 else None,
            tokens_per_day=None if paying is None else tokens * paying,
        ),
    )


def _least_paying(loads: list[float], share: float) -> float | None:
    """Find the least multiple of the traffic that pays for whole machines, each at `share`."""
    machines = sum(map(bool, loads))
    for _ in range(10_000):  # With next to no margin, it may never come out even.
        needed = sum(_whole(load * machines * share) for load in loads)
        if needed <= machines:
            return machines * share
        machines = needed
    return None


def by_hit_rate(given: PlanInputs) -> list[Plan]:
    """Make the plan at other hit rates. A fleet of a given size grows and shrinks with its work."""
    busy = make_plan(given).busy_gpu_seconds

    def at(hit_rate: float) -> Plan:
        plan = make_plan(varied := replace(given, hit_rate=hit_rate))
        if given.gpus and busy:
            return make_plan(replace(varied, gpus=given.gpus * (plan.busy_gpu_seconds / busy)))
        return plan

    return [at(rate) for rate in sorted({*HIT_RATES, given.hit_rate})]


def _whole(count: float) -> int:
    """Round up, but not for a mere rounding error."""
    return math.ceil(count * (1 - 1e-12))


def daily_traffic(timeline: Timeline, retention: float) -> dict[str, float]:
    """Give the fields of `PlanInputs` that a trace tells, with its mean rate extended to a day.

    The hit rate is that of a store with room for all, and is left out if the trace names no blocks.
    """
    if not timeline.seconds:
        raise TraceError("the trace's requests all come at one moment, which gives no daily rate")
    days, input_tokens = timeline.seconds / DAY, timeline.input_tokens
    fields = {"input_tokens": input_tokens / days, "output_tokens": timeline.output_tokens / days}
    if any(each.blocks for each in timeline.arrivals):
        store = BlockStore(timeline.block_tokens, retention=retention)
        fields["hit_rate"] = sum(hits(timeline, store)) / input_tokens
    by_hour = Counter[float]()
    for each in timeline.arrivals:
        by_hour[each.seconds // _HOUR] += each.input_tokens
    if (peak := max(by_hour.values()) / (input_tokens / days / 24)) > 1:  # Over the mean hour.
        fields |= {"peak_hours": min(24 / peak, 1), "peak_share": min(peak / 24, 1)}
    return fields
