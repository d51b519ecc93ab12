"""The bytes of a record: consecutive blocks of one chain, laid out by layer, or one note."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from xxhash import xxh3_128_digest

from rorqual.store.keys import FORMAT_VERSION, KEY_BYTES, Kind, record_name
from rorqual.store.tiers.tier import Bytes

if TYPE_CHECKING:
    from rorqual.store.cipher import Cipher

MAGIC = b"RORQUAL\0"
MAX_BLOCKS = 1024
MAX_HEADER_BYTES = 32768  # So that one short read finds all of it.
TENANT = slice(40, 56)  # Where a header has its tenant's id.

_START = struct.Struct("<8sH")  # The same in every version.
_FIXED = struct.Struct("<8sHBBIIIQQ16s16s")
_SECTION = struct.Struct("<Q16s")
_CHECKSUM_BYTES = 16


class RecordError(Exception):
    """Bytes that are not a sound record. `kind` names the fault in logs and metrics."""

    kind = "damaged"


class ForeignRecordError(RecordError):
    """The object was not written by a store, so it is never deleted."""

    kind = "foreign"


class NewerRecordError(RecordError):
    kind = "newer"


@dataclass(frozen=True, slots=True, kw_only=True)
class Header:
    kind: Kind = Kind.KV
    tenant: bytes
    depth: int  # Blocks in the chain before this record.
    keys: tuple[bytes, ...]
    written_at: int  # These two let an index be rebuilt.
    retention: int
    salt: bytes | None = None  # Of the encryption.
    sections: tuple[tuple[int, bytes], ...] = ()  # Size and checksum, as stored.

    @property
    def name(self) -> str:
        return record_name(self.tenant, self.keys[0])

    @property
    def length(self) -> int:
        return _header_length(len(self.keys), len(self.sections))

    @property
    def record_size(self) -> int:
        return self.offset(len(self.sections))

    def offset(self, section: int) -> int:
        """Give where in the record a section begins."""
        return self.length + sum([size for size, _ in self.sections[:section]])

    @classmethod
    def parse(cls, data: Bytes, name: str) -> "Header":
        """Read the start of the record that was found under `name`."""
        if data[: len(MAGIC)] != MAGIC[: len(data)]:
            raise ForeignRecordError("it is not a record")
        if len(data) < _FIXED.size:
            raise RecordError("it is cut short")
        if (version := _START.unpack_from(data)[1]) > FORMAT_VERSION:
            raise NewerRecordError(f"its format version, {version}, is newer than this program")
        fields = _FIXED.unpack_from(data)
        kind, encrypted, depth, blocks, count, written_at, retention, tenant, salt = fields[2:]
        end = _header_length(blocks, count) - _CHECKSUM_BYTES
        if not blocks or _checksum(data[:end]) != data[end : end + _CHECKSUM_BYTES]:
            raise RecordError("its header fails the checksum")
        if kind not in tuple(Kind):
            raise NewerRecordError(f"its kind, {kind}, is newer than this program")
        table = _FIXED.size + blocks * KEY_BYTES
        header = cls(
            kind=Kind(kind),
            tenant=tenant,
            depth=depth,
            keys=tuple(
                bytes(data[i : i + KEY_BYTES]) for i in range(_FIXED.size, table, KEY_BYTES)
            ),
            written_at=written_at,
            retention=retention,
            salt=salt if encrypted else None,
            sections=tuple(_SECTION.iter_unpack(data[table:end])),
        )
        if header.name != name:
            raise RecordError("it holds another record's key")
        return header

    def identity(self, sections: int) -> bytes:
        """All of the header that comes before the table of sections."""
        fixed = _FIXED.pack(
            *(MAGIC, FORMAT_VERSION, self.kind, self.salt is not None),
            *(self.depth, len(self.keys), sections, self.written_at, self.retention),
            *(self.tenant, self.salt or b""),
        )
        return fixed + b"".join(self.keys)


def encode(header: Header, sections: Sequence[Bytes], cipher: "Cipher | None") -> list[Bytes]:
    """Give the parts of a record. Each section holds one layer of every block."""
    if _header_length(len(header.keys), len(sections)) > MAX_HEADER_BYTES:
        raise ValueError("a record has too many blocks and sections")
    if cipher:
        header = replace(header, salt=os.urandom(16))
    identity = header.identity(len(sections))
    if cipher and header.salt:
        sections = cipher.seal(header.salt, identity, sections)
    head = identity + b"".join(_SECTION.pack(len(s), _checksum(s)) for s in sections)
    return [head + _checksum(head), *sections]


def verify(data: Bytes, name: str) -> tuple[Header, list[Bytes]]:
    """Check a whole record, and give its sections as stored. It needs no key."""
    header, data = Header.parse(data, name), memoryview(data)
    if len(data) != header.record_size:
        raise RecordError(f"it has {len(data)} bytes, not {header.record_size}")
    return header, _checked(data[header.length :], header.sections)


def decode(data: Bytes, name: str, cipher: "Cipher | None") -> tuple[Header, list[Bytes]]:
    header, sections = verify(data, name)
    return header, _decrypted(sections, header, 0, cipher)


def decode_sections(
    data: Bytes, header: Header, which: range, cipher: "Cipher | None"
) -> list[Bytes]:
    """Check and decrypt some of a record's sections, given the bytes from the first of those."""
    sections = _checked(memoryview(data), header.sections[which.start : which.stop])
    return _decrypted(sections, header, which.start, cipher)


def _checked(data: memoryview, table: Sequence[tuple[int, bytes]]) -> list[Bytes]:
    sections: list[Bytes] = []
    for size, checksum in table:
        section, data = data[:size], data[size:]
        if _checksum(section) != checksum:
            raise RecordError("its content fails the checksum")
        sections.append(section)
    return sections


def _decrypted(
    sections: list[Bytes], header: Header, first: int, cipher: "Cipher | None"
) -> list[Bytes]:
    if cipher is None and header.salt is None:
        return sections
    if cipher and header.salt:
        identity = header.identity(len(header.sections))
        if (opened := cipher.open(header.salt, identity, sections, first)) is not None:
            return opened
    raise RecordError("it was not written with this store key")


def _header_length(blocks: int, sections: int) -> int:
    return _FIXED.size + blocks * KEY_BYTES + sections * _SECTION.size + _CHECKSUM_BYTES


def _checksum(data: Bytes) -> bytes:
    """Give a checksum against damage, not forgery: a secure hash would be slower than the disk."""
    return xxh3_128_digest(data)
