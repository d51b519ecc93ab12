"""`rorqual plan`"""

import json as json_module
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cyclopts import Group, Parameter

from rorqual.cli.options import ConfigFile
from rorqual.cli.pricing import DeviceOptions
from rorqual.core.errors import StartupError
from rorqual.util.units import (
    format_bytes,
    format_count,
    format_money,
    format_seconds,
    parse_amount,
    parse_duration,
    parse_positive,
    parse_positive_share,
    parse_share,
)

if TYPE_CHECKING:
    from rorqual.tools.plan.economics import Plan, PlanInputs


@Parameter(name="*", group=Group("Traffic", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    input_tokens: str | None = None
    """A day's prompt tokens, cached ones too, such as 155T or 1.5e12."""
    output_tokens: str | None = None
    """A day's output tokens."""
    hit_rate: str | None = None
    """The share of prompt tokens that are cached, such as 0.96 or 96%."""
    trace: Path | None = None
    """A trace from which to take those three and the peak, where no option gives them."""
    peak_hours: str | None = None
    """The busiest hours of a day, for which the pools are sized. By default, traffic is even."""
    peak_share: str | None = None
    """The share of a day's tokens that come in those hours. By default, all."""
    peak_price: str = "1"
    """How many times higher the prices are in those hours."""
    retention: str = "3d"
    """How long unused KV is kept, such as 12h or 3d."""


def plan(
    *,
    traffic: TrafficOptions = TrafficOptions(),
    device: DeviceOptions = DeviceOptions(),  # noqa: B008 (it is frozen)
    prefill_rate: str | None = None,
    decode_rate: str | None = None,
    utilisation: str = "100%",
    gpus: str | None = None,
    gpus_per_machine: int = 8,
    json: bool = False,
    config: ConfigFile = None,
) -> None:
    """Work out the machines, storage, cost and revenue of a day's traffic.

    Parameters
    ----------
    prefill_rate
        Uncached prompt tokens a second on one device. By default from --bench, or else V4.1's.
    decode_rate
        Output tokens a second on one device. By default from --bench, or else V4.1's.
    utilisation
        The share of those rates that a device reaches in the peak hours.
    gpus
        Pay for so many devices, in place of those that are needed.
    gpus_per_machine
        Devices in a machine.
    json
        Print JSON.
    """
    from rorqual.tools.plan.economics import PlanInputs, by_hit_rate, make_plan

    if not 1 <= gpus_per_machine <= 10**6:
        raise StartupError(f"--gpus-per-machine must be 1 to a million, not {gpus_per_machine}")
    profile = device.profile()
    for name, text in (("prefill_rate", prefill_rate), ("decode_rate", decode_rate)):
        if text is not None:
            profile = profile.overridden(name, parse_positive(_flag(name), text))
    given = PlanInputs(
        prefill_rate=profile.prefill_rate,
        decode_rate=profile.decode_rate,
        token_bytes=profile.token_bytes,
        prices=device.read_prices(),
        gpu_hour=parse_amount("--gpu-hour", device.gpu_hour),
        utilisation=parse_positive_share("--utilisation", utilisation),
        gpus=None if gpus is None else parse_positive("--gpus", gpus),
        gpus_per_machine=gpus_per_machine,
        **_read_traffic(traffic),
    )
    result, table = make_plan(given), by_hit_rate(given)
    if json:
        extras = {"by_hit_rate": list(map(asdict, table)), "inputs": asdict(given)}
        print(json_module.dumps(asdict(result) | extras | {"profile": profile.name}, indent=1))
    else:
        print(f"Profile     {profile.name}")
        print(*_summary(given, result), "", *_table(table, result), sep="\n")


def _read_traffic(options: TrafficOptions) -> dict[str, Any]:
    retention = parse_duration("--retention", options.retention)
    fields = {"retention": retention} | _read_peak(options)
    for name, parse in (
        ("input_tokens", parse_amount),
        ("output_tokens", parse_amount),
        ("hit_rate", parse_share),
    ):
        if (text := getattr(options, name)) is not None:
            fields[name] = parse(_flag(name), text)
    if options.trace:
        from rorqual.tools.plan.economics import daily_traffic
        from rorqual.tools.traces.timeline import Timeline

        fields = daily_traffic(Timeline.read(options.trace), retention) | fields
    for name in ("input_tokens", "output_tokens", "hit_rate"):
        if name not in fields:
            otherwise = ": the trace names no blocks" if options.trace else ", or a --trace"
            raise StartupError(f"{_flag(name)} is required{otherwise}")
    if not fields["input_tokens"] + fields["output_tokens"]:
        raise StartupError("--input-tokens and --output-tokens are both 0")
    return fields


def _read_peak(options: TrafficOptions) -> dict[str, float]:
    price = parse_positive("--peak-price", options.peak_price)
    if options.peak_hours is None:
        if options.peak_share is not None or price != 1:
            raise StartupError("--peak-share and --peak-price need --peak-hours")
        return {}
    if (hours := parse_positive("--peak-hours", options.peak_hours.removesuffix("h"))) > 24:
        raise StartupError(f"--peak-hours must be at most 24, not {options.peak_hours}")
    share = parse_share("--peak-share", "1" if options.peak_share is None else options.peak_share)
    if share < hours / 24:
        raise StartupError(
            f"--peak-share must be at least {hours / 24:.1%}, or those hours are not the busiest"
        )
    return {"peak_hours": hours, "peak_share": share, "peak_price": price}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _summary(given: "PlanInputs", plan: "Plan") -> Iterator[str]:
    count, money, even = format_count, format_money, plan.break_even
    yield (
        f"Traffic     {count(given.input_tokens)} tokens in ({plan.hit_rate:.1%} cached) and "
        f"{count(given.output_tokens)} out a day; the peak is {given.peak_factor:.3g} x the mean"
    )
    for pool, gpus, machines, rate in (
        ("Prefill", plan.prefill_gpus, plan.prefill_machines, given.prefill_rate),
        ("Decode", plan.decode_gpus, plan.decode_machines, given.decode_rate),
    ):
        yield (
            f"{pool:12}{count(gpus)} GPUs at {given.utilisation:.0%} of {count(rate)} tokens/s; "
            f"machines of {given.gpus_per_machine}: {machines:,}"
        )
    yield (
        f"Store       {format_bytes(plan.store_bytes)} for {format_seconds(given.retention)}, "
        f"at {count(given.token_bytes)} bytes a token"
    )
    paid = f" for {count(given.gpus)} GPUs" if given.gpus else ""
    yield (
        f"Cost        {money(plan.cost_per_day)} a day{paid} at {money(given.gpu_hour)} a "
        f"GPU-hour, or {money(plan.cost_per_million)} a million tokens"
    )
    if not given.gpus:
        yield f"            {money(plan.cost_of_whole_machines)} a day in whole machines"
    yield (
        f"Revenue     {money(plan.revenue_per_day)} a day at prices of "
        f"{', '.join(map(money, given.prices))}, or {money(plan.revenue_per_million)} a million"
    )
    yield (
        f"Profit      {money(plan.profit_per_day)} a day: {_percent(plan.margin)} of revenue, "
        f"{_percent(plan.markup)} of cost"
    )
    yield f"Break-even  at {money(even.gpu_hour)} a GPU-hour"
    if even.utilisation is not None:
        yield f"            or with GPUs busy for {even.utilisation:.1%} of the day"
    if even.tokens_per_day is None:
        yield "            at no volume is serving cheaper than buying at these prices"
    else:
        least = count(even.tokens_per_day)
        yield f"            whole machines first pay at {least} tokens a day"


def _table(plans: list["Plan"], chosen: "Plan") -> Iterator[str]:
    row = "{:>9}{:>14}{:>13}{:>10}{:>14}{:>14}{:>9}{:>12}".format
    yield row(
        "HIT RATE",
        "PREFILL GPUS",
        "DECODE GPUS",
        "STORE",
        "COST",
        "REVENUE",
        "MARGIN",
        "BREAK-EVEN",
    )
    for each in plans:
        yield row(
            f"{'> ' * (each.hit_rate == chosen.hit_rate)}{each.hit_rate:.1%}",
            *map(format_count, (each.prefill_gpus, each.decode_gpus)),
            format_bytes(each.store_bytes),
            *map(format_money, (each.cost_per_day, each.revenue_per_day)),
            _percent(each.margin),
            format_money(each.break_even.gpu_hour),
        )


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:,.1%}"
