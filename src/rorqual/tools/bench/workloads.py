"""Defines the workloads that are timed, for every engine alike."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """A timed job. With `generated` tokens only decode is timed, and otherwise only prefill."""

    prompt: int
    generated: int = 0
    streams: int = 1


WORKLOADS = {
    "prefill": Workload(512),
    "prefill-4k": Workload(4096),
    "decode": Workload(8, generated=128),
    "decode-4k": Workload(4096, generated=64),
    "8-streams": Workload(16, generated=64, streams=8),
}

# When each part of a reply arrived, and how many tokens it held.
Arrivals = list[tuple[float, int]]


def generation_speed(replies: Sequence[Arrivals]) -> float:
    """Give tokens a second, from when every stream has begun until the last has ended."""
    start = max(reply[0][0] for reply in replies)
    end = max(reply[-1][0] for reply in replies)
    tokens = sum(count for reply in replies for at, count in reply if at > start)
    return tokens / (end - start)
