"""The front end's notes: in memory at once, and in every tier soon after."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from rorqual.core.errors import ErasedError, OverloadedError
from rorqual.core.metadata import MemoryMetadata, Priority
from rorqual.core.request import Scope
from rorqual.store.erasure import Erasures, Permit, Selection
from rorqual.store.keys import Chain, record_name
from rorqual.store.tier_executor import TierExecutor

PATIENCE = 1.0  # Seconds, for a tier's answer.
_COMMIT_SECONDS = 10.0  # A write may have to wait behind others.
_RENEW_SECONDS = 60  # A conversation reads all its notes on every turn; renew them less often.
_RENEWALS_REMEMBERED = 1 << 16
_LARGE_BYTES = 1 << 17
_NO_ANSWER = "the store does not answer, so what it holds cannot be read now"


class StoredMetadata:
    """The `MetadataStore` over a store's tiers. A note is a record that holds one value."""

    def __init__(self, executors: Sequence[TierExecutor], erasures: Erasures) -> None:
        self._executors, self._erasures = executors, erasures
        # Apart, or a few images or a corpus would push out the notes of thousands of replies.
        self._small, self._large = MemoryMetadata(), MemoryMetadata()
        self._renewed: dict[int, float] = {}
        erasures.subscribe(self._erase)

    def get(
        self, scope: Scope, name: bytes, retention: float, priority: Priority = "usual"
    ) -> bytes | None:
        vital = priority == "vital"
        if vital and not all(executor.watcher.catch_up(PATIENCE) for executor in self._executors):
            raise OverloadedError(_NO_ANSWER)  # The copy in memory may have been purged.
        permit = self._erasures.permit(scope.tenant)
        value = self._large.get(scope, name, retention) or self._small.get(scope, name, retention)
        if value is None:
            value = self._read(scope, name, vital)
        if value is not None:
            self._keep(scope, name, value, retention, priority, permit)
        return value if permit.valid else None

    def put(
        self,
        scope: Scope,
        name: bytes,
        value: bytes,
        retention: float,
        priority: Priority = "usual",
    ) -> None:
        """Every tier that lacks the note gets it, and the others renew it."""
        self._keep(scope, name, value, retention, priority, self._erasures.permit(scope.tenant))

    def commit(self, scope: Scope, name: bytes, value: bytes, retention: float) -> None:
        permit = self._erasures.permit(scope.tenant)
        writes = [
            executor.write(partial(_replace, executor, scope, name, value, retention, permit), 0)
            for executor in (self._executors if retention > 0 else ())
        ]
        wait(filter(None, writes), _COMMIT_SECONDS)
        if not all(write and write.done() and write.result() for write in writes):
            raise OverloadedError("the store takes no writes now, so this cannot be recorded")
        self._keep(scope, name, value, retention, "vital", permit)

    def forget(self, scope: Scope, name: bytes) -> None:
        self._small.forget(scope, name)
        self._large.forget(scope, name)

    def _read(self, scope: Scope, name: bytes, vital: bool) -> bytes | None:
        all_answered = True
        for executor in self._executors:
            try:
                if (value := _read(executor, scope, name)) is not None:
                    return value
            except OSError:
                all_answered = False
        if vital and not all_answered:
            raise OverloadedError(_NO_ANSWER)
        return None

    def _keep(
        self,
        scope: Scope,
        name: bytes,
        value: bytes,
        retention: float,
        priority: Priority,
        permit: Permit,
    ) -> None:
        key = hash((scope, name, retention))

        def write(executor: TierExecutor) -> None:
            if not _write(executor, scope, name, value, retention, permit, priority == "vital"):
                self._renewed.pop(key, None)  # So that its next use tries again.

        with suppress(ErasedError), permit.hold():
            is_bulk = priority == "bulk"
            memory = self._large if is_bulk or len(value) >= _LARGE_BYTES else self._small
            memory.put(scope, name, value, retention)
            if self._executors and retention > 0 and self._is_due(key, retention):
                for executor in self._executors:
                    queue = (
                        partial(executor.write_bulk, permit=permit) if is_bulk else executor.write
                    )
                    if not queue(partial(write, executor), len(value)):
                        self._renewed.pop(key, None)

    def _is_due(self, key: int, retention: float) -> bool:
        now = time.monotonic()
        if now < self._renewed.get(key, -math.inf) + min(_RENEW_SECONDS, retention / 20):
            return False
        if len(self._renewed) >= _RENEWALS_REMEMBERED:
            self._renewed.clear()
        self._renewed[key] = now
        return True

    def _erase(self, selection: Selection) -> None:
        self._small.erase(selection)
        self._large.erase(selection)
        self._renewed.clear()


def _write(
    executor: TierExecutor,
    scope: Scope,
    name: bytes,
    value: bytes,
    retention: float,
    permit: Permit,
    vital: bool = True,
) -> bool:
    """Write a note to one tier or renew it, and say whether the tier has it now."""
    secret, allowed = executor.secret(scope.tenant), partial(executor.may_write, permit)
    chain = None if secret is None else Chain.of_note(scope, name, secret)
    return bool(chain and executor.tier_io.save_note(chain, value, retention, vital, allowed))


def _replace(
    executor: TierExecutor,
    scope: Scope,
    name: bytes,
    value: bytes,
    retention: float,
    permit: Permit,
) -> bool:
    """Write a note to one tier in place of any other value, and say whether the tier has it now."""
    if (secret := executor.secret(scope.tenant)) is None:
        return False
    chain, tier_io = Chain.of_note(scope, name, secret), executor.tier_io
    try:
        if tier_io.read_note(chain) not in (None, value):
            tier_io.delete(record_name(chain.tenant, chain.keys[0]))
        is_written = _write(executor, scope, name, value, retention, permit)
        return is_written and tier_io.read_note(chain) == value
    except OSError:
        return False


def _read(executor: TierExecutor, scope: Scope, name: bytes) -> bytes | None:
    """Read a note from one tier, or raise `OSError` if that does not answer in time."""
    tier_io = executor.tier_io
    if (secret := executor.secret(scope.tenant)) is not None:
        chain = Chain.of_note(scope, name, secret)
        if tier_io.latency.answers_at_once():  # A change of threads would cost more than the call.
            return tier_io.read_note(chain)
        if tier_io.latency.seconds() < PATIENCE:
            reading = executor.readers.submit(tier_io.read_note, chain)
            with suppress(TimeoutError):
                return reading.result(PATIENCE)
            reading.cancel()
    tier_io.faults.report("slow", "a note was not waited for")
    raise TimeoutError
