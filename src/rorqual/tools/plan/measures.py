"""Measures how a trace was served, in the same terms for a simulation and for a real server."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, Self

from rorqual.util.percentiles import percentiles


class Served(NamedTuple):
    arrived_at: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None  # Not every server says.
    first_at: float
    done_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Measures:
    requests: int
    seconds: float  # From the trace's start to its last token.
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    hit_rate: float | None
    input_tokens_per_second: float
    output_tokens_per_second: float
    first_token_seconds: dict[str, float]
    per_token_seconds: dict[str, float]  # Of each reply's mean. Empty if none has two tokens.

    @classmethod
    def of(cls, served: Sequence[Served]) -> Self:
        seconds = max(each.done_at for each in served)
        prompt = sum(each.input_tokens for each in served)
        output = sum(each.output_tokens for each in served)
        hits = [each.cached_tokens for each in served if each.cached_tokens is not None]
        return cls(
            requests=len(served),
            seconds=seconds,
            input_tokens=prompt,
            cached_tokens=sum(hits),
            output_tokens=output,
            hit_rate=sum(hits) / prompt if hits else None,
            input_tokens_per_second=prompt / seconds,
            output_tokens_per_second=output / seconds,
            first_token_seconds=percentiles(first_token_seconds(served)),
            per_token_seconds=percentiles(per_token_seconds(served)),
        )


def first_token_seconds(served: Sequence[Served]) -> list[float]:
    return [each.first_at - each.arrived_at for each in served]


def waits(served: Sequence[Served]) -> list[tuple[int, float]]:
    """Give each request's input tokens and TTFT, in the order that they were sent."""
    return [
        (each.input_tokens, each.first_at - each.arrived_at)
        for each in sorted(served, key=itemgetter(0))
    ]


def per_token_seconds(served: Sequence[Served]) -> list[float]:
    streams = (each for each in served if each.output_tokens > 1)
    return [(each.done_at - each.first_at) / (each.output_tokens - 1) for each in streams]
