"""What is timed, for every engine alike."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """With `generated` tokens, only their generation is timed; without, only the prompt."""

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
