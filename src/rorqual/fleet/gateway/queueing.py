"""Who may wait for a first token."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from rorqual.errors import OverloadedError
from rorqual.request import Request


class Queue:
    """A tenant that fills the queue shuts out only itself. A call's choices take one place."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._calls: Counter[str] = Counter()
        self._tenants: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._calls)

    def __contains__(self, request: Request) -> bool:
        return request.id in self._calls

    @contextlib.contextmanager
    def place(self, request: Request, retry_after: int) -> Iterator[None]:
        tenant = request.scope.tenant
        if request not in self:
            share = self._places / len({*self._tenants, tenant})
            if len(self) >= self._places * (1 if self._tenants[tenant] >= share else 2):
                complaint = f"the queue is full: {len(self)} requests are waiting"
                raise OverloadedError(complaint, retry_after)
            self._tenants[tenant] += 1
        self._calls[request.id] += 1
        try:
            yield
        finally:
            if not _take_one(self._calls, request.id):
                _take_one(self._tenants, tenant)


def _take_one(counts: Counter[str], name: str) -> int:
    counts[name] -= 1
    return counts[name] or counts.pop(name)
