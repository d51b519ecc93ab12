"""The pool of KV pages, which is also the prefix cache.

Published pages form a tree for each scope: a page's parent holds the tokens just before it. Full
pages are shared. A page that matches only in part is copied, so a hit is exact to the token.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rorqual.request import Scope

Tokens = tuple[int, ...]
Parent = int | Scope  # A page, or the scope at the root.


@dataclass(frozen=True, slots=True)
class Match:
    length: int  # In tokens.
    shared: list[int]  # Full pages.
    donor: int | None  # The page that starts with the remaining tokens, if any remain.


class PagePool:
    def __init__(self, capacity: int, page_tokens: int) -> None:
        self.capacity = capacity
        self.page_tokens = page_tokens
        self.discarded: Callable[[int], None] = lambda page: None
        self._untouched = 0  # Pages from here up have never been used, and take no memory yet.
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unheld, oldest first.
        self._places: dict[int, tuple[Parent, Tokens]] = {}
        # Sorted, so that the longest common prefix with any tokens lies next to their own place.
        self._children: dict[Parent, list[tuple[Tokens, int]]] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def available(self, sparing: Sequence[int] = ()) -> int:
        """How many pages can be allocated, if those in `sparing` are held first."""
        return self.capacity - self.held - sum(page in self._idle for page in sparing)

    def match(self, scope: Scope, tokens: Sequence[int], limit: int) -> Match:
        """The longest cached prefix of `tokens[:limit]`."""
        shared: list[int] = []
        while True:
            start = len(shared) * self.page_tokens
            wanted = tuple(tokens[start : min(start + self.page_tokens, limit)])
            length, page = self._closest(shared[-1] if shared else scope, wanted)
            if page is None or length < self.page_tokens:
                return Match(start + length, shared, page)
            shared.append(page)

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
            self._idle.pop(page, None)

    def allocate(self) -> int:
        """Hold an unpublished page. One must be available."""
        if not self._free and self._untouched < self.capacity:
            self._free.append(self._untouched)
            self._untouched += 1
        elif not self._free:
            self._discard(next(iter(self._idle)))
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def publish(
        self, scope: Scope, pages: list[int], tokens: Sequence[int], start: int, end: int
    ) -> None:
        """Make `tokens[start:end]` findable in the held `pages`, which start with the sequence.

        A full page that is already cached has the same bits, so it replaces its twin in `pages`.
        """
        size = self.page_tokens
        for index in range(start // size, -(-end // size)):
            held = tuple(tokens[index * size : min((index + 1) * size, end)])
            pages[index] = self._link(pages[index - 1] if index else scope, pages[index], held)

    def release(self, pages: Sequence[int]) -> None:
        """Let go of a sequence's pages. The last goes first, so that eviction takes only leaves."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                self._idle[page] = None
                if page not in self._places or self._is_redundant(page):
                    self._discard(page)

    def _link(self, parent: Parent, page: int, tokens: Tokens) -> int:
        self._unlink(page)
        siblings = self._children.setdefault(parent, [])
        at = bisect_left(siblings, (tokens,))
        if len(tokens) == self.page_tokens and at < len(siblings) and siblings[at][0] == tokens:
            twin = siblings[at][1]
            self.hold([twin])
            self.release([page])
            return twin
        at = bisect_left(siblings, (tokens, page))
        siblings.insert(at, (tokens, page))
        self._places[page] = (parent, tokens)
        if at > 0:
            shorter, other = siblings[at - 1]
            if other in self._idle and shorter == tokens[: len(shorter)]:
                self._discard(other)
        return page

    def _closest(self, parent: Parent, tokens: Tokens) -> tuple[int, int | None]:
        siblings = self._children.get(parent, [])
        at = bisect_left(siblings, (tokens,))
        neighbours = siblings[max(at - 1, 0) : at + 1]
        lengths = [(common_prefix(tokens, held), page) for held, page in neighbours]
        length, page = max(lengths, default=(0, 0))
        return length, page if length else None

    def _is_redundant(self, page: int) -> bool:
        """Whether another page starts with all of this one's tokens."""
        parent, tokens = self._places[page]
        siblings = self._children[parent]
        at = bisect_left(siblings, (tokens,))
        return at + 1 < len(siblings) and siblings[at + 1][0][: len(tokens)] == tokens

    def _discard(self, page: int) -> None:
        del self._idle[page]
        self._unlink(page)
        self._free.append(page)
        self.discarded(page)

    def _unlink(self, page: int) -> None:
        if place := self._places.pop(page, None):
            parent, tokens = place
            siblings = self._children[parent]
            del siblings[bisect_left(siblings, (tokens, page))]
            if not siblings:
                del self._children[parent]


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    if a == b:
        return len(a)
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
