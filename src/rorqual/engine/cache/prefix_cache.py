"""The prefix cache: the pool of full-context KV pages, in which prefixes are found.

Published pages form a tree for each scope: a page's parent holds the tokens just before it. Full
pages are shared. A page that matches only in part is copied, so a hit is exact to the token.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rorqual.core.request import Scope
from rorqual.engine.cache.block_pool import BlockPool

Tokens = tuple[int, ...]
Parent = int | Scope  # A page, or the scope at the root.


@dataclass(frozen=True, slots=True)
class PrefixHit:
    """The longest prefix of some tokens that is in the cache."""

    length: int  # In tokens.
    shared: list[int]  # Full pages.
    copy_source: int | None  # For copy-on-write: a page that starts with the rest, if any.


class PrefixCache(BlockPool):
    def __init__(self, capacity: int, page_tokens: int) -> None:
        super().__init__(capacity)
        self.page_tokens = page_tokens
        self.on_discard: list[Callable[[int], None]] = []  # Each is told of a page that goes.
        self._places: dict[int, tuple[Parent, Tokens]] = {}
        # Sorted, so that the longest common prefix with any tokens lies next to their own place.
        self._children: dict[Parent, list[tuple[Tokens, int]]] = {}

    def match(self, scope: Scope, tokens: Sequence[int], limit: int) -> PrefixHit:
        """The longest cached prefix of `tokens[:limit]`."""
        shared: list[int] = []
        while True:
            start = len(shared) * self.page_tokens
            wanted = tuple(tokens[start : min(start + self.page_tokens, limit)])
            length, page = self._closest(shared[-1] if shared else scope, wanted)
            if page is None or length < self.page_tokens:
                return PrefixHit(start + length, shared, page)
            shared.append(page)

    def publish(
        self, scope: Scope, pages: list[int], tokens: Sequence[int], start: int, end: int
    ) -> None:
        """Make `tokens[start:end]` findable in the held `pages`, which start with the sequence.

        A full page that is already cached has the same bits, so it replaces its twin in `pages`.
        """
        size = self.page_tokens
        index, first = start // size, start - start % size
        while first < end:
            held = tuple(tokens[first : first + size if first + size < end else end])
            pages[index] = self._link(pages[index - 1] if index else scope, pages[index], held)
            index, first = index + 1, first + size

    def release(self, blocks: Iterable[int]) -> None:
        """Let go of a sequence's pages. The last goes first, so that eviction takes only leaves."""
        super().release(list(blocks)[::-1])

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Drop every page of the selected tenants. One that is still held is freed on release."""
        roots = [root for root in self._children if isinstance(root, Scope)]
        pages = [page for root in roots if selects(root.tenant) for _, page in self._children[root]]
        for page in pages:  # The list grows by each page's children.
            pages += [child for _, child in self._children.get(page, ())]
        for page in reversed(pages):
            if page in self._idle:
                self._discard(page)
            else:
                self._unlist(page)

    def _is_worth_keeping(self, block: int) -> bool:
        return block in self._places and not self._is_redundant(block)

    def _unlist(self, block: int) -> None:
        self._unlink(block)
        for tell in self.on_discard:
            tell(block)

    def _link(self, parent: Parent, page: int, tokens: Tokens) -> int:
        siblings = self._children.get(parent, [])
        if len(siblings) == 1 and siblings[0][1] == page:  # A stream's last page has grown.
            siblings[0], self._places[page] = (tokens, page), (parent, tokens)
            return page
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
