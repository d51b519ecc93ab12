"""CPU affinity: which of a machine's cores each of its ranks takes."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Core = Sequence[int]  # Its hardware threads.


class Affinity(NamedTuple):
    cpus: tuple[int, ...]  # Empty if it is not pinned.
    threads: int


def assign_cores(nodes: Sequence[Sequence[Core]], ranks: int, threads: int) -> list[Affinity]:
    """Share out the cores, and the `threads` like them. No rank has parts of two NUMA nodes."""
    if ranks > (cores := sum(map(len, nodes))):
        return [Affinity((), max(threads // ranks, 1))] * ranks
    if ranks < len(nodes):
        shares = [[core for node in own for core in node] for own in _split(nodes, ranks)]
    else:
        counts = [1] * len(nodes)
        for _ in range(ranks - len(nodes)):
            counts[max(range(len(nodes)), key=lambda n: len(nodes[n]) / (counts[n] + 1))] += 1
        shares = [s for node, count in zip(nodes, counts, strict=True) for s in _split(node, count)]
    return [
        Affinity(
            tuple(cpu for core in share for cpu in core), max(len(share) * threads // cores, 1)
        )
        for share in shares
    ]


def _split(items: Sequence[T], count: int) -> list[list[T]]:
    size = len(items)
    return [list(items[size * i // count : size * (i + 1) // count]) for i in range(count)]
