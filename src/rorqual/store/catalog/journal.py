"""How hosts that share a tier tell each other what they wrote, renewed and deleted.

Together the journals describe every record, so they also restore a lost index.
"""

import re
import secrets
import struct
import threading
from collections.abc import Callable, Iterator, Sequence

from blake3 import blake3

from rorqual.store.catalog.index import Deletion, Index, Row
from rorqual.store.faults import Faults
from rorqual.store.record import ForeignRecordError, NewerRecordError, RecordError
from rorqual.store.tiers import Tier

JOURNALS = "journals/"
MAGIC = b"RORQJNL\0"
VERSION = 1
FOLD_AT = 128  # Settled journals.
SETTLE_SECONDS = 1800  # By then every running host has read a journal.

_NAME = re.compile(r"journals/[0-9a-f]{12}-[0-9a-f]{16}")
_HEAD = struct.Struct("<8sHII")
_ROW = struct.Struct("<32sQIIddd")
_DELETION = struct.Struct("<32sd")
_CHECKSUM_BYTES = 16
_ENTRIES = 4096  # At most, in one journal.
_DAY = 24 * 3600


class Journal:
    """Writes and reads a tier's journals.

    Methods raise `OSError` for the tier. Those that yield do so after each bounded step.
    """

    def __init__(
        self, tier: Tier, index: Index, faults: Faults, clock: Callable[[], float]
    ) -> None:
        self._tier, self._index, self._faults, self._clock = tier, index, faults, clock
        self._naming = threading.Lock()
        self._last_stamp = 0

    def write_news(self) -> None:
        """Write journals of what this host has done since its last."""
        while any(news := self._index.untold(_ENTRIES)):
            rows, deletions = news
            self._index.mark_told(self._write(list(rows), deletions), rows, deletions)
            if len(rows) + len(deletions) < _ENTRIES:
                break

    def read_news(self) -> Iterator[None]:
        """Bring the journals that are new to this host into its index."""
        known = set(self._index.journals())
        present = {each.name for each in self._tier.list(JOURNALS) if _NAME.fullmatch(each.name)}
        if folded := known - present:
            self._index.drop_journals(folded)
        for name in sorted(present - known):
            try:
                if (data := self._tier.get(name)) is not None:
                    self._index.ingest(name, *_decode(bytes(data)))
            except (RecordError, PermissionError) as error:
                self._faults.report("journal", f"{name} is skipped: {error}")
                self._index.ingest(name, [], [])
            yield

    def foldable(self) -> list[str]:
        """Give the settled journals, once they are many or old."""
        now = self._clock()
        unfolded = (name for name, folded in self._index.journals().items() if not folded)
        settled = sorted(name for name in unfolded if _time_of(name) < now - SETTLE_SECONDS)
        # A fold writes the whole index, so a large one is folded less often.
        many = len(settled) >= FOLD_AT + 2 * self._index.state.records // _ENTRIES
        return settled if many or (settled and _time_of(settled[0]) < now - _DAY) else []

    def fold(self, names: Sequence[str]) -> Iterator[None]:
        """Write out the whole index, and then delete these journals, which it has read."""
        owner, after = self._index.state.owner, b""
        while rows := self._index.page(after, _ENTRIES):
            self._index.mark_told(self._write(rows, []), {}, [])
            after = rows[-1].id
            yield
        for name in names:
            if self._index.state.owner != owner:  # It was lost, so the journals are all there is.
                return
            try:
                if self._tier.get(name, len(MAGIC)) == MAGIC:
                    self._tier.delete(name)
            except OSError as error:
                self._faults.report("undeletable", f"{name} is skipped: {error}")
            self._index.mark_folded(name)  # One that stays must not cause fold after fold.
            yield

    def _write(self, rows: Sequence[Row], deletions: Sequence[Deletion]) -> str:
        with self._naming:  # They are read in the order of their names.
            stamp = self._last_stamp = max(int(self._clock() * 1000), self._last_stamp + 1)
        name = f"{JOURNALS}{stamp:012x}-{secrets.token_hex(8)}"
        parts = [_HEAD.pack(MAGIC, VERSION, len(rows), len(deletions))]
        parts += (_ROW.pack(*row) for row in rows)
        parts += (_DELETION.pack(*deletion) for deletion in deletions)
        body = b"".join(parts)
        self._tier.put(name, [body, blake3(body).digest(_CHECKSUM_BYTES)])
        return name


def _time_of(name: str) -> float:
    return int(name.removeprefix(JOURNALS)[:12], 16) / 1000


def _decode(data: bytes) -> tuple[list[Row], list[Deletion]]:
    if not data.startswith(MAGIC):
        raise ForeignRecordError("it is not a journal")
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if len(body) < _HEAD.size or blake3(body).digest(_CHECKSUM_BYTES) != checksum:
        raise RecordError("it fails the checksum")
    _, version, rows, deletions = _HEAD.unpack_from(body)
    if version > VERSION:
        raise NewerRecordError(f"its version, {version}, is newer than this program")
    middle = _HEAD.size + rows * _ROW.size
    if len(body) != middle + deletions * _DELETION.size:
        raise RecordError("it has the wrong length")
    return (
        list(map(Row._make, _ROW.iter_unpack(body[_HEAD.size : middle]))),
        list(map(Deletion._make, _DELETION.iter_unpack(body[middle:]))),
    )
