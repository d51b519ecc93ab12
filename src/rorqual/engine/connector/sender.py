"""The KV sender pins pages for another engine, as soon as the steps that write them have run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rorqual.core.request import Request
from rorqual.engine.connector.pinned import PinnedPages, TransferContext
from rorqual.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class ReadyPages:
    """Pages that may now be read. The last of a send also have the snapshots at their end."""

    pinned: PinnedPages
    end: int  # In tokens.
    last: bool


@dataclass(eq=False)
class Send:
    """One prefix that another engine has asked for."""

    request: Request
    tokens: list[int]
    follows: bool  # It waits for the tokens that this request has yet to compute.
    post: Callable[[ReadyPages], None]
    end: int = 0  # Of what has been pinned.


class KvSender:
    def __init__(self, context: TransferContext) -> None:
        self._context = context
        self._following: list[Send] = []
        self._pinned: dict[PinnedPages, Send] = {}

    def open(self, send: Send) -> None:
        hit = self._context.pool.match(send.request.scope, send.tokens, len(send.tokens))
        pages = hit.shared + ([] if hit.copy_source is None else [hit.copy_source])
        kinds = self._context.state.snapshot_kinds
        whole = hit.length == len(send.tokens) and all(kind.serves(hit.shared) for kind in kinds)
        if send.follows and not whole:
            self._following.append(send)
        self._pin(send, pages, hit.length, last=whole or not send.follows)

    def follow(self, advanced: Iterable[Sequence]) -> None:
        """Send on what a step that was just planned will compute for these sequences."""
        tables = self._context.state.context.tables
        for send in self._following.copy():
            for sequence in advanced:
                if sequence.call != send.request.call or not (table := tables.get(sequence)):
                    continue
                end = min(table.published, len(send.tokens))
                if sequence.tokens[:end] == send.tokens[:end]:
                    self._pin(send, table.pages, end, last := end == len(send.tokens))
                    if last:
                        self._following.remove(send)
                        break

    def unpin(self, pinned: PinnedPages) -> None:
        if self._pinned.pop(pinned, None):
            self._context.unpin(pinned)

    def close(self, send: Send) -> None:
        if send in self._following:
            self._following.remove(send)
        for pinned in [pinned for pinned, owner in self._pinned.items() if owner is send]:
            self.unpin(pinned)

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Take back the selected tenants' pages, and end the sends that wait for more."""
        for send in {*self._following, *self._pinned.values()}:
            if selects(send.request.tenant):
                self.close(send)
                self._pin(send, [], 0, last=True)

    def _pin(self, send: Send, pages: list[int], end: int, last: bool) -> None:
        kinds, size = self._context.state.snapshot_kinds, self._context.page_tokens
        if kinds or not last:  # A snapshot's block that is not full cannot be exported.
            end -= end % size
        if end <= send.end and not last:
            return
        send.end, pages = end, pages[: -(-end // size)]
        snapshots = {kind: kind.last_snapshot(pages) for kind in kinds if last}
        pinned = self._context.pin(pages, snapshots, lambda: send.post(ready))
        ready, self._pinned[pinned] = ReadyPages(pinned, end, last), send
