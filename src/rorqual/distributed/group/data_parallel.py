"""Which rank is home to a request: it keeps the request's KV and runs its attention."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rorqual.core.request import Request
from rorqual.distributed.index.local import LocalIndex
from rorqual.distributed.index.prefix import Key, Prefixes

_WORTH_SHARING = 64  # Tokens. A shorter prefix, such as a template's, must not herd requests.


@dataclass(eq=False)
class Ticket:
    rank: int
    source: int | None  # A rank from which to bring the request's KV first.
    tokens: int
    coming: set[bytes]  # Prefixes that it has yet to compute.


class DataParallelRouter:
    """Ranks step together, so the one with most streams sets everybody's pace."""

    def __init__(self, width: int) -> None:
        self._tickets: list[set[Ticket]] = [set() for _ in range(width)]
        self._index, self._secret = LocalIndex(), os.urandom(32)

    @property
    def busy(self) -> bool:
        return any(self._tickets)

    @contextmanager
    def deal(
        self, request: Request, output: Sequence[int], home: int | None = None
    ) -> Iterator[Ticket]:
        """`output` may grow meanwhile. Clear the ticket's `coming` once the prompt is computed."""
        prefixes, tokens = self._prefixes(request, output), len(request.prompt) + len(output)
        held = self._held(sought := [] if request.score_prompt else prefixes.sought())
        longest = {key for length, key in sought if length == max(held)}
        rank = self._choose(held, longest) if home is None else home
        source = held.index(max(held)) if max(held) > held[rank] else None
        if source is None:  # It may be only on its way to this rank, for an earlier request.
            source = next((t.source for t in self._tickets[rank] if longest & t.coming), None)

        noted = prefixes.noted(0, tokens - 1)
        self._index.note(noted, str(rank), 0)
        ticket = Ticket(rank, source, tokens, {key for at, key in noted if at > held[rank]})
        self._tickets[rank].add(ticket)
        try:
            yield ticket
        finally:
            self._tickets[rank].remove(ticket)
            prefixes.continue_with(output)
            computed = len(request.prompt) + len(output) - 1
            self._index.note(prefixes.noted(tokens, computed), str(rank), 0)

    def holder(self, request: Request) -> int:
        """The rank that was given the longest of its prefixes."""
        held = self._held(self._prefixes(request, request.output).sought())
        return held.index(max(held))

    def _prefixes(self, request: Request, output: Sequence[int]) -> Prefixes:
        prefixes = Prefixes(request, "", self._secret)
        prefixes.continue_with(output)
        return prefixes

    def _held(self, sought: Sequence[Key]) -> list[int]:
        found = self._index.find(sought, 0)
        return [found[n].tokens if n in found else 0 for n in map(str, range(len(self._tickets)))]

    def _choose(self, held: list[int], longest: set[bytes]) -> int:
        def crowding(rank: int) -> tuple[int, int, int]:
            tickets = self._tickets[rank]
            return len(tickets), -held[rank], sum(each.tokens for each in tickets)

        ranks = sorted(range(len(held)), key=crowding)
        least, holder = ranks[0], max(ranks, key=held.__getitem__)
        if held[holder] - held[least] < _WORTH_SHARING:
            return least
        # What is still to be computed cannot be brought, and a copy is worth more than one stream.
        pending = any(longest & each.coming for each in self._tickets[holder])
        nearly_even = len(self._tickets[holder]) <= len(self._tickets[least]) + 1
        return holder if pending or nearly_even else least
