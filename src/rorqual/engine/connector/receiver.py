"""Room for pages from another engine.

As with a load from the store, what arrives only fills the prefix cache. So an intake may end at
any point, and leaves nothing to repair.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rorqual.core.request import Scope
from rorqual.engine.cache.sliding_window import NONE
from rorqual.engine.connector.context import TransferContext
from rorqual.engine.connector.pinned import PinnedPages

_RESERVE = 32  # One part in so many of the pages is left for running streams to grow into.


@dataclass(frozen=True, slots=True)
class ReservedPages:
    loan: PinnedPages  # The prefix's pages, from its start.
    first: int  # The first of them that is empty.
    window_loan: PinnedPages
    window_blocks: list[int]


@dataclass(eq=False)
class Receive:
    scope: Scope
    tokens: list[int]
    post: Callable[[ReservedPages | None], None]  # None if nothing is missing.


class KvReceiver:
    def __init__(self, dock: TransferContext) -> None:
        self._dock = dock
        self._waiting: list[Receive] = []
        self._rooms: dict[Receive, ReservedPages] = {}
        self._too_few = (-1, -1)  # The available pages that the first was last refused with.

    def open(self, intake: Receive) -> None:
        self._waiting.append(intake)

    def poll(self) -> None:
        while self._waiting:
            available = (self._dock.pool.available(), self._dock.windows.pool.available())
            if available == self._too_few or not self._make_room(self._waiting[0]):
                self._too_few = available
                return
            self._leave_queue(self._waiting[0])

    def close(self, intake: Receive, end: int, window_blocks: list[int]) -> None:
        """Publish what has arrived: the tokens before `end`, and these blocks of the snapshot."""
        if intake in self._waiting:
            self._leave_queue(intake)
        if not (room := self._rooms.pop(intake, None)):
            return
        dock, pages, size = self._dock, room.loan.pages, self._dock.pool.page_tokens
        room.loan.revoke()
        room.window_loan.revoke()
        end = max(end, room.first * size)
        dock.pool.publish(intake.scope, pages, intake.tokens, room.first * size, end)
        for block, slot in zip(room.window_blocks, room.window_loan.pages, strict=True):
            if block in window_blocks and block < end // size:
                dock.windows.pool.attach(pages[block], slot)
        dock.windows.pool.keep(pages[block] for block in dock.windows.kept_blocks(end))
        dock.take_back(room.window_loan)
        dock.take_back(room.loan)

    def erase(self, selects: Callable[[str], bool]) -> None:
        """End the selected tenants' intakes, and keep nothing of what has arrived."""
        for intake in [*self._waiting, *self._rooms]:
            if selects(intake.scope.tenant):
                self.close(intake, 0, [])
                intake.post(None)

    def _leave_queue(self, intake: Receive) -> None:
        self._waiting.remove(intake)
        self._too_few = (-1, -1)

    def _make_room(self, intake: Receive) -> bool:
        dock, pool, windows = self._dock, self._dock.pool, self._dock.windows
        end = len(intake.tokens) - (len(intake.tokens) % pool.page_tokens if windows else 0)
        hit = pool.match(intake.scope, intake.tokens, end)
        first = len(hit.shared)
        blocks = [
            block
            for block in windows.kept_blocks(end)
            if block >= first or windows.pool.of(hit.shared[block]) == NONE
        ]
        if hit.length == end and not blocks:
            intake.post(None)
            return True
        needed = -(-end // pool.page_tokens) - first
        reserve = min(pool.held, pool.capacity // _RESERVE)
        if needed + reserve > pool.available(hit.shared) or len(blocks) > windows.pool.available():
            return False
        pool.hold(hit.shared)
        pages = hit.shared + [pool.allocate() for _ in range(needed)]
        window_loan = dock.lend([windows.pool.allocate() for _ in blocks], lambda: None, "window")
        loan = dock.lend(pages, lambda: intake.post(room))
        room = self._rooms[intake] = ReservedPages(loan, first, window_loan, blocks)
        return True
