"""Reshapes a trace and reports its run, for both `simulate` and `bench --trace`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Group, Parameter

from rorqual.core.errors import StartupError
from rorqual.util.units import format_count, format_seconds, parse_positive

if TYPE_CHECKING:
    from rorqual.tools.plan.measures import Measures
    from rorqual.tools.traces.timeline import Timeline

_MOST_REQUESTS = 10**7  # More would take days, and more memory than most machines have.

Fact = tuple[str, str]


@Parameter(name="*", group=Group("Trace", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class TraceOptions:
    requests: int | None = None
    """Take only the trace's first so many requests."""
    multiply: int = 1
    """Run so many copies of them at once, which share no prefix."""
    speed: str = "1"
    """Let requests come so many times as fast."""
    shrink: int = 1
    """Divide every length by this, to suit a small machine. It must divide the trace's block."""

    def read(self, path: Path) -> "Timeline":
        from rorqual.tools.traces.timeline import Timeline

        speed = parse_positive("--speed", self.speed)
        for name in ("requests", "multiply", "shrink"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise StartupError(f"--{name} must be at least 1, not {count}")
        timeline = Timeline.read(path)
        timeline = timeline.first(self.requests or len(timeline.arrivals))
        if timeline.block_tokens % self.shrink:
            raise StartupError(f"--shrink must divide the block of {timeline.block_tokens} tokens")
        if self.multiply > 1 and len(timeline.arrivals) * self.multiply > _MOST_REQUESTS:
            raise StartupError(f"--multiply would make more than {_MOST_REQUESTS:,} requests")
        return timeline.shrunk(self.shrink).multiplied(self.multiply).faster(speed)


def facts(measures: "Measures") -> Iterator[Fact]:
    def ranks(seconds: dict[str, float]) -> str:
        return ", ".join(f"{rank} {format_seconds(each)}" for rank, each in seconds.items()) or "-"

    count = format_count
    yield "Requests", f"{measures.requests:,} in {format_seconds(measures.seconds)}"
    rates = count(measures.input_tokens_per_second), count(measures.output_tokens_per_second)
    yield "Throughput", "{} tokens in and {} out a second".format(*rates)
    hits = "not reported" if measures.hit_rate is None else f"{measures.hit_rate:.1%}"
    yield "Hit rate", f"{hits}, of {count(measures.input_tokens)} input tokens"
    yield "First token", ranks(measures.first_token_seconds)
    yield "Per token", ranks(measures.per_token_seconds)


def print_facts(told: Iterable[Fact]) -> None:
    for name, text in told:
        print(f"{name:13}{text}")
