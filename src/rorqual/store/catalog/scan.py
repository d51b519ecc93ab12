"""Bringing the index into line with what the tier really holds."""

import re
from collections.abc import Collection, Iterator
from itertools import islice

from rorqual.core.options import StoreOptions
from rorqual.store.catalog import lease
from rorqual.store.catalog.index import Index, Row, id_of, name_of
from rorqual.store.faults import Faults
from rorqual.store.keys import RECORD_NAME, RECORDS, tenant_prefix
from rorqual.store.record import MAGIC, MAX_HEADER_BYTES, Header, RecordError
from rorqual.store.tiers import Listed, Tier
from rorqual.store.tiers.directory import PARTIAL

LITTER_SECONDS = 3600  # No live writer or collector takes this long.

_STEP = 256
_PARTIAL_NAME = re.compile(PARTIAL + "[0-9a-f]{32}")
# Without a history, a record's descendants are unknown. Ranking all such records alike, and below
# the rest, makes the deepest go first.
_NO_RANK = 0.0


def list_records(tier: Tier, tenants: Collection[bytes] | None = None) -> Iterator[Listed]:
    """List the records of these tenants, or of all."""
    for prefix in [RECORDS] if tenants is None else map(tenant_prefix, tenants):
        yield from (each for each in tier.list(prefix) if RECORD_NAME.fullmatch(each.name))


def scan(tier: Tier, index: Index, faults: Faults, now: float) -> Iterator[None]:
    """Reconcile the index with the tier. It yields after each bounded step, and deletes nothing."""
    index.begin_scan()
    owner = index.state.owner
    listing = list_records(tier)
    while found := {id_of(each.name): each for each in islice(listing, _STEP)}:
        described = [_describe(tier, found[record], faults) for record in index.see(list(found))]
        if rows := [row for row in described if row]:
            index.adopt(rows)
        yield
    after = b""
    while page := [row.id for row in index.page(after, _STEP)]:
        # Some were written since the listing, so the tier has the last word.
        if gone := [each for each in index.unseen(page) if _is_gone(tier, name_of(each))]:
            index.drop(gone)
        after = page[-1]
        yield
    index.end_scan(owner, now)


def sweep(tier: Tier, faults: Faults, now: float) -> Iterator[None]:
    """Delete what killed processes left behind."""
    kinds = ((PARTIAL, _PARTIAL_NAME, b""), (lease.LEASES, lease.NAME, lease.MAGIC))
    for prefix, pattern, magic in kinds:
        for name, _, modified in tier.list(prefix):
            if pattern.fullmatch(name) and modified < now - LITTER_SECONDS:
                try:
                    if not magic or tier.get(name, len(magic)) == magic:
                        tier.delete(name)
                except OSError as error:
                    faults.report("undeletable", f"{name} is skipped: {error}")
                yield


def _is_gone(tier: Tier, name: str) -> bool:
    try:
        return tier.get(name, 1) is None
    except (IsADirectoryError, NotADirectoryError):
        return True


def _describe(tier: Tier, listed: Listed, faults: Faults) -> Row | None:
    name, size, written = listed
    try:
        data = tier.get(name, MAX_HEADER_BYTES)
    except OSError as error:
        faults.report_error(f"reading {name}", error)
        return None
    if data is None:
        return None
    try:
        header = Header.parse(data, name)
        depth, written, retention = header.depth, header.written_at, float(header.retention)
    except RecordError as error:
        faults.report(error.kind, f"{name} is not used: {error}")
        if data[: len(MAGIC)] != MAGIC:
            return None
        depth, retention = 0, StoreOptions().retention if error.kind == "newer" else 0
    return Row(id_of(name), size, depth, 0, written, written + retention, _NO_RANK)
