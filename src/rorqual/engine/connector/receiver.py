"""The KV receiver finds room for pages that come from another engine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rorqual.backends.step import Part
from rorqual.core.request import Scope
from rorqual.engine.connector.pinned import Destination, TransferContext

_RESERVE = 32  # One part in so many of the pages is left for running streams to grow into.


@dataclass(eq=False)
class Receive:
    """One prefix that this engine wants."""

    scope: Scope
    tokens: list[int]
    post: Callable[[Destination | None], None]  # None if nothing is missing.


class KvReceiver:
    def __init__(self, context: TransferContext) -> None:
        self._context = context
        self._waiting: list[Receive] = []
        self._destinations: dict[Receive, Destination] = {}
        self._too_few: list[int] = []  # The available blocks that the first was last refused with.

    def open(self, receive: Receive) -> None:
        self._waiting.append(receive)

    def poll(self) -> None:
        while self._waiting:
            available = [kind.pool.available() for kind in self._context.state.kinds if kind.pool]
            if available == self._too_few or not self._make_room(self._waiting[0]):
                self._too_few = available
                return
            self._leave_queue(self._waiting[0])

    def close(self, receive: Receive, end: int, blocks: Mapping[Part, Iterable[int]]) -> None:
        """Cache what has arrived: the tokens before `end`, and these blocks of snapshots."""
        if receive in self._waiting:
            self._leave_queue(receive)
        if destination := self._destinations.pop(receive, None):
            destination.close(end, blocks)

    def erase(self, selects: Callable[[str], bool]) -> None:
        """End the selected tenants' receives, and keep nothing of what has arrived."""
        for receive in [*self._waiting, *self._destinations]:
            if selects(receive.scope.tenant):
                self.close(receive, 0, {})
                receive.post(None)

    def _leave_queue(self, receive: Receive) -> None:
        self._waiting.remove(receive)
        self._too_few = []

    def _make_room(self, receive: Receive) -> bool:
        context, pool, size = self._context, self._context.pool, self._context.page_tokens
        kinds = context.state.snapshot_kinds
        end = len(receive.tokens) - (len(receive.tokens) % size if kinds else 0)
        hit = pool.match(receive.scope, receive.tokens, end)
        wanted = {}
        for kind in (each for each in kinds if hit.length < end or not each.serves(hit.shared)):
            cached = kind.cached(hit.shared, kind.blocks_at(end))
            wanted[kind] = [index for index in kind.blocks_at(end) if index not in cached]
        if hit.length == end and not any(wanted.values()):
            receive.post(None)
            return True
        needed = -(-end // size) - len(hit.shared) + pool.count_idle(hit.shared)
        if needed + min(pool.held, pool.capacity // _RESERVE) > pool.available() or any(
            len(indices) > kind.pool.available() for kind, indices in wanted.items()
        ):
            return False
        destination = self._destinations[receive] = Destination(
            context,
            receive.scope,
            receive.tokens[:end],
            hit,
            wanted,
            lambda: receive.post(destination),
        )
        return True
