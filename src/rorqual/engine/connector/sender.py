"""Pages on their way to another engine, lent as soon as the steps that write them have run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from rorqual.core.request import Request
from rorqual.engine.cache.sliding_window import NONE
from rorqual.engine.connector.context import TransferContext
from rorqual.engine.connector.pinned import PinnedPages
from rorqual.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class ReadyPages:
    """Pages that may now be read: the prefix's from its start, and those of a snapshot."""

    loan: PinnedPages
    end: int  # In tokens.
    window_loan: PinnedPages | None
    window_blocks: list[int]
    last: bool


@dataclass(eq=False)
class Send:
    request: Request
    tokens: list[int]
    follows: bool  # It waits for the tokens that this request has yet to compute.
    post: Callable[[ReadyPages], None]
    end: int = 0  # Of what has been lent.


class KvSender:
    def __init__(self, dock: TransferContext) -> None:
        self._dock = dock
        self._following: list[Send] = []
        self._loans: dict[PinnedPages, Send] = {}

    def open(self, offer: Send) -> None:
        hit = self._dock.pool.match(offer.request.scope, offer.tokens, len(offer.tokens))
        pages = hit.shared + ([] if hit.copy_source is None else [hit.copy_source])
        whole = hit.length == len(offer.tokens) and NONE not in self._snapshot(pages, hit.length)
        if offer.follows and not whole:
            self._following.append(offer)
        self._lend(offer, pages, hit.length, last=whole or not offer.follows)

    def follow(self, advanced: Iterable[Sequence]) -> None:
        """Call it when a step has been planned for these."""
        for offer in self._following.copy():
            for sequence in advanced:
                end = min(sequence.published, len(offer.tokens))
                same_call = sequence.request.id == offer.request.id
                if same_call and sequence.tokens[:end] == offer.tokens[:end]:
                    self._lend(offer, sequence.pages, end, last := end == len(offer.tokens))
                    if last:
                        self._following.remove(offer)
                        break

    def take_back(self, lot: ReadyPages) -> None:
        for loan in filter(None, (lot.window_loan, lot.loan)):
            if self._loans.pop(loan, None):
                self._dock.take_back(loan)

    def close(self, offer: Send) -> None:
        if offer in self._following:
            self._following.remove(offer)
        for loan in [loan for loan, owner in self._loans.items() if owner is offer]:
            del self._loans[loan]
            self._dock.take_back(loan)

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Take back the selected tenants' pages, and end the offers that wait for more."""
        for offer in {*self._following, *self._loans.values()}:
            if selects(offer.request.scope.tenant):
                self.close(offer)
                self._lend(offer, [], 0, last=True)

    def _lend(self, offer: Send, pages: list[int], end: int, last: bool) -> None:
        dock, size = self._dock, self._dock.pool.page_tokens
        # A window page that is not full has state that is no part of its export.
        end -= end % size if dock.windows or not last else 0
        if end <= offer.end and not last:
            return
        offer.end, pages = end, pages[: -(-end // size)]
        slots = self._snapshot(pages, end) if last else []
        kept = dock.windows.kept_blocks(end)
        blocks = [block for block, slot in zip(kept, slots, strict=False) if slot != NONE]
        window_loan = None
        if slots := [slot for slot in slots if slot != NONE]:
            dock.windows.pool.hold(slots)
            window_loan = dock.lend(slots, lambda: None, "window")
            self._loans[window_loan] = offer
        dock.pool.hold(pages)  # From the start, since only leaves may be evicted.
        loan = dock.lend(pages, lambda: post())
        post = partial(offer.post, ReadyPages(loan, end, window_loan, blocks, last))
        self._loans[loan] = offer

    def _snapshot(self, pages: list[int], end: int) -> list[int]:
        windows = self._dock.windows
        return [windows.pool.of(pages[block]) for block in windows.kept_blocks(end)]
