"""A store of block ids alone, which ranks and drops its records as the real one does."""

import math
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rorqual.store.catalog.limits import LOW_WATER
from rorqual.store.catalog.policy import ReuseStatistics, likeliest_reused
from rorqual.tools.traces.timeline import Timeline

_RECORD_TOKENS = 4096


@dataclass(eq=False, slots=True)
class _Record:
    space: int
    blocks: Sequence[int]
    depth: int  # Blocks in the chain before it.
    parent: "_Record | None"
    uses: int = 0
    used: float = 0  # By a request that finished.
    renewed: float = 0
    rank: float = 0


class BlockStore:
    """A simulated store. Its times are those of the simulation, and never go back."""

    def __init__(
        self, block_tokens: int, room_tokens: float = math.inf, retention: float = math.inf
    ) -> None:
        self.record_blocks = max(_RECORD_TOKENS // block_tokens, 1)
        self.held = self.most_held = 0  # Blocks.
        self._room, self._retention = room_tokens / block_tokens, retention
        self._reuse_statistics = ReuseStatistics()
        self._spaces: dict[int, dict[int, _Record]] = defaultdict(dict)
        self._records: OrderedDict[_Record, None] = OrderedDict()  # The next to expire is first.

    def find(self, now: float, space: int, blocks: Sequence[int]) -> int:
        """Count the leading blocks that it has."""
        records = self._records
        while records and (oldest := next(iter(records))).renewed + self._retention < now:
            self._drop(oldest)
        held = self._spaces[space]
        return bisect_left(blocks, True, key=lambda block: block not in held)

    def save(self, now: float, space: int, blocks: Sequence[int], reused: int | None) -> None:
        """Save blocks. `reused` is how many the request hit, or None while it is still running."""
        if not (blocks and self._room and self._retention):
            return
        held, found = self._spaces[space], self.find(now, space, blocks)
        rank = now if reused is None else now + self._head_start(now, held, blocks, reused)
        last = held[blocks[found - 1]] if found else None
        for depth in range(found, len(blocks), self.record_blocks):
            last = _Record(space, blocks[depth : depth + self.record_blocks], depth, last)
            held.update(dict.fromkeys(last.blocks, last))
            self._records[last] = None
        self.held += len(blocks) - found
        for record in _chain(last):
            rank = record.rank = max(rank, record.rank)
            record.renewed = now
            self._records.move_to_end(record)
            if reused is not None:
                record.uses, record.used = record.uses + 1, now
        if self.held > self._room:
            self._collect()
        self.most_held = max(self.most_held, self.held)

    def _head_start(
        self, now: float, held: dict[int, _Record], blocks: Sequence[int], reused: int
    ) -> float:
        reused = min(reused, len(blocks))
        last = held.get(blocks[reused - 1]) if reused else None
        uses, gap = (last.uses, now - last.used) if last and last.uses else (0, 0.0)
        return likeliest_reused(self._reuse_statistics.observe(reused / len(blocks), uses, gap))

    def _collect(self) -> None:
        for record in sorted(self._records, key=lambda each: (each.rank, -each.depth)):
            if self.held <= self._room * LOW_WATER:
                break
            self._drop(record)

    def _drop(self, record: _Record) -> None:
        del self._records[record]
        self.held -= len(record.blocks)
        held = self._spaces[record.space]
        for block in record.blocks:
            held.pop(block, None)
        record.blocks = ()


def _chain(record: _Record | None) -> Iterator[_Record]:
    """Walk a chain from its end. It may have gaps if the trace's ids are not of whole prefixes."""
    while record and record.blocks:
        yield record
        record = record.parent


def hits(timeline: Timeline, store: BlockStore) -> list[int]:
    """Give the tokens that each request would find, if all were computed as they came."""
    found = []
    for each in timeline.arrivals:
        whole = each.input_tokens // timeline.block_tokens
        reused = min(store.find(each.seconds, each.space, each.blocks), whole)
        store.save(each.seconds, each.space, each.blocks, reused)
        found.append(min(reused * timeline.block_tokens, each.input_tokens - 1))
    return found
