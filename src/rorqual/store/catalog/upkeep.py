"""What an operator can do to a tier, beside running servers. A tier's failure is an `OSError`."""

import sys
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, field

from rorqual.store import record
from rorqual.store.catalog.catalog import Catalog
from rorqual.store.catalog.scan import list_records
from rorqual.store.faults import Faults
from rorqual.store.keys import RECORD_NAME, RECORDS
from rorqual.store.tiers import Tier
from rorqual.store.tiers.directory import PARTIAL

_FLUSH_EVERY = 4096  # Deletions.


@dataclass
class RecordCount:
    records: int = 0
    bytes: int = 0

    def add(self, size: int) -> None:
        self.records += 1
        self.bytes += size


@dataclass
class Problem:
    name: str
    kind: str  # "damaged", "foreign", "newer", "unreadable" or "undeletable".
    reason: str
    deleted: bool = False


@dataclass
class Stats(RecordCount):
    tenants: dict[str, RecordCount] = field(default_factory=dict)  # By id.
    names: dict[str, str] = field(default_factory=dict)  # Of those tenants, where they are known.
    free_bytes: int | None = None


@dataclass
class Verified(RecordCount):
    """The count of sound records, and the problems with the others."""

    problems: list[Problem] = field(default_factory=list)


@dataclass
class Pruned(RecordCount):
    """The counts of the records that are left, and of those that were deleted."""

    deleted_records: int = 0
    deleted_bytes: int = 0
    finished: bool = True
    faults: dict[str, int] = field(default_factory=dict)


@dataclass
class Deleted(RecordCount):
    """The count of deleted records, and the problems with any that remain."""

    problems: list[Problem] = field(default_factory=list)


def stats(tier: Tier) -> Stats:
    found = Stats(free_bytes=space[0] if (space := tier.space()) else None)
    for name, size, _ in list_records(tier):
        found.add(size)
        found.tenants.setdefault(name.split("/")[1], RecordCount()).add(size)
    return found


def verify(tier: Tier, *, delete: bool) -> Verified:
    result = Verified()
    for name, size, _ in tier.list(RECORDS):
        try:
            if not RECORD_NAME.fullmatch(name):
                raise record.ForeignRecordError("that is not a record's name")
            if (data := tier.get(name)) is not None:  # Else it was collected meanwhile.
                record.verify(data, name)
                result.add(size)
        except record.RecordError as error:
            result.problems.append(Problem(name, error.kind, str(error)))
        except OSError as error:
            result.problems.append(Problem(name, "unreadable", error.strerror or str(error)))
    if delete and (damaged := [each for each in result.problems if each.kind == "damaged"]):
        with _catalog(tier, Faults(tier.location)) as catalog:
            for problem in damaged:
                try:
                    tier.delete(problem.name)
                except OSError as error:
                    problem.reason += f", and cannot be deleted: {error.strerror or error}"
                else:
                    catalog.forget(problem.name)
                    problem.deleted = True
            catalog.flush()
    return result


def prune(tier: Tier, size: int | None) -> Pruned:
    """Delete what has expired, and then what exceeds the size.

    Without a size there is no cap: the default might be far below the servers' own.
    """
    before, faults = stats(tier), Faults(tier.location)
    with _catalog(tier, faults, size) as catalog:
        finished = catalog.prune()
    after = stats(tier)
    return Pruned(
        records=after.records,
        bytes=after.bytes,
        deleted_records=max(before.records - after.records, 0),
        deleted_bytes=max(before.bytes - after.bytes, 0),
        finished=finished,
        faults=faults.counts(),
    )


def count(tier: Tier, tenants: Collection[bytes] | None) -> RecordCount:
    """Count the records of these tenants, or of all."""
    found = RecordCount()
    for _, size, _ in list_records(tier, tenants):
        found.add(size)
    return found


def delete(tier: Tier, tenants: Collection[bytes] | None) -> Deleted:
    """Delete the records of these tenants, or of all, and those that are half written."""
    result = Deleted()

    def remove(name: str, is_theirs: Callable[[bytes], bool]) -> bool:
        try:
            start = tier.get(name, record.TENANT.stop)
            if start is not None and is_theirs(bytes(start)):
                tier.delete(name)
                return True
        except OSError as error:
            result.problems.append(Problem(name, "undeletable", error.strerror or str(error)))
        return False

    def has_their_header(start: bytes) -> bool:
        is_record = start.startswith(record.MAGIC)
        return is_record and (tenants is None or start[record.TENANT] in tenants)

    for name, _, _ in tier.list(PARTIAL):
        remove(name, has_their_header)
    with _catalog(tier, Faults(tier.location)) as catalog:
        for name, size, _ in list_records(tier, tenants):
            if remove(name, lambda start: record.MAGIC.startswith(start[: len(record.MAGIC)])):
                catalog.forget(name)
                result.add(size)
                if result.records % _FLUSH_EVERY == 0:
                    catalog.flush()
        catalog.flush()
    return result


def _catalog(tier: Tier, faults: Faults, size: int | None = None) -> closing[Catalog]:
    size = sys.maxsize if size is None else size
    return closing(Catalog(tier, faults, size=size, daily_writes=None, background=False))
