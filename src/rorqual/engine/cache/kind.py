"""The interface of a kind of state: one sort of thing that a model keeps about earlier tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from rorqual.backends.step import Chunk, Part, Step
from rorqual.engine.cache.block_pool import NONE, BlockPool, SnapshotPool
from rorqual.engine.cache.prefix_cache import PrefixHit
from rorqual.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Resume:
    """Where a kind lets a sequence begin to compute. A kind may add what it found there."""

    position: int
    goal: int  # Where it would begin if the kind had kept everything.


class StateKind:
    """A kind of state, as the cache manager drives it. The defaults suit one that needs nothing.

    Full-context pages form the prefix tree, and every other kind is found through those pages. A
    kind with no pool lies inside them, as a drafter's context does. One with a pool of its own is a
    `SnapshotKind`, unless it is those pages.
    """

    part: ClassVar[Part]  # Its name to the back end and the store, which move it as opaque bytes.
    optional: ClassVar[bool] = False  # A page may lack it, which costs speed and changes no bit.
    pool: BlockPool | None = None

    # Questions, which change nothing.

    def find(self, sequence: Sequence, prefix: PrefixHit, latest: int) -> Resume:
        """Find the best place to begin within a cached prefix, at `latest` or before."""
        return Resume(latest, latest)

    def blocks_to_begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume) -> int:
        """Count the blocks that `begin` would take from those available in its pool."""
        return 0

    def has_room(self, sequence: Sequence) -> bool:
        """Say whether a running sequence's least chunk can be computed."""
        return True

    def describe(self, sequence: Sequence, chunk: Chunk) -> None:
        """Tell the back end, in a chunk of the sequence, where its state lies."""

    # Commands.

    def begin(self, sequence: Sequence, prefix: PrefixHit, resume: Resume, step: Step) -> None:
        """Take the sequence on. Copies that it needs first go into the step."""

    def reserve(self, sequence: Sequence, end: int, spare: int) -> int:
        """Make room for the tokens before `end`, leaving `spare` blocks. Return how far it got."""
        return end

    def branch(self, sequence: Sequence, position: int) -> None:
        """Note that another sequence will want to begin at this position of this one."""

    def commit(self, sequence: Sequence) -> list[range]:
        """Make the state of the tokens before `sequence.committed` final, and findable.

        It is called when a step is planned and when its results are in. Whatever the step wrote
        beyond `sequence.computed`, for rejected drafts, is rolled back. State that
        lies at its token's position needs nothing for that, since the next step overwrites it.
        After a void sample, the last committed token is computed again, and must leave no trace.

        Return the runs of blocks that are now worth saving. They stay held until `trim`.
        """
        return []

    def trim(self, sequence: Sequence) -> None:
        """Let go of what the sequence will not read again."""

    def snapshot(self, sequence: Sequence) -> list[range]:
        """Keep what a leaving sequence would resume from, and return the blocks worth saving."""
        return []

    def release(self, sequence: Sequence) -> None:
        """Let go of all that the sequence holds."""


class SnapshotKind(StateKind):
    """A kind that is cached only at some positions, in blocks that hang from the prefix's pages.

    A block has the index of its page. These calls let the connector move any such kind.
    """

    pool: SnapshotPool
    interval: int  # Tokens between the snapshots that last.

    def blocks_at(self, end: int) -> range:
        """Give the indices of the blocks that make up a snapshot at this position."""
        raise NotImplementedError

    def first_needed(self, position: int) -> int:
        """Give the first of those that a token at this position cannot do without."""
        raise NotImplementedError

    def cached(self, pages: list[int], indices: Iterable[int]) -> dict[int, int]:
        """Find those blocks that are in memory for a prefix's pages, by their indices."""
        found = {index: self.pool.of(pages[index]) for index in indices if index < len(pages)}
        return {index: block for index, block in found.items() if block != NONE}

    def last_snapshot(self, pages: list[int]) -> dict[int, int]:
        """Find the blocks in memory from which to resume after these full pages."""
        raise NotImplementedError

    def serves(self, pages: list[int]) -> bool:
        """Say whether those blocks are as good as any that could be taken there."""
        raise NotImplementedError

    def forks(self, sequence: Sequence) -> Iterable[int]:
        """Give where a running sequence takes snapshots for other conversations."""
        raise NotImplementedError

    def held(self, sequence: Sequence, indices: Iterable[int]) -> dict[int, int]:
        """Give a running sequence's own blocks, by their indices."""
        raise NotImplementedError

    def adopt(self, pages: list[int], blocks: Mapping[int, int], end: int) -> None:
        """Cache blocks that were filled from elsewhere, as part of the snapshot at `end`."""
        raise NotImplementedError
