"""Thinning drops the snapshots of a conversation's earlier turns, from memory and from the store.

A turn's snapshots serve the next turn, and then its retries and edits. So they go when a request
that is two turns further has ended. An engine thins only what it has taken since its start; the
store's retention ends the rest.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from rorqual.core.request import Scope
from rorqual.engine.cache.kind import SnapshotKind
from rorqual.engine.cache.state import ModelState
from rorqual.engine.sequence import Sequence
from rorqual.store.store import Store, Write

_MOST_TURNS = 1024
_TAIL = 16  # Tokens.
_RESPELLED = 8  # The tokens at a prompt's end that the next prompt may not have.


class _Prefix(NamedTuple):
    """The first tokens of a prompt, in a few bytes."""

    length: int
    tail: list[int]
    digest: int

    @classmethod
    def of(cls, tokens: list[int], length: int) -> Self:
        return cls(length, tokens[max(length - _TAIL, 0) : length], hash(tuple(tokens[:length])))

    def begins(self, tokens: list[int]) -> bool:
        ends_alike = tokens[self.length - len(self.tail) : self.length] == self.tail
        return ends_alike and hash(tuple(tokens[: self.length])) == self.digest


class _Block(NamedTuple):
    """One block of a snapshot, in memory and in the store."""

    kind: SnapshotKind
    place: int  # Its index.
    tail: list[int]  # The last tokens of its page, which tell it from that of another branch.
    page: int
    block: int
    writes: list[Write]
    offset: int  # Within those writes.


@dataclass(eq=False, slots=True)
class _Turn:
    scope: Scope
    prompt: _Prefix
    stable: _Prefix
    blocks: list[_Block] = field(default_factory=list)

    @property
    def progress(self) -> tuple[int, int]:
        return self.stable.length, self.prompt.length

    def leads_to(self, later: "_Turn", tokens: list[int]) -> bool:
        if self.scope != later.scope or self.progress >= later.progress:
            return False
        # After a new message from the user, a template may drop the reasoning since the last.
        kept = self.stable if self.stable.length < later.stable.length else self.prompt
        return kept.begins(tokens)


class Thinning:
    def __init__(self, state: ModelState, store: Store) -> None:
        self._state, self._store = state, store
        self._turns = deque[_Turn](maxlen=_MOST_TURNS)
        self._running = WeakKeyDictionary[Sequence, _Turn]()

    def note(
        self, kind: SnapshotKind, sequence: Sequence, blocks: range, writes: list[Write]
    ) -> None:
        """Note a snapshot of a running sequence. `writes` is filled once it is being saved."""
        pages = self._state.context.tables[sequence].pages
        self._turn_of(sequence).blocks += [
            _Block(kind, i, self._tail(sequence, i), pages[i], block, writes, i - blocks.start)
            for i, block in kind.held(sequence, blocks).items()
        ]

    def thin(self, sequence: Sequence) -> None:
        """Drop what a sequence that has just finished has made stale."""
        own = self._turn_of(sequence)
        earlier = [turn for turn in self._turns if turn.leads_to(own, sequence.tokens)]
        last = max((turn.progress for turn in earlier), default=None)
        stale = [turn for turn in earlier if turn.progress != last]
        forks = self._places(lambda kind: [*kind.forks(sequence), sequence.request.shared_prefix])
        lasting = forks | self._places(lambda k: range(k.interval, sequence.length + 1, k.interval))
        size, stable = self._state.prefix_cache.page_tokens, own.stable.length
        needed = self._places(lambda _: [sequence.cached or 0, stable, stable - size])
        needed |= {b[:2] for turn in (own, *earlier) if turn not in stale for b in turn.blocks}

        own.blocks = [block for block in own.blocks if block[:2] not in forks]
        for block in (each for turn in stale for each in turn.blocks):
            on_path = block.tail == self._tail(sequence, block.place)
            if not on_path or not (block[:2] in lasting or block[:2] in needed):
                self._drop(block)
            elif block[:2] not in lasting:
                own.blocks.append(block)
        for turn in stale:
            self._turns.remove(turn)

    def erase(self, selects: Callable[[str], bool]) -> None:
        for turn in [turn for turn in self._turns if selects(turn.scope.tenant)]:
            self._turns.remove(turn)

    def _turn_of(self, sequence: Sequence) -> _Turn:
        if sequence not in self._running:
            request, tokens = sequence.request, sequence.tokens
            prompt = _Prefix.of(tokens, max(len(request.prompt) - _RESPELLED, 1))
            known = request.stable_prefix and request.stable_prefix < prompt.length
            stable = _Prefix.of(tokens, request.stable_prefix or 0) if known else prompt
            self._running[sequence] = _Turn(request.scope, prompt, stable)
            self._turns.append(self._running[sequence])
        return self._running[sequence]

    def _tail(self, sequence: Sequence, page: int) -> list[int]:
        end = (page + 1) * self._state.prefix_cache.page_tokens
        return sequence.tokens[max(end - _TAIL, 0) : end]

    def _places(self, ends: Callable[[SnapshotKind], Iterable[int]]) -> set[tuple[object, ...]]:
        """Give the blocks of each kind's snapshots at these positions."""
        kinds = self._state.snapshot_kinds
        return {(kind, i) for kind in kinds for end in ends(kind) for i in kind.blocks_at(end)}

    def _drop(self, block: _Block) -> None:
        if block.kind.pool.of(block.page) == block.block:
            block.kind.pool.forget(block.page)
        self._store.delete(block.writes, block.offset)
