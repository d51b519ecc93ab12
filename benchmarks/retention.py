"""Replay traces' block ids through the store, and report the hit rate against its size."""

import argparse
import logging
import math
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from benchmarks.memory_tier import MemoryTier
from benchmarks.report import Figure, Row, markdown
from benchmarks.tools import progress
from rorqual.core.errors import RorqualError
from rorqual.core.options import StoreOptions
from rorqual.store.catalog import Catalog
from rorqual.store.catalog.policy import Policy, Use, likeliest_reused
from rorqual.store.faults import Faults
from rorqual.store.keys import KEY_BYTES, Chain, tenant_id
from rorqual.store.tier_io import TierIo
from rorqual.tools.traces import read_trace
from rorqual.tools.traces.timeline import CONVERSATION_SECONDS


def least_recently_used(use: Use) -> float:
    return 0.0


POLICIES: dict[str, Policy] = {
    "lru": least_recently_used,
    "ours": likeliest_reused,
    "share": lambda use: 2 * use.usual_gap * use.hit_share,
    "uses": lambda use: use.usual_gap * math.log1p(use.uses) * (use.hit_share > 0.5),
}
BLOCK_BYTES = 256  # Enough for headers to be a small part of the store.
RECORD_TOKENS = 4096


class Arrival(NamedTuple):
    seconds: float
    chain: Chain


class Workload(NamedTuple):
    arrivals: Sequence[Arrival]
    block_tokens: int
    input_tokens: int
    distinct_blocks: int
    ceiling: float  # The share of input tokens in leading blocks that were seen before.


def load(path: Path, half: str = "all") -> Workload:
    """Its halves are the odd and even lines, if those are conversations, or else early and late."""

    @cache
    def key(conversation: int | None, block: int) -> bytes:
        return blake3(f"{conversation} {block}".encode()).digest(KEY_BYTES)

    tenant, requests = tenant_id("trace"), []
    for each in read_trace(path):
        keys = [key(each.conversation, block) for block in each.blocks]
        requests.append((each._replace(blocks=()), Chain(tenant, keys)))
    if not requests:
        raise RorqualError(f"{path} holds no requests")
    if half != "all":
        requests = [
            (each, chain)
            for i, (each, chain) in enumerate(requests)
            if (each.conversation % 2 if each.conversation else i < len(requests) // 2)
            == (half == "first")
        ]
    seen, hits = set(), 0
    for _, chain in requests:
        hits += next((i for i, k in enumerate(chain.keys) if k not in seen), len(chain.keys))
        seen.update(chain.keys)
    arrivals = [
        Arrival(each.seconds + CONVERSATION_SECONDS * (each.conversation or 0), chain)
        for each, chain in requests
    ]
    arrivals.sort(key=lambda arrival: arrival.seconds)
    block, total = requests[0][0].block_tokens, sum(each.input_tokens for each, _ in requests)
    return Workload(arrivals, block, total, len(seen), hits * block / total)


def replay(workload: Workload, policy: Policy, share: float | None) -> float:
    """The hit rate of a store with room for this share of the distinct blocks, or for all."""
    now = start = time.time()
    size = share and int(share * workload.distinct_blocks * (BLOCK_BYTES + KEY_BYTES))
    tier, faults = MemoryTier(), Faults("replay")
    catalog = Catalog(
        tier,
        faults,
        size=size or sys.maxsize,
        daily_writes=None,
        policy=policy,
        clock=lambda: now,
        background=False,
    )
    segment, retention = max(RECORD_TOKENS // workload.block_tokens, 1), StoreOptions().retention
    hits = 0
    with closing(TierIo(tier, catalog, faults)) as tier_io:
        for seconds, chain in workload.arrivals:
            now = start + seconds
            catalog.maintain()
            extents = tier_io.find(chain, segment)
            hits += (reused := extents[-1].end if extents else 0)
            tier_io.save(chain, segment, _blank, retention, reused)
            catalog.maintain()
    return hits * workload.block_tokens / workload.input_tokens


def _blank(first: int, end: int) -> list[bytes]:
    return [bytes((end - first) * BLOCK_BYTES)]


def main() -> None:
    def percent(text: str) -> float | None:
        if text != "all" and not 0 < float(text) < math.inf:
            raise ValueError(text)
        return None if text == "all" else float(text) / 100

    parser = argparse.ArgumentParser("python -m benchmarks.retention", description=__doc__)
    add = parser.add_argument
    add("traces", nargs="+", type=Path, metavar="TRACE", help="in the Mooncake or WEKA format")
    sizes = [0.02, 0.05, 0.1, 0.2, 0.4, None]
    add("--sizes", nargs="+", type=percent, default=sizes, help="%% of the distinct blocks, or all")
    add("--policies", nargs="+", choices=POLICIES, default=["lru", "ours"])
    add("--half", choices=["all", "first", "second"], default="all", help=load.__doc__)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # A small store refuses the ends of long chains.
    for path in arguments.traces:
        workload, rows = load(path, arguments.half), list[Row]()
        tokens = workload.distinct_blocks * workload.block_tokens
        for share in arguments.sizes:
            room = f"{share:.0%} ({share * tokens / 1e6:.1f}M tokens)" if share else "all"
            progress(f"Replaying {path.name} with room for {room}")
            rates = {name: replay(workload, POLICIES[name], share) for name in arguments.policies}
            rows.append({"Room": room} | {n: Figure(rate, ".1%") for n, rate in rates.items()})
        print(markdown(path.name, f"The ceiling is {workload.ceiling:.1%}.", rows), flush=True)


if __name__ == "__main__":
    try:
        main()
    except RorqualError as error:
        sys.exit(str(error))
