"""A day's traffic, as a trace suggests it."""

from collections import Counter
from dataclasses import dataclass

from rorqual.plan.economics import DAY
from rorqual.plan.store import BlockStore, hits
from rorqual.traces import TraceError
from rorqual.traces.timeline import Timeline

_HOUR = 3600


@dataclass(frozen=True, slots=True)
class Traffic:
    input_tokens: float
    output_tokens: float
    hit_rate: float | None  # None if the trace names no blocks.
    peak_factor: float  # Its busiest hour, over the mean.


def daily_traffic(timeline: Timeline, retention: float) -> Traffic:
    """The trace's mean rate, kept up for a day, with a store that has room for all."""
    if not timeline.seconds:
        raise TraceError("the trace's requests all come at one moment, which gives no daily rate")
    days, input_tokens = timeline.seconds / DAY, timeline.input_tokens
    hit_rate = None
    if any(each.blocks for each in timeline.arrivals):
        store = BlockStore(timeline.block_tokens, retention=retention)
        hit_rate = sum(hits(timeline, store)) / input_tokens
    by_hour = Counter[float]()
    for each in timeline.arrivals:
        by_hour[each.seconds // _HOUR] += each.input_tokens
    peak_factor = max(max(by_hour.values()) / (input_tokens / days / 24), 1)
    return Traffic(input_tokens / days, timeline.output_tokens / days, hit_rate, peak_factor)
