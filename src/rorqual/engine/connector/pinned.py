"""Pages that other threads copy to or from, while steps run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rorqual.backends.step import Backend, Part


class PinnedPages:
    """The engine can take the pages back at any time, even from a tier that hangs.

    So the store touches them only for the length of one copy, and never during I/O.
    """

    def __init__(
        self, backend: Backend, pages: list[int], release: Callable[[list[int]], None]
    ) -> None:
        self.pages = pages
        self.release = partial(release, pages)
        self._backend = backend
        self._changed = threading.Condition()
        self._copying = 0
        self.revoked = False

    def read(self, part: Part, first: int, end: int) -> list[memoryview] | None:
        with self._access() as allowed:
            return self._backend.export_pages(self.pages[first:end], part) if allowed else None

    def write(self, part: Part, first: int, end: int, sections: Sequence[memoryview]) -> bool:
        with self._access() as allowed:
            if allowed:
                self._backend.import_pages(self.pages[first:end], sections, part)
            return allowed

    def lack_drafts(self, first: int, end: int) -> None:
        with self._access() as allowed:
            if allowed:
                self._backend.lack_drafts(self.pages[first:end])

    def revoke(self) -> None:
        with self._changed:
            self.revoked = True
            self._changed.wait_for(lambda: not self._copying)

    @contextmanager
    def _access(self) -> Iterator[bool]:
        with self._changed:
            allowed = not self.revoked
            self._copying += allowed
        try:
            yield allowed
        finally:
            with self._changed:
                self._copying -= allowed
                self._changed.notify_all()
