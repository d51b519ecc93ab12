"""What an operator can do to a tier, beside running servers. A tier's failure is an `OSError`."""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from rorqual.store import record
from rorqual.store.catalog.catalog import Catalog
from rorqual.store.faults import Faults
from rorqual.store.keys import RECORD_NAME, RECORDS, tenant_id, tenant_prefix
from rorqual.store.tiers import Listed, Tier

_FLUSH_EVERY = 4096  # Deletions.


@dataclass
class Tally:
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
class Stats(Tally):
    tenants: dict[str, Tally] = field(default_factory=dict)  # By id.
    free_bytes: int | None = None


@dataclass
class Verified(Tally):
    """The tally is of sound records."""

    problems: list[Problem] = field(default_factory=list)


@dataclass
class Pruned(Tally):
    """The tally is of what is left."""

    deleted_records: int = 0
    deleted_bytes: int = 0
    finished: bool = True
    faults: dict[str, int] = field(default_factory=dict)


@dataclass
class Purged(Tally):
    """The tally is of what was deleted."""

    problems: list[Problem] = field(default_factory=list)


def stats(tier: Tier) -> Stats:
    found = Stats(free_bytes=space[0] if (space := tier.space()) else None)
    for name, size, _ in _records(tier):
        found.add(size)
        found.tenants.setdefault(name.split("/")[1], Tally()).add(size)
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
    """Without a size there is no cap: the default might be far below the servers' own."""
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


def purge(tier: Tier, tenant: str | None) -> Purged:
    result, prefix = Purged(), RECORDS if tenant is None else tenant_prefix(tenant_id(tenant))
    with _catalog(tier, Faults(tier.location)) as catalog:
        for name, size, _ in _records(tier, prefix):
            try:
                start = tier.get(name, len(record.MAGIC))
                if start is None or not record.MAGIC.startswith(start):
                    continue
                tier.delete(name)
            except OSError as error:
                result.problems.append(Problem(name, "undeletable", error.strerror or str(error)))
                continue
            catalog.forget(name)
            result.add(size)
            if result.records % _FLUSH_EVERY == 0:
                catalog.flush()
        catalog.flush()
    return result


def _records(tier: Tier, prefix: str = RECORDS) -> Iterator[Listed]:
    return (each for each in tier.list(prefix) if RECORD_NAME.fullmatch(each.name))


def _catalog(tier: Tier, faults: Faults, size: int | None = None) -> closing[Catalog]:
    size = sys.maxsize if size is None else size
    return closing(Catalog(tier, faults, size=size, daily_writes=None, background=False))
