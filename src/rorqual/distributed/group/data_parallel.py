"""Chooses a request's rank, which keeps its KV and runs its attention."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rorqual.core.request import Request
from rorqual.distributed.index.local import LocalIndex
from rorqual.distributed.index.prefix import Key, Prefixes

_WORTH_SHARING = 64  # Tokens. A shorter prefix, such as a template's, must not herd requests.


@dataclass(eq=False)
class Assignment:
    """A running request's rank."""

    rank: int
    source: int | None  # A rank from which to bring the request's KV first.
    tokens: int
    pending: set[bytes]  # Prefixes that it has yet to compute.


class DataParallelRouter:
    """Evens out the ranks' streams: they step together, so the busiest sets everybody's pace."""

    def __init__(self, world_size: int) -> None:
        self._running: list[set[Assignment]] = [set() for _ in range(world_size)]
        self._index, self._secret = LocalIndex(), os.urandom(32)

    @property
    def busy(self) -> bool:
        return any(self._running)

    @contextmanager
    def route(
        self, request: Request, output: Sequence[int], home: int | None = None
    ) -> Iterator[Assignment]:
        """Assign a request to a rank, or to `home`, for as long as it runs.

        `output` may grow meanwhile. Clear `pending` once the prompt is computed.
        """
        prefixes, tokens = self._prefixes(request, output), len(request.prompt) + len(output)
        held = self._held(sought := [] if request.score_prompt else prefixes.sought())
        longest = {key for length, key in sought if length == max(held)}
        rank = self._choose(held, longest) if home is None else home
        source = held.index(max(held)) if max(held) > held[rank] else None
        if source is None:  # It may be only on its way to this rank, for an earlier request.
            source = next((a.source for a in self._running[rank] if longest & a.pending), None)

        noted = prefixes.noted(0, tokens - 1)
        self._index.note(noted, str(rank), 0)
        assignment = Assignment(rank, source, tokens, {key for at, key in noted if at > held[rank]})
        self._running[rank].add(assignment)
        try:
            yield assignment
        finally:
            self._running[rank].remove(assignment)
            prefixes.continue_with(output)
            computed = len(request.prompt) + len(output) - 1
            self._index.note(prefixes.noted(tokens, computed), str(rank), 0)

    def holder(self, request: Request) -> int:
        """Find the rank that was given the longest of a request's prefixes."""
        held = self._held(self._prefixes(request, request.output).sought())
        return held.index(max(held))

    def _prefixes(self, request: Request, output: Sequence[int]) -> Prefixes:
        prefixes = Prefixes(request, "", self._secret)
        prefixes.continue_with(output)
        return prefixes

    def _held(self, sought: Sequence[Key]) -> list[int]:
        found = self._index.find(sought, 0)
        return [found[n].tokens if n in found else 0 for n in map(str, range(len(self._running)))]

    def _choose(self, held: list[int], longest: set[bytes]) -> int:
        def crowding(rank: int) -> tuple[int, int, int]:
            running = self._running[rank]
            return len(running), -held[rank], sum(each.tokens for each in running)

        ranks = sorted(range(len(held)), key=crowding)
        least, holder = ranks[0], max(ranks, key=held.__getitem__)
        if held[holder] - held[least] < _WORTH_SHARING:
            return least
        # What is still to be computed cannot be brought, and a copy is worth more than one stream.
        computing = any(longest & each.pending for each in self._running[holder])
        nearly_even = len(self._running[holder]) <= len(self._running[least]) + 1
        return holder if computing or nearly_even else least
