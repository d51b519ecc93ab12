"""The kinds of state that cover every token: KV pages, and a drafter's context within them."""

from dataclasses import dataclass

from rorqual.backends.step import Chunk, Step
from rorqual.engine.cache.kind import Resume, StateKind
from rorqual.engine.cache.prefix_cache import PrefixCache, PrefixHit
from rorqual.engine.sequence import Sequence


@dataclass(slots=True)
class BlockTable:
    """A running sequence's pages, from its first token."""

    pages: list[int]
    published: int  # Tokens that others can find. It exceeds `computed` while a kind catches up.
    frozen: tuple[int, ...] = ()  # The copy that its chunks share, until the pages change.


class FullContext(StateKind):
    """Pages of KV for layers that attend to the whole context. They are the prefix cache.

    A sequence has pages for all its known tokens from the start, so it is admitted only if it fits.
    """

    part = "kv"
    pool: PrefixCache

    def __init__(self, pool: PrefixCache) -> None:
        self.pool = pool
        self.tables: dict[Sequence, BlockTable] = {}

    def blocks_to_begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume) -> int:
        return self._missing(sequence, prefix.shared) + self.pool.count_idle(prefix.shared)

    def has_room(self, sequence: Sequence) -> bool:
        return len(self.tables[sequence].pages) * self.pool.page_tokens >= len(sequence.tokens)

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        table = self.tables[sequence]
        if len(table.frozen) != len(table.pages):
            table.frozen = tuple(table.pages)
        chunk.pages, chunk.kept = table.frozen, table.published

    def begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume, step: Step) -> None:
        self.pool.hold(prefix.shared)
        fresh = [self.pool.allocate() for _ in range(self._missing(sequence, prefix.shared))]
        if prefix.copy_source is not None:
            # Even if it has just been evicted: copies come before all of a step's writes.
            step.copies.append((prefix.copy_source, fresh[0]))
        self.tables[sequence] = BlockTable(prefix.shared + fresh, prefix.length)

    def reserve(self, sequence: Sequence, end: int, spare: int) -> int:
        pages, size, length = (
            self.tables[sequence].pages,
            self.pool.page_tokens,
            len(sequence.tokens),
        )
        if end <= length <= len(pages) * size:
            return end
        while len(pages) * size < max(end, length) and self.pool.available() > spare:
            pages.append(self.pool.allocate())
        return min(end, len(pages) * size) if len(pages) * size >= length else sequence.computed

    def commit(self, sequence: Sequence) -> list[range]:
        table, size = self.tables[sequence], self.pool.page_tokens
        start, end = table.published, sequence.committed
        if start >= end:
            return []
        self.pool.publish(sequence.request.scope, table.pages, sequence.tokens, start, end)
        table.published = end
        if end // size == start // size:
            return []
        filled = slice(start // size, end // size)
        if table.frozen[filled] != tuple(table.pages[filled]):  # A twin has taken a page's place.
            table.frozen = ()
        return [range(end // size)]

    def snapshot(self, sequence: Sequence) -> list[range]:
        return [range(self.tables[sequence].published // self.pool.page_tokens)]

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.tables.pop(sequence).pages)

    def _missing(self, sequence: Sequence, pages: list[int]) -> int:
        return -(-sequence.length // self.pool.page_tokens) - len(pages)


class DraftContext(StateKind):
    """What a drafter keeps of each token. It lies in the KV pages, and is stored beside them."""

    part = "draft"
    optional = True
