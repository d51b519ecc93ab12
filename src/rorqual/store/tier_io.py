"""Chains of blocks in one tier: finding, reading and writing their records.

A chain is cut into segments at fixed multiples of blocks, and no record crosses a cut. A record is
named after its first block and lists the rest, so wherever one record stops matching, the next
block's key names the record that carries on. Nothing here needs the index.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

from cachetools import FIFOCache

from rorqual.store import record
from rorqual.store.catalog import Catalog, Entry
from rorqual.store.faults import Faults
from rorqual.store.keys import KEY_BYTES, Chain, record_name
from rorqual.store.record import Header, RecordError
from rorqual.store.tiers.tier import Bytes, Tier

if TYPE_CHECKING:
    from rorqual.store.cipher import Cipher

# Gives the sections of blocks [first, end), or None if they are no longer to be had.
Source = Callable[[int, int], Sequence[Bytes] | None]

# Gives some of a record's sections, or None after any fault.
LayerReader = Callable[[range], list[memoryview] | None]

# Says whether a record may be written, or kept now that it has been: a purge may come between.
Allowed = Callable[[], bool]

_REMEMBERED_RECORDS = 8192
_MEMORY_SECONDS = 60  # A tier that is passed over is not measured, so verdicts must lapse.
_PROMPT_SECONDS = 0.002


class TierLatency:
    """How quick a tier has lately been, so that a slow one can be passed over.

    Threads update it without a lock: a lost sample does no harm.
    """

    def __init__(self) -> None:
        self.read_bytes, self.read_seconds = 0, 0.0
        self._latency = self._seconds_per_byte = 0.0
        self._measured_at = {False: 0.0, True: 0.0}
        self._open: dict[object, float] = {}

    @contextmanager
    def timing(self, size: int = 0) -> Iterator[None]:
        """Time a look at metadata, or a read of `size` bytes."""
        token, start = object(), time.monotonic()
        if not size:
            self._open[token] = start
        try:
            yield
        finally:
            self._open.pop(token, None)
            self._learn(size, start, time.monotonic())

    def seconds(self) -> float:
        """Give the latency. Calls that are still out count, so a hung tier is noticed at once."""
        now = time.monotonic()
        recent = self._latency if now - self._measured_at[False] < _MEMORY_SECONDS else 0.0
        return max(recent, now - min(self._open.copy().values(), default=now))

    def answers_at_once(self) -> bool:
        """Say whether the tier has answered at once within the last second."""
        return time.monotonic() - self._measured_at[False] < 1 and self.seconds() < _PROMPT_SECONDS

    def seconds_to_read(self, size: int) -> float:
        recent = time.monotonic() - self._measured_at[True] < _MEMORY_SECONDS
        return self.seconds() + size * self._seconds_per_byte * recent

    def _learn(self, size: int, start: float, end: float) -> None:
        # The first sample after a pause stands alone; later ones are averaged in.
        weight = 0.25 if end - self._measured_at[bool(size)] < _MEMORY_SECONDS else 1.0
        self._measured_at[bool(size)] = end
        if size:
            self.read_bytes += size
            self.read_seconds += end - start
            sample = max(end - start - self._latency, 0) / size
            self._seconds_per_byte += weight * (sample - self._seconds_per_byte)
        else:
            self._latency += weight * (end - start - self._latency)


@dataclass(frozen=True, slots=True)
class Extent:
    """A record's leading blocks, which are blocks [first, end) of the chain that was sought."""

    tier_io: "TierIo"
    name: str
    size: int  # Of the whole record.
    first: int
    keys: Sequence[bytes]

    @property
    def end(self) -> int:
        return self.first + len(self.keys)

    def is_in(self, header: Header) -> bool:
        return header.keys[: len(self.keys)] == tuple(self.keys)

    def cut(self, header: Header, sections: Sequence[Bytes], first: int) -> list[memoryview]:
        """Give blocks [first, end) of each of the record's sections."""
        skip, wanted, held = first - self.first, len(self.keys), len(header.keys)
        return [memoryview(s)[len(s) // held * skip : len(s) // held * wanted] for s in sections]


class TierIo:
    """Finds, reads and writes the records of one tier, on the caller's thread."""

    def __init__(
        self,
        tier: Tier,
        catalog: Catalog,
        faults: Faults,
        cipher: "Cipher | None" = None,
        probers: Executor | None = None,
    ) -> None:
        """`probers` search several segments at once, where a tier is far away."""
        self.tier, self.catalog, self.faults = tier, catalog, faults
        self.latency = TierLatency()
        self.written_bytes = 0
        self._cipher = cipher
        self._probers = probers
        self._lock = threading.Lock()
        self._remembered = FIFOCache[str, tuple[bytes, int]](_REMEMBERED_RECORDS)  # Keys and size.

    def find(self, chain: Chain, segment: int, start: int = 0) -> list[Extent]:
        """Find records that cover the chain without a gap, from the segment of block `start` on."""
        try:
            return self._find(chain, segment, start)
        except OSError as error:
            self.faults.report_error("looking for a record", error)
            return []

    def read(self, extent: Extent, first: int) -> list[memoryview] | None:
        """Read and check each section for blocks [first, extent.end). Give None after any fault."""
        try:
            with self.latency.timing(extent.size):
                data = self.tier.get(extent.name)
            if data is None:
                self.faults.report("vanished", f"{extent.name} went between look-up and load")
                self._forget(extent.name)
                return None
            header, sections = record.decode(data, extent.name, self._cipher)
        except OSError as error:
            self.faults.report_error(f"reading {extent.name}", error)
        except RecordError as error:
            self._reject(extent.name, error)
        else:
            if extent.is_in(header):
                return extent.cut(header, sections, first)
            self._forget(extent.name)  # Deleted, and written again with another ending.
        return None

    def layer_reader(self, extent: Extent, first: int) -> LayerReader:
        """Give a function that is like `read`, but reads only some of the sections at each call."""
        header: Header | None = None
        failed, one_at_a_time = False, threading.Lock()  # So that a fault is reported once.

        def read_some(layers: range) -> list[memoryview] | None:
            nonlocal header
            if not header:
                data = self.tier.get(extent.name, record.MAX_HEADER_BYTES)
                header = Header.parse(data or b"", extent.name)
            start, end = header.offset(layers.start), header.offset(layers.stop)
            with self.latency.timing(end - start):
                data = self.tier.get(extent.name, end - start, start)
            sections = record.decode_sections(data or b"", header, layers, self._cipher)
            return extent.cut(header, sections, first) if extent.is_in(header) else None

        def read(layers: range) -> list[memoryview] | None:
            nonlocal failed
            with contextlib.suppress(OSError, RecordError):
                if not failed and (sections := read_some(layers)):
                    return sections
            # Only the whole record tells damage from a record that has been written again.
            with one_at_a_time:
                whole = None if failed else self.read(extent, first)
                failed = whole is None
            return whole and whole[layers.start : layers.stop]

        return read

    def save(
        self,
        chain: Chain,
        segment: int,
        source: Source,
        retention: float,
        reused: int | None,
        allowed: Allowed = lambda: True,
    ) -> list[Extent]:
        """Write what the tier lacks of the chain, renew the rest, and give the records.

        `reused` is how many blocks the request hit, or None while it is still running.
        """
        extents: list[Extent] = []
        try:
            extents = self._find(chain, segment, 0)
            if extents and extents[-1].end < len(chain.keys):
                self._note(extents, retention, None)  # Or making room could take this very start.
            while (first := extents[-1].end if extents else 0) < len(chain.keys):
                end = min((first // segment + 1) * segment, len(chain.keys))
                # Beyond a gap that is now filled, the rest may still be there.
                extent = self._extent_at(chain, first, end) if first else None
                extent = extent or self._write(chain, first, end, source, retention, allowed)
                if not extent:
                    break
                extents.append(extent)
        except OSError as error:
            self.faults.report_error("writing a record", error)
        if extents:
            self._note(extents, retention, reused)
        return extents

    def delete(self, name: str) -> None:
        """Delete a record. One that cannot be deleted now is left to the collector."""
        self._forget(name)
        with contextlib.suppress(OSError):
            self.tier.delete(name)
            self.catalog.forget(name)

    def read_note(self, chain: Chain) -> bytes | None:
        """Give the note, or None if the tier lacks it. It raises `OSError` if it cannot tell."""
        name = record_name(chain.tenant, chain.keys[0])
        try:
            with self.latency.timing():
                data = self.tier.get(name)
            if data is not None:
                return b"".join(record.decode(data, name, self._cipher)[1])
        except OSError as error:
            self.faults.report_error(f"reading {name}", error)
            raise
        except RecordError as error:
            self._reject(name, error)
        return None

    def save_note(
        self, chain: Chain, value: bytes, retention: float, vital: bool, allowed: Allowed
    ) -> bool:
        """Write the note if the tier lacks it, renew it, and say whether the tier has it now."""
        try:
            extent = self._extent_at(chain, 0, 1)
            if extent := extent or self._write(chain, 0, 1, lambda *_: [value], retention, allowed):
                self._forget(extent.name)  # Whether it is there must be asked afresh each time.
                renew = self.catalog.protect if vital else self.catalog.favour
                renew(Entry(extent.name, extent.size, 0), retention)
                return True
        except OSError as error:
            self.faults.report_error("writing a note", error)
        return False

    def forget_headers(self) -> None:
        with self._lock:
            self._remembered.clear()

    def close(self) -> None:
        if self._probers:
            self._probers.shutdown(wait=False)
        self.catalog.close()

    def _note(self, extents: list[Extent], retention: float, reused: int | None) -> None:
        self.catalog.note([Entry(e.name, e.size, e.first) for e in extents], retention, reused)

    def _find(self, chain: Chain, segment: int, start: int) -> list[Extent]:
        extents = self._walk(chain, segment, start)
        # Memory may be out of date. Records go from the end of a chain, so the last one tells.
        if extents and not self._is_there(extents[-1]):
            for extent in extents:
                self._forget(extent.name)
            extents = self._walk(chain, segment, start)
        return extents

    def _is_there(self, extent: Extent) -> bool:
        self._forget(extent.name)
        described = self._describe(extent.name)
        return described is not None and described[0].startswith(b"".join(extent.keys))

    def _walk(self, chain: Chain, segment: int, start: int) -> list[Extent]:
        def walk_segment(first: int) -> tuple[list[Extent], bool]:
            found, end = [], min(first + segment, len(chain.keys))
            while first < end and (extent := self._extent_at(chain, first, end)):
                found.append(extent)
                first = extent.end
            return found, first == end

        extents: list[Extent] = []
        firsts, wave = range(start - start % segment, len(chain.keys), segment), 1
        while firsts:
            each = self._probers.map if self._probers and wave > 1 else map
            for found, complete in each(walk_segment, firsts[:wave]):
                extents += found
                if not complete:
                    return extents
            firsts, wave = firsts[wave:], min(4 * wave, 16)
        return extents

    def _extent_at(self, chain: Chain, first: int, end: int) -> Extent | None:
        name = record_name(chain.tenant, chain.keys[first])
        if not (described := self._describe(name)):
            return None
        held, size = described
        indices = range(first, end)
        same = takewhile(lambda i: held.startswith(chain.keys[i], (i - first) * KEY_BYTES), indices)
        return Extent(self, name, size, first, [chain.keys[i] for i in same])

    def _describe(self, name: str) -> tuple[bytes, int] | None:
        with self._lock:
            if described := self._remembered.get(name):
                return described
        with self.latency.timing():
            data = self.tier.get(name, record.MAX_HEADER_BYTES)
        if data is None:
            return None
        try:
            header = Header.parse(data, name)
        except RecordError as error:
            self._reject(name, error)
            return None
        return self._remember(name, header.keys, header.record_size)

    def _write(
        self, chain: Chain, first: int, end: int, source: Source, retention: float, allowed: Allowed
    ) -> Extent | None:
        if not allowed():
            return None
        if (sections := source(first, end)) is None:
            self.faults.report("behind", "blocks were needed for other requests before their write")
            return None
        header = Header(
            kind=chain.kind,
            tenant=chain.tenant,
            depth=first,
            keys=tuple(chain.keys[first:end]),
            written_at=int(time.time()),
            retention=int(retention),
        )
        parts = record.encode(header, sections, self._cipher)
        size = sum(map(len, parts))
        if not self.catalog.reserve(size):
            return None
        if not self.tier.put(header.name, parts):  # Another writer was first.
            return self._extent_at(chain, first, end)
        if not allowed():
            self.tier.delete(header.name)
            return None
        self.written_bytes += size
        self._remember(header.name, header.keys, size)
        return Extent(self, header.name, size, first, header.keys)

    def _remember(self, name: str, keys: Sequence[bytes], size: int) -> tuple[bytes, int]:
        with self._lock:
            described = self._remembered[name] = (b"".join(keys), size)
        return described

    def _forget(self, name: str) -> None:
        with self._lock:
            self._remembered.pop(name, None)

    def _reject(self, name: str, error: RecordError) -> None:
        self.faults.report(error.kind, f"{name} is not used: {error}")
        # Only a store of this version arrives at this name, so whatever lies here was once its
        # record. Left alone, it would keep every longer chain out of the tier for good.
        self.delete(name)
