"""What records are called. Keys depend on content alone, so every process derives the same."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from blake3 import blake3

from rorqual.core.request import Scope

FORMAT_VERSION = 1
KEY_BYTES = 16
RECORDS = "records/"
RECORD_NAME = re.compile(r"records/[0-9a-f]{32}/([0-9a-f]{2})/\1[0-9a-f]{30}")


class Kind(IntEnum):
    KV = 1
    NOTE = 2


@dataclass(frozen=True, slots=True)
class Chain:
    """A key for each whole block of a sequence. Each stands for all the tokens up to its end."""

    tenant: bytes
    keys: Sequence[bytes]
    kind: Kind = Kind.KV

    @classmethod
    def of(
        cls, numerics_id: str, scope: Scope, tokens: Sequence[int], block: int, secret: bytes = b""
    ) -> "Chain":
        """Derive a sequence's keys.

        With a secret, nobody can confirm a guess at a prompt from the names of its records.
        """
        key = _digest(
            b"rorqual kv",
            struct.pack("<II", FORMAT_VERSION, block),
            *map(_encode, (numerics_id, scope.tenant, scope.salt)),
            secret,
        )
        keys = [key := blake3(key + data).digest(KEY_BYTES) for data in _blocks(tokens, block)]
        return cls(tenant_id(scope.tenant), keys)

    def cut(self, first: int, end: int | None = None) -> "Chain":
        return replace(self, keys=self.keys[first:end])

    @classmethod
    def of_note(cls, scope: Scope, name: bytes, secret: bytes = b"") -> "Chain":
        """A note is a chain of one. It outlasts a change of model or kernels."""
        version = struct.pack("<I", FORMAT_VERSION)
        key = _digest(
            b"rorqual note", version, _encode(scope.tenant), _encode(scope.salt), secret, name
        )
        return cls(tenant_id(scope.tenant), [key], Kind.NOTE)


def tenant_id(tenant: str) -> bytes:
    return _digest(b"rorqual tenant", _encode(tenant))


def tenant_prefix(tenant: bytes) -> str:
    return f"{RECORDS}{tenant.hex()}/"


def record_name(tenant: bytes, key: bytes) -> str:
    """Give a record's name in a tier, which comes from its first block's key."""
    return f"{tenant_prefix(tenant)}{key[:1].hex()}/{key.hex()}"


def _blocks(tokens: Sequence[int], block: int) -> Iterator[bytes]:
    """Give each block's bytes. They are wider in a block with an image, whose digest they hold."""
    narrow = struct.Struct(f"<{block}I")
    for end in range(block, len(tokens) + 1, block):
        try:
            yield narrow.pack(*tokens[end - block : end])
        except struct.error:
            yield b"".join(token.to_bytes(17, "little") for token in tokens[end - block : end])


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _digest(*fields: bytes) -> bytes:
    return blake3(b"".join(struct.pack("<I", len(f)) + f for f in fields)).digest(KEY_BYTES)
