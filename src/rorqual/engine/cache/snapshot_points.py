"""Where snapshots are taken: at intervals, and where later prompts are likely to branch off.

A snapshot can be worth thousands of tokens of KV, so each must earn its place. Those at intervals
and at forks last. Those at the ends of a turn are thinned out once the conversation has moved on.
"""

from dataclasses import dataclass, field
from typing import Self

from rorqual.core.request import Request

_LEAST_PAGES, _MOST_PAGES = 32, 256  # Of an interval.


def snapshot_interval(snapshot_bytes: int, page_bytes: int, page_tokens: int) -> int:
    """Give the tokens between lasting snapshots, so that they take at most 2/3 of what KV does."""
    pages = 1 << (3 * snapshot_bytes // (2 * page_bytes)).bit_length()
    return min(max(pages, _LEAST_PAGES), _MOST_PAGES) * page_tokens


def slack(page_tokens: int) -> int:
    """Give how far a hit may fall short, before one more snapshot is worth taking or loading."""
    return 2 * page_tokens


@dataclass(slots=True)
class SnapshotPoints:
    """The ends of the pages at which one sequence takes snapshots of its prompt."""

    page_tokens: int
    start: int  # Where it began, which therefore has one.
    forks: set[int] = field(default_factory=set)  # Other conversations branch off here.
    turns: set[int] = field(default_factory=set)  # Its own next prompt may.

    @classmethod
    def of(cls, request: Request, matched: int, start: int, page_tokens: int) -> Self:
        """Choose the points of a request whose first `matched` tokens were in the prefix cache."""
        points, end = cls(page_tokens, start), len(request.prompt)
        points._add(points.forks, request.shared_prefix, 0)
        if matched < end - page_tokens // 2:
            points.add_fork(matched)
        points._add(points.turns, request.stable_prefix or 0, 0)
        # The next prompt often spells the last few tokens otherwise, such as an opened <think>.
        points._add(points.turns, end, page_tokens // 2)
        return points

    def __contains__(self, position: int) -> bool:
        return position in self.forks or position in self.turns

    def add_fork(self, position: int) -> None:
        """Add a point where two prompts part, with a margin, since a third may do so earlier."""
        self._add(self.forks, position, self.page_tokens // 2)

    def _add(self, points: set[int], position: int, margin: int) -> None:
        latest, size = position - margin, self.page_tokens
        others = (self.start, *self.forks, *self.turns)
        if latest > self.start and not any(position - slack(size) < p <= latest for p in others):
            points.add(latest // size * size)
