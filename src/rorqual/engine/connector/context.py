"""What loads and saves share."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from rorqual.backends.step import Backend, Part
from rorqual.engine.cache.prefix_cache import PrefixCache
from rorqual.engine.cache.sliding_window import Windows
from rorqual.engine.connector.pinned import PinnedPages
from rorqual.store.store import Geometry, Store


class TransferContext:
    """Where the pool meets the store. `wake` rouses the engine's thread, from any other."""

    def __init__(
        self,
        store: Store,
        backend: Backend,
        pool: PrefixCache,
        windows: Windows,
        wake: Callable[[], None],
    ) -> None:
        self.store, self.backend, self.wake = store, backend, wake
        self.pool, self.windows = pool, windows
        self.geometries = {
            part: Geometry(info.id, pool.page_tokens, info.page_bytes, part == "window")
            for part, info in backend.parts.items()
        }
        self.loans: set[PinnedPages] = set()
        self._new: list[Callable[[], None]] = []
        self._behind_step: list[Callable[[], None]] = []

    def lend(self, pages: list[int], start: Callable[[], None], part: Part = "kv") -> PinnedPages:
        """Lend pages that are held for the purpose. `start` is called once no step uses them."""
        pool = self.windows.pool if part == "window" else self.pool
        self.loans.add(loan := PinnedPages(self.backend, pages, pool.release))
        self._new.append(start)
        return loan

    def take_back(self, loan: PinnedPages) -> None:
        loan.revoke()
        self.loans.remove(loan)
        loan.release()

    def step_settled(self, another_is_running: bool) -> None:
        ready, self._behind_step, self._new = self._behind_step, self._new, []
        if not another_is_running:
            ready, self._behind_step = ready + self._behind_step, []
        for start in ready:
            start()

    def watch(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            future.add_done_callback(lambda _: self.wake())
