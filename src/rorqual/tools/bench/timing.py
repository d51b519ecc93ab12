"""Timing a workload through the engine, and the operations of its steps."""

import asyncio
import random
import secrets
import time
from collections import defaultdict
from itertools import pairwise

from rorqual.backends.cpu import CpuBackend
from rorqual.backends.step import Chunk, LogitsRequest, Step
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

    def step(streams: range, start: int, end: int) -> Step:
        count = end - start
        tokens = [random.choices(range(vocab_size), k=count) for _ in streams]
        owned = [list(range(s * pages, (s + 1) * pages)) for s in streams]
        reads = [LogitsRequest((i + 1) * count - 1, _GREEDY) for i in range(len(streams))]
        # Window pages are too few to have one each, so they go round.
        windows = [[page % max(limits.window_pages, 1) for page in own] for own in owned]
        chunks = zip(tokens, owned, windows, strict=True)
        return Step([Chunk(t, start, p, w) for t, p, w in chunks], reads)

    everyone = range(workload.streams)
    cuts = [*range(0, workload.prompt, limits.step_tokens), workload.prompt]
    timed = [
        backend.profile(step(range(s, s + 1), *cut)) for s in everyone for cut in pairwise(cuts)
    ]
    if workload.generated:
        positions = range(workload.prompt, workload.prompt + workload.generated)
        timed = [backend.profile(step(everyone, at, at + 1)) for at in positions]
    seconds: dict[str, float] = defaultdict(float)
    for name, spent in (item for each in timed for item in each.items()):
        seconds[name] += spent / (workload.streams * (workload.generated or workload.prompt))
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
