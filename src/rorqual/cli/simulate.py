"""`rorqual simulate`"""

import json as json_module
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cyclopts import Group, Parameter

from rorqual.cli.options import ConfigFile
from rorqual.cli.pricing import DeviceOptions
from rorqual.cli.tracing import Fact, TraceOptions, facts, print_facts
from rorqual.core.errors import StartupError
from rorqual.util.units import (
    format_bytes,
    format_money,
    parse_amount,
    parse_duration,
    parse_positive,
    parse_seconds,
    parse_size,
)

if TYPE_CHECKING:
    from rorqual.tools.plan.profile import Losses, Profile
    from rorqual.tools.simulator.outcome import Outcome
    from rorqual.tools.simulator.sizing import Targets
    from rorqual.tools.simulator.world import Setup


@Parameter(name="*", group=Group("Fleet", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class SimulatedFleet:
    prefill: int = 1
    """Prefill workers, of one device each. With 0, the decode workers compute the prompts too."""
    decode: int = 1
    """Decode workers."""
    max_prefill: int | None = None
    """Let the scaler add prefill workers, up to so many."""
    max_decode: int | None = None
    """Let the scaler add decode workers, up to so many."""
    balancer: Literal["ours", "round-robin", "least-requests", "cache-affinity"] = "ours"
    """What chooses each request's workers."""
    memory: str | None = None
    """KV in each worker's memory, such as 20G. By default from --bench, or else 128G."""
    link: str | None = None
    """Bytes a second into each worker, such as 5G. By default 40 GB, or 1 GB with --bench."""
    store_size: str | None = None
    """The shared store, such as 20T; 0 for none. By default, unbounded."""
    retention: str | None = None
    """How long the store keeps unused KV, such as 12h or 3d. By default, for ever."""

    def setup(self, profile: "Profile") -> "Setup":
        from rorqual.tools.simulator.world import MOST_WORKERS, Setup

        for flag, count, least in (
            ("--prefill", self.prefill, 0),
            ("--decode", self.decode, 1),
            ("--max-prefill", self.max_prefill, self.prefill),
            ("--max-decode", self.max_decode, self.decode),
        ):
            if count is not None and not least <= count <= MOST_WORKERS:
                raise StartupError(f"{flag} must be {least} to {MOST_WORKERS}, not {count}")
        for name in ("memory", "link"):
            if (text := getattr(self, name)) is not None:
                if not (amount := parse_size(f"--{name}", text)):
                    raise StartupError(f"--{name} must be more than 0")
                profile = profile.overridden(name, amount)
        size, time = self.store_size, self.retention
        return Setup(
            prefill=self.prefill,
            decode=self.decode,
            most_prefill=self.max_prefill or 0,
            most_decode=self.max_decode or 0,
            profile=profile,
            balancer=self.balancer,
            store_bytes=math.inf if size is None else parse_size("--store-size", size),
            retention=math.inf if time is None else parse_duration("--retention", time),
        )


@Parameter(name="*", group=Group("Calibration", sort_key=4))
@dataclass(frozen=True, kw_only=True)
class LossOptions:
    slowdown: str = "1,1"
    """PROMPTS,STREAMS: how many times as long as the profile says each of them takes."""
    overhead: str | None = None
    """The time that each request spends outside the engines, such as 15ms. By default, none."""
    fit: Path | None = None
    """Find those two, from what `rorqual bench URL --trace --json` printed for the same requests on
    a real fleet of the same size."""

    def read(self) -> "Losses":
        from rorqual.tools.plan.profile import Losses

        if len(parts := self.slowdown.split(",")) != 2:
            raise StartupError("--slowdown takes PROMPTS,STREAMS, such as 1.1,1.5")
        prompts, streams = (parse_positive("--slowdown", part) for part in parts)
        overhead = 0 if self.overhead is None else parse_seconds("--overhead", self.overhead)
        return Losses(prompts, streams, overhead)


@Parameter(name="*", group=Group("Targets", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    first_token: str | None = None
    """Find the smallest fleet that gives the first token within this time, such as 2s."""
    per_token: str | None = None
    """Find the smallest fleet that gives each further token within this time, such as 10ms."""
    percentile: Literal[50, 90, 99] = 99
    """The share of requests for which the targets must hold."""

    def read(self) -> "Targets | None":
        from rorqual.tools.simulator.sizing import Targets

        given = {"--first-token": self.first_token, "--per-token": self.per_token}
        first, later = (math.inf if t is None else parse_seconds(f, t) for f, t in given.items())
        if not min(first, later):
            raise StartupError("--first-token and --per-token must be more than 0")
        return Targets(first, later, self.percentile) if min(first, later) < math.inf else None


def simulate(
    trace: Path,
    /,
    *,
    fleet: SimulatedFleet = SimulatedFleet(),
    shape: TraceOptions = TraceOptions(),  # noqa: B008 (it is frozen)
    device: DeviceOptions = DeviceOptions(),  # noqa: B008
    targets: TargetOptions = TargetOptions(),
    calibration: LossOptions = LossOptions(),
    load: str | None = None,
    html: Path | None = None,
    json: bool = False,
    config: ConfigFile = None,
) -> None:
    """Run a trace through a simulated fleet, with the real scheduler, balancers and scaler.

    Parameters
    ----------
    trace
        A file in the Mooncake, WEKA or Azure format, or one that `serve --trace-log` wrote.
    load
        Retime the trace, so that it asks this share of the fleet's capacity, such as 80%.
    html
        Write a page of plots to this file.
    json
        Print JSON.
    """
    from rorqual.tools.simulator import outcome as running
    from rorqual.tools.simulator.demand import at_load, load_of
    from rorqual.tools.simulator.fitting import fit
    from rorqual.tools.simulator.sizing import Search

    setup, wanted = fleet.setup(device.profile()), targets.read()
    gpu_hour, prices = parse_amount("--gpu-hour", device.gpu_hour), device.read_prices()
    losses = calibration.read()
    share = None if load is None else _read_load(load)
    if wanted and (share or fleet.max_prefill or fleet.max_decode):
        raise StartupError("--load, --max-prefill and --max-decode do not go with targets")
    if html and not html.parent.is_dir():
        raise StartupError(f"--html: there is no folder {html.parent}")
    timeline = shape.read(trace)
    if calibration.fit:
        losses = fit(timeline, setup, calibration.fit)
    setup = replace(setup, profile=setup.profile.slowed(losses))
    if share:
        timeline = at_load(timeline, setup, share)
    search = Search(timeline, setup, wanted, partial(print, file=sys.stderr)) if wanted else None
    outcome = search.smallest() if search else running.simulate(timeline, setup)
    summary = outcome.summary(gpu_hour, prices) | {"load": load_of(timeline, outcome.setup)}
    summary["losses"] = losses._asdict()
    if search:
        summary["trials"] = list(map(asdict, search.trials.values()))
    told = list(_facts(outcome, summary))
    if html:
        _write_page(html, f"Simulation of {trace.name}", told, outcome)
    if json:
        print(json_module.dumps(summary, indent=1))
    else:
        print_facts(told)


def _read_load(text: str) -> float:
    share = parse_positive("--load", text.removesuffix("%")) / (100 if "%" in text else 1)
    if share > 10:
        raise StartupError(f"--load must be a share such as 0.8 or 80%, not {text:.40}")
    return share


def _facts(outcome: "Outcome", summary: dict[str, Any]) -> Iterator[Fact]:
    setup = outcome.setup
    found = ", the fewest that meet the targets" if "trials" in summary else ""
    yield "Fleet", f"{setup.prefill} prefill + {setup.decode} decode workers{found}"
    if setup.most_prefill or setup.most_decode:
        means = summary["mean_workers"].values()
        yield "Scaled to", "{:.1f} + {:.1f} workers on average".format(*means)
    yield "Profile", f"{setup.profile.name}; balancer: {setup.balancer}"
    if (losses := tuple(summary["losses"].values())) != (1, 1, 0):
        yield "Calibration", "--slowdown {:.3f},{:.3f} --overhead {:.4f}s".format(*losses)
    yield from facts(outcome.measures)
    if outcome.refused:
        yield "Refused", f"{outcome.refused:,} more, which no worker's memory could hold"
    busy = (f"{role} {share:.0%}" for role, share in summary["utilisation"].items())
    load = "" if summary["load"] is None else f"; the load is {summary['load']:.0%} of capacity"
    yield "Utilisation", ", ".join(busy) + load
    stored, loaded = map(format_bytes, (outcome.stored_bytes, outcome.loaded_bytes))
    yield "KV", f"{stored} stored at most, {loaded} loaded; {outcome.preemptions:,} preemptions"
    money = (format_money(summary[name]) for name in ("cost", "cost_per_million", "revenue"))
    yield "Cost", "{}, or {} a million tokens; they would fetch {}".format(*money)


def _write_page(path: Path, title: str, told: list[Fact], outcome: "Outcome") -> None:
    from rorqual.tools.plan.report import page

    try:
        path.write_text(page(title, told, outcome), encoding="utf-8", errors="replace")
    except OSError as error:
        raise StartupError(f"--html: cannot write {path}: {error.strerror}") from None
