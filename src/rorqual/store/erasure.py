"""Erasure within one process: it ends some tenants' work, and then clears what is kept of them."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from rorqual.core.errors import ErasedError, OverloadedError
from rorqual.store.daemon_executor import DaemonExecutor
from rorqual.store.keys import tenant_id

_ADMISSION_SECONDS = 10  # That a new request waits for an erasure of its tenant to end.
_CATCH_UP_SECONDS = 0.25  # That it waits to see whether a tier that was out of reach is back.


@dataclass(frozen=True, slots=True)
class Selection:
    """The tenants that a purge takes. Called with a tenant's name, it says if that is one."""

    ids: frozenset[bytes] | None = None  # None takes every tenant.

    def __call__(self, tenant: str) -> bool:
        return self.covers(tenant_id(tenant))

    def covers(self, tenant: bytes) -> bool:
        return self.ids is None or tenant in self.ids


class PurgeSource(Protocol):
    """A source is a place from which this process learns of purges."""

    def in_doubt(self) -> bool:
        """Say whether the process may have missed a purge, and is about to find out."""

    def catch_up(self, patience: float) -> bool:
        """Wait for news if it is overdue, and say whether the process is up to date."""

    def announce(self, tenant: str) -> None:
        """Make it known that this process holds something of the tenant."""

    def purged_since(self, tenant: str, when: float) -> bool | None:
        """Say whether a purge since a Unix time took the tenant, or None if it is not yet known."""


class Permit:
    """A permit is the right to use and keep a tenant's data, until that tenant's next erasure."""

    def __init__(self, valid: bool = True) -> None:
        self.valid = valid
        self._changed = threading.Condition()
        self._holders: dict[object, Callable[[], object] | None] = {}

    def check(self) -> None:
        if not self.valid:
            raise ErasedError

    @contextmanager
    def hold(self, interrupt: Callable[[], object] | None = None) -> Iterator[None]:
        """Make an erasure wait for this block, or raise `ErasedError` if one has begun.

        The erasure calls `interrupt`, on its own thread, to hasten the end of the block.
        """
        with self._changed:
            self.check()
            self._holders[holder := object()] = interrupt
        try:
            yield
        finally:
            with self._changed:
                del self._holders[holder]
                self._changed.notify_all()

    def revoke(self) -> None:
        with self._changed:
            self.valid = False
            for interrupt in filter(None, self._holders.values()):
                interrupt()

    def wait_for_holders(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._holders)


class Erasures:
    """Hands out tenants' permits, and runs erasures through all subscribers. Threads share it."""

    def __init__(self) -> None:
        self.sources: list[PurgeSource] = []
        self._erasers: list[Callable[[Selection], object]] = []
        self._changed = threading.Condition()
        self._permits: dict[str, Permit] = {}
        self._running: list[Selection] = []
        self._thread = DaemonExecutor(1)
        self._latest: Future[None] | None = None

    def subscribe(self, erase: Callable[[Selection], object]) -> None:
        """Have `erase` called for each erasure, before those that subscribed earlier."""
        self._erasers.append(erase)

    def unsubscribe(self, erase: Callable[[Selection], object]) -> None:
        self._erasers.remove(erase)

    def permit(self, tenant: str) -> Permit:
        """Give the tenant's permit at once. During an erasure of the tenant, it is not valid."""
        with self._changed:
            if self._is_erasing(tenant):
                return Permit(valid=False)
            if tenant not in self._permits:
                self._permits[tenant] = Permit()
                for source in self.sources:
                    source.announce(tenant)
            return self._permits[tenant]

    def admit(self, tenant: str) -> Permit:
        """Give a new request its permit, once any purge that came before it is carried out."""
        for source in self.sources:
            source.catch_up(_CATCH_UP_SECONDS)
        with self._changed:
            if not self._changed.wait_for(lambda: not self._is_erasing(tenant), _ADMISSION_SECONDS):
                raise OverloadedError("this tenant's data is being purged")
            return self.permit(tenant)

    def must_wait(self, tenant: str) -> bool:
        """Say whether the tenant's work should pause, as an erasure is running or may be due."""
        return any(source.in_doubt() for source in self.sources) or self._is_erasing(tenant)

    def purged_since(self, tenant: str, when: float) -> bool | None:
        """Ask all sources, which also know of purges from before this process began."""
        answers = [source.purged_since(tenant, when) for source in self.sources]
        return any(answers) or (None if None in answers else False)

    @contextmanager
    def erasing(self, selection: Selection) -> Iterator[None]:
        """Revoke the tenants' permits now, and erase their data in the background afterwards."""
        with self._changed:
            self._running = [*self._running, selection]
            permits = [self._permits.pop(name) for name in list(self._permits) if selection(name)]
            for permit in permits:
                permit.revoke()
        try:
            yield
        finally:
            with self._changed:
                self._latest = self._thread.submit(self._erase, selection, permits)

    def wait(self) -> None:
        """Wait for the erasures so far, and raise the error of the last if it failed."""
        if self._latest:
            self._latest.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _is_erasing(self, tenant: str) -> bool:
        return any(selection(tenant) for selection in self._running)

    def _erase(self, selection: Selection, permits: list[Permit]) -> None:
        for permit in permits:
            permit.wait_for_holders()
        errors = []
        for erase in self._erasers[::-1]:
            try:
                erase(selection)
            except Exception as error:  # One that fails must not spare the data of the others.
                errors.append(error)
        with self._changed:
            self._running = self._running[1:]  # A new list, as `must_wait` takes no lock.
            self._changed.notify_all()
        if errors:
            raise errors[0]
