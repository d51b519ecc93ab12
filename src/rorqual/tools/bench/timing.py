"""Timing a workload through the engine, and the operations of its steps."""

import asyncio
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from rorqual.backends.cpu import CpuBackend
from rorqual.backends.step import Chunk, Limits, LogitsRequest, Step
from rorqual.core.events import Token
from rorqual.core.request import Request, Sampling, Scope
from rorqual.core.service import Service
from rorqual.tools.bench.workloads import Arrivals, Workload, generation_speed

_GREEDY = Sampling(temperature=0)


def speed(service: Service, workload: Workload) -> float:
    """Measure tokens a second in one run, on random tokens that miss the cache."""

    async def stream() -> Arrivals:
        request = Request(
            id="bench",
            prompt=random.choices(range(service.info.vocab_size), k=workload.prompt),
            sampling=_GREEDY,
            max_tokens=workload.generated + 1,  # The first comes with the prompt.
            scope=Scope(salt=secrets.token_hex()),
        )
        events = service.generate(request)
        return [(time.perf_counter(), 1) async for event in events if isinstance(event, Token)]

    async def run() -> list[Arrivals]:
        return await asyncio.gather(*(stream() for _ in range(workload.streams)))

    began = time.perf_counter()
    replies = asyncio.run(run())
    if workload.generated:
        return generation_speed(replies)
    return workload.prompt / (replies[0][0][0] - began)


def profile(backend: CpuBackend, vocab_size: int, workload: Workload) -> dict[str, float]:
    """Measure each kind of operation's seconds for one timed token, the slowest first."""
    limits = backend.limits
    pages = (workload.prompt + workload.generated) // limits.page_tokens + 1

    def chunks(stream: int, start: int, count: int, size: int) -> Iterator[Chunk]:
        own = range(stream * pages, (stream + 1) * pages)
        return in_chunks(random.choices(range(vocab_size), k=count), size, own, limits, start)

    def run(*batch: Chunk) -> dict[str, float]:
        ends = accumulate(len(each.tokens) for each in batch)
        return backend.profile(Step([*batch], [LogitsRequest(end - 1, _GREEDY) for end in ends]))

    everyone = range(workload.streams)
    timed = [
        run(each) for s in everyone for each in chunks(s, 0, workload.prompt, limits.step_tokens)
    ]
    if workload.generated:
        replies = (chunks(s, workload.prompt, workload.generated, 1) for s in everyone)
        timed = [run(*batch) for batch in zip(*replies, strict=True)]
    seconds: dict[str, float] = defaultdict(float)
    for name, spent in (item for each in timed for item in each.items()):
        seconds[name] += spent / (workload.streams * (workload.generated or workload.prompt))
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def in_chunks(
    tokens: Sequence[int], size: int, pages: range, limits: Limits, start: int = 0
) -> Iterator[Chunk]:
    """Cut a sequence's tokens, from position `start` on, into chunks for bare steps."""
    # Window pages are too few to have one each, so they go round.
    windows = [page % max(limits.window_pages, 1) for page in pages]
    for at in range(0, len(tokens), size):
        yield Chunk(tokens[at : at + size], start + at, [*pages], windows)
